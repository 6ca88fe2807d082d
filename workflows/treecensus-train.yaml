# Generated from src/treecensus/runners/argo/templates.py by `make workflows`.
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: treecensus-train
  annotations:
    workflows.argoproj.io/description: Train a model on one GPU. A retry or a second submission resumes it.
spec:
  entrypoint: train
  arguments:
    parameters:
    - name: product
      description: The product
      enum:
      - dead-trees
      - tree-cover
      value: dead-trees
    - name: imagery
      description: An imagery file or directory
      value: ''
    - name: out
      description: The .safetensors file to write
      value: ''
    - name: labels
      description: Tree outlines, with a layer `areas` of the fully labelled areas
      value: ''
    - name: bands
      description: The band names, in file order
      value: ''
    - name: scale
      description: The pixel value of full brightness
      value: ''
    - name: areas
      description: The labelled areas, if in a separate file
      value: ''
    - name: overwrite
      description: Replace another model or file at `out`
      value: ''
    - name: init
      description: A model file to fine-tune, or `bundled`
      value: ''
    - name: steps
      description: The number of training steps (batches)
      value: ''
    - name: min_confidence
      description: 'The model''s threshold. Default: fitted to counts'
      value: ''
    - name: merge_touching
      description: Count touching crowns as one
      value: ''
    - name: network
      description: One of subpixel, forest-s, attention-unet, attention-unet-half, forest
      value: ''
    - name: pretrained
      description: Initialize the encoder with ImageNet weights
      value: ''
    - name: chm
      description: A file or directory of canopy height rasters
      value: ''
    - name: min_height_m
      description: The minimum canopy height that counts as tree
      value: ''
    - name: config
      description: A YAML file of additional settings, in a bucket. Parameters override it
      value: ''
  activeDeadlineSeconds: 1209600
  podGC:
    deleteDelayDuration: 60s
    strategy: OnPodCompletion
  securityContext:
    fsGroup: 10001
    runAsGroup: 10001
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: treecensus-worker
  ttlStrategy:
    secondsAfterCompletion: 2592000
  templates:
  - name: train
    metadata:
      labels:
        treecensus/step: train
        treecensus/pool: gpu
    inputs:
      parameters:
      - name: memory_gib
        default: '12'
    container:
      image: localhost/treecensus-gpu:latest
      command:
      - treecensus
      - pod
      args:
      - train
      - --parameters={{=replace(workflow.parameters.json, '$', '$$')}}
      env:
      - name: TREECENSUS_DEVICE
        value: cuda
      - name: TREECENSUS_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: TREECENSUS_TERMINATION_LOG
        value: /dev/termination-log
      resources:
        limits:
          nvidia.com/gpu: '1'
        requests:
          cpu: '8'
          ephemeral-storage: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        readOnlyRootFilesystem: true
      volumeMounts:
      - name: scratch
        mountPath: /tmp
    activeDeadlineSeconds: 86400
    podSpecPatch: |
      initContainers:
      - name: init
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      containers:
      - name: wait
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      - name: main
        resources:
          requests:
            memory: '{{=asInt(inputs.parameters.memory_gib) * (asInt(lastRetry.exitCode) == 137 ? min(2 * asInt(retries), 4) : 1)}}Gi'
          limits:
            memory: '{{=asInt(inputs.parameters.memory_gib) * (asInt(lastRetry.exitCode) == 137 ? min(2 * asInt(retries), 4) : 1)}}Gi'
    retryStrategy:
      backoff:
        cap: 2m
        duration: 10s
        factor: '2'
      expression: lastRetry.exitCode != '2' && (lastRetry.exitCode != '1' || asInt(retries) < 4)
      limit: '10'
      retryPolicy: Always
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: treecensus-semaphores
          key: gpus
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 2Gi
