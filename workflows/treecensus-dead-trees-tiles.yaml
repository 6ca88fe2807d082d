# Generated from src/treecensus/runners/argo/templates.py by `make workflows`.
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: treecensus-dead-trees-tiles
  annotations:
    workflows.argoproj.io/description: A batch of tiles of a dead-trees run. Submitted by the parent workflow.
spec:
  entrypoint: batch
  arguments:
    parameters:
    - name: name
      description: The run's name
    - name: parent
      description: The name of the run's workflow
    - name: plan
      description: The URL of the plan
    - name: batch
      description: The index of the batch
  activeDeadlineSeconds: 1209600
  podGC:
    deleteDelayDuration: 60s
    strategy: OnPodCompletion
  podMetadata:
    labels:
      treecensus/run: '{{workflow.parameters.name}}'
      treecensus/parent: '{{workflow.parameters.parent}}'
  securityContext:
    fsGroup: 10001
    runAsGroup: 10001
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: treecensus-worker
  ttlStrategy:
    secondsAfterFailure: 604800
    secondsAfterSuccess: 86400
  workflowMetadata:
    labelsFrom:
      treecensus/run:
        expression: workflow.parameters.name
      treecensus/parent:
        expression: workflow.parameters.parent
  templates:
  - name: batch
    dag:
      failFast: false
      tasks:
      - name: list
        template: list
      - name: group
        template: group
        depends: list
        arguments:
          parameters:
          - name: done
            value: '{{item.done}}'
          - name: last
            value: '{{item.last}}'
          - name: tiles
            value: '{{item.tiles}}'
        withParam: '{{tasks.list.outputs.parameters.groups}}'
  - name: group
    inputs:
      parameters:
      - name: done
      - name: last
      - name: tiles
    dag:
      failFast: false
      tasks:
      - name: mosaic
        template: mosaic
        when: '{{inputs.parameters.done}} < 1 && 1 <= {{inputs.parameters.last}}'
        arguments:
          parameters:
          - name: tiles
            value: '{{item}}'
        withParam: '{{inputs.parameters.tiles}}'
      - name: infer
        template: infer
        depends: (mosaic.Succeeded || mosaic.AnySucceeded || mosaic.Skipped)
        when: '{{inputs.parameters.done}} < 2 && 2 <= {{inputs.parameters.last}}'
        arguments:
          parameters:
          - name: tiles
            value: '{{inputs.parameters.tiles}}'
      - name: postprocess
        template: postprocess
        depends: (mosaic.Succeeded || mosaic.AnySucceeded || mosaic.Skipped) && (infer.Succeeded || infer.Failed || infer.Errored || infer.Skipped)
        when: '{{inputs.parameters.done}} < 3 && 3 <= {{inputs.parameters.last}}'
        arguments:
          parameters:
          - name: tiles
            value: '{{item}}'
        withParam: '{{inputs.parameters.tiles}}'
  - name: list
    metadata:
      labels:
        treecensus/step: list
        treecensus/pool: cpu
    inputs:
      parameters:
      - name: memory_gib
        default: '1'
    container:
      image: localhost/treecensus-cpu:latest
      command:
      - treecensus
      - pod
      args:
      - groups
      - --plan={{workflow.parameters.plan}}
      - --workflow={{workflow.parameters.parent}}
      - --batch={{workflow.parameters.batch}}
      - --outputs=/tmp
      env:
      - name: TREECENSUS_DEVICE
        value: cpu
      - name: TREECENSUS_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: TREECENSUS_TERMINATION_LOG
        value: /dev/termination-log
      resources:
        requests:
          cpu: '1'
          ephemeral-storage: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        readOnlyRootFilesystem: true
      volumeMounts:
      - name: scratch
        mountPath: /tmp
    outputs:
      parameters:
      - name: groups
        valueFrom:
          default: ''
          path: /tmp/groups
    activeDeadlineSeconds: 3600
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
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 1Gi
  - name: mosaic
    metadata:
      labels:
        treecensus/step: mosaic
        treecensus/pool: cpu
    inputs:
      parameters:
      - name: tiles
      - name: memory_gib
        default: '4'
    container:
      image: localhost/treecensus-cpu:latest
      command:
      - treecensus
      - pod
      args:
      - step
      - mosaic
      - --plan={{workflow.parameters.plan}}
      - --tiles={{inputs.parameters.tiles}}
      - --attempt={{retries}}
      env:
      - name: TREECENSUS_DEVICE
        value: cpu
      - name: TREECENSUS_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: TREECENSUS_TERMINATION_LOG
        value: /dev/termination-log
      resources:
        requests:
          cpu: '4'
          ephemeral-storage: 10Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        readOnlyRootFilesystem: true
      volumeMounts:
      - name: scratch
        mountPath: /tmp
    activeDeadlineSeconds: 14400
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
          key: provider
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 10Gi
  - name: infer
    metadata:
      labels:
        treecensus/step: infer
        treecensus/pool: gpu
    inputs:
      parameters:
      - name: tiles
      - name: memory_gib
        default: '16'
    container:
      image: localhost/treecensus-gpu:latest
      command:
      - treecensus
      - pod
      args:
      - step
      - infer
      - --plan={{workflow.parameters.plan}}
      - --tiles={{inputs.parameters.tiles}}
      - --attempt={{retries}}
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
          cpu: '12'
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
    activeDeadlineSeconds: 21600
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
  - name: postprocess
    metadata:
      labels:
        treecensus/step: postprocess
        treecensus/pool: cpu
    inputs:
      parameters:
      - name: tiles
      - name: memory_gib
        default: '4'
    container:
      image: localhost/treecensus-cpu:latest
      command:
      - treecensus
      - pod
      args:
      - step
      - postprocess
      - --plan={{workflow.parameters.plan}}
      - --tiles={{inputs.parameters.tiles}}
      - --attempt={{retries}}
      env:
      - name: TREECENSUS_DEVICE
        value: cpu
      - name: TREECENSUS_THREADS
        valueFrom:
          resourceFieldRef:
            resource: requests.cpu
      - name: TREECENSUS_TERMINATION_LOG
        value: /dev/termination-log
      resources:
        requests:
          cpu: '4'
          ephemeral-storage: 8Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        readOnlyRootFilesystem: true
      volumeMounts:
      - name: scratch
        mountPath: /tmp
    activeDeadlineSeconds: 14400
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
          key: pods
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 8Gi
