# Generated from src/treecensus/runners/argo/templates.py by `make workflows`.
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: treecensus-dead-trees
  annotations:
    workflows.argoproj.io/description: Map every standing dead tree in aerial imagery.
spec:
  entrypoint: run
  onExit: conclude
  arguments:
    parameters:
    - name: name
      description: The run's name within the store
    - name: imagery
      description: 'A file, a directory, `naip` or a STAC API. Default: naip'
      value: ''
    - name: store
      description: 'The directory or bucket for the results. Default: the store configured in the chart'
      value: ''
    - name: bands
      description: The band names, in file order
      value: ''
    - name: scale
      description: The pixel value of full brightness
      value: ''
    - name: year
      description: The year of the imagery
      value: ''
    - name: landcover
      description: 'The mask of forest, shrub and grass: `worldcover`, `none` or files'
      value: ''
    - name: landcover_keep
      description: The land-cover codes to map
      value: ''
    - name: aoi
      description: 'A polygon file, or west,south,east,north. Default: the files'' footprint'
      value: ''
    - name: model
      description: 'A model file. Default: the bundled one'
      value: ''
    - name: labels
      description: Labels from this region, for bias correction of counts
      value: ''
    - name: areas
      description: Polygons within which the labels are complete
      value: ''
    - name: zones
      description: Polygons to aggregate by, such as countries
      value: ''
    - name: zone_field
      description: The attribute that contains the zone names
      value: ''
    - name: equal_area_crs
      description: The CRS of the summary grids
      value: ''
    - name: until
      description: Stop after this step, such as mosaic
      value: ''
    - name: min_confidence
      description: 'Drop crowns of lower confidence. Default: the model''s'
      value: ''
    - name: min_area_m2
      description: 'Drop smaller crowns. Default: the model''s'
      value: ''
    - name: config
      description: A YAML file of additional settings, in a bucket. Parameters override it
      value: ''
    - name: group_gpx
      description: The gigapixels of imagery per inference pod
      value: '60'
    - name: plan
      description: The URL of a stored plan to run unchanged; `--runner argo` sets it
      value: ''
  activeDeadlineSeconds: 1209600
  podGC:
    deleteDelayDuration: 60s
    strategy: OnPodCompletion
  podMetadata:
    labels:
      treecensus/run: '{{workflow.parameters.name}}'
  securityContext:
    fsGroup: 10001
    runAsGroup: 10001
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: treecensus-worker
  synchronization:
    mutexes:
    - name: treecensus-run-{{workflow.parameters.name}}
    - name: treecensus-of-{{workflow.name}}
  ttlStrategy:
    secondsAfterCompletion: 2592000
  workflowMetadata:
    labelsFrom:
      treecensus/run:
        expression: workflow.parameters.name
  templates:
  - name: run
    dag:
      failFast: false
      tasks:
      - name: guard
        template: guard
      - name: plan
        template: plan
      - name: batches
        template: batches
        depends: plan && guard
        when: '{{tasks.plan.outputs.parameters.batches}} > 0'
        arguments:
          parameters:
          - name: plan
            value: '{{tasks.plan.outputs.parameters.plan}}'
          - name: count
            value: '{{tasks.plan.outputs.parameters.batches}}'
      - name: summarize
        template: summarize
        depends: batches.Succeeded || batches.Failed || batches.Errored || batches.Skipped
        arguments:
          parameters:
          - name: plan
            value: '{{tasks.plan.outputs.parameters.plan}}'
  - name: batches
    inputs:
      parameters:
      - name: plan
      - name: count
    dag:
      failFast: false
      tasks:
      - name: batch
        template: batch
        arguments:
          parameters:
          - name: plan
            value: '{{inputs.parameters.plan}}'
          - name: batch
            value: '{{item}}'
        withSequence:
          count: '{{inputs.parameters.count}}'
  - name: guard
    metadata:
      labels:
        treecensus/step: guard
    resource:
      action: apply
      manifest: |
        apiVersion: argoproj.io/v1alpha1
        kind: Workflow
        metadata:
          name: '{{workflow.name}}-cleanup'
        spec:
          workflowTemplateRef:
            name: treecensus-cleanup
          arguments:
            parameters:
            - name: name
              value: '{{workflow.parameters.name}}'
            - name: parent
              value: '{{workflow.name}}'
      setOwnerReference: true
    retryStrategy:
      backoff:
        cap: 2m
        duration: 10s
        factor: '2'
      expression: not (lastRetry.message contains 'failure condition')
      limit: '10'
      retryPolicy: Always
    serviceAccountName: treecensus-launcher
  - name: plan
    metadata:
      labels:
        treecensus/step: plan
        treecensus/pool: cpu
    inputs:
      parameters:
      - name: memory_gib
        default: '4'
    container:
      image: localhost/treecensus-cpu:latest
      command:
      - treecensus
      - pod
      args:
      - plan
      - dead-trees
      - --parameters={{=replace(workflow.parameters.json, '$', '$$')}}
      - --workflow={{workflow.name}}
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
          cpu: '2'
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
      - name: plan
        globalName: plan
        valueFrom:
          default: ''
          path: /tmp/plan
      - name: batches
        valueFrom:
          default: ''
          path: /tmp/batches
    activeDeadlineSeconds: 7200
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
  - name: batch
    metadata:
      labels:
        treecensus/step: batch
    inputs:
      parameters:
      - name: plan
      - name: batch
    resource:
      action: apply
      failureCondition: status.phase in (Failed, Error)
      manifest: |
        apiVersion: argoproj.io/v1alpha1
        kind: Workflow
        metadata:
          name: '{{workflow.name}}-{{inputs.parameters.batch}}'
        spec:
          workflowTemplateRef:
            name: treecensus-dead-trees-tiles
          arguments:
            parameters:
            - name: name
              value: '{{workflow.parameters.name}}'
            - name: parent
              value: '{{workflow.name}}'
            - name: plan
              value: '{{inputs.parameters.plan}}'
            - name: batch
              value: '{{inputs.parameters.batch}}'
      setOwnerReference: true
      successCondition: status.phase == Succeeded
    retryStrategy:
      backoff:
        cap: 2m
        duration: 10s
        factor: '2'
      expression: not (lastRetry.message contains 'failure condition')
      limit: '10'
      retryPolicy: Always
    serviceAccountName: treecensus-launcher
    synchronization:
      semaphores:
      - configMapKeyRef:
          name: treecensus-semaphores
          key: batches
  - name: summarize
    metadata:
      labels:
        treecensus/step: summarize
        treecensus/pool: cpu
    inputs:
      parameters:
      - name: plan
      - name: memory_gib
        default: '8'
    container:
      image: localhost/treecensus-cpu:latest
      command:
      - treecensus
      - pod
      args:
      - summarize
      - --plan={{inputs.parameters.plan}}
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
          cpu: '2'
          ephemeral-storage: 20Gi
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
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 20Gi
  - name: conclude
    metadata:
      labels:
        treecensus/step: conclude
        treecensus/pool: cpu
    inputs:
      parameters:
      - name: memory_gib
        default: '4'
    container:
      image: localhost/treecensus-cpu:latest
      command:
      - treecensus
      - pod
      args:
      - conclude
      - --plan={{=workflow.outputs?.parameters?.plan ?? ''}}
      - --workflow={{workflow.name}}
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
          cpu: '2'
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
    activeDeadlineSeconds: 7200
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
      limit: '10'
      retryPolicy: OnError
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 1Gi
