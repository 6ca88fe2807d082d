# Generated from src/treecensus/runners/argo/templates.py by `make workflows`.
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: treecensus-fire
  annotations:
    workflows.argoproj.io/description: Fit and validate post-fire mortality models on a table of trees, and write the report.
spec:
  entrypoint: fire
  arguments:
    parameters:
    - name: trees
      description: 'The table of trees: CSV or xlsx, local or s3://'
      value: ''
    - name: out
      description: The output path, local or s3://
      value: ''
    - name: sheet
      description: The worksheet to read, if several contain trees
      value: ''
    - name: overwrite
      description: Replace files that are not unmodified outputs of this command
      value: ''
    - name: seed
      description: The random seed
      value: ''
    - name: columns
      description: Map quantities to column names, as in dbh_in=Diam,status=Fate
      value: ''
    - name: species_as
      description: Species substitutions, as in WF=ABCO,QUGA=Quercus
      value: ''
    - name: status_as
      description: Custom status codes, as in 1=live,2=dead
      value: ''
    - name: scorch_unit
      description: 'The unit of crown scorch, if ambiguous: percent or fraction'
      value: ''
    - name: skip_invalid
      description: Skip trees with invalid values, and flag them
      value: ''
    - name: form
      description: The model form to use from fitted models; by default the best available
      value: ''
    - name: models
      description: The models to use, from fofem, fofem-direct, cvs, cvs_mono, cvs_dbh, cvs_gt10, dbh, spline
      value: ''
    - name: outcome
      description: 'The outcome: stem, tree (resprouts count as alive), immediate or delayed'
      value: ''
    - name: rarefy
      description: Fit the CVS polynomials on equal numbers per CVS bin
      value: ''
    - name: degree
      description: The degree of the polynomials; by default chosen by AIC
      value: ''
    - name: quadrats
      description: The number of quadrats of each size
      value: ''
    - name: folds
      description: The number of cross-validation folds
      value: ''
    - name: folds_by
      description: 'The grouping unit of the folds: tree, fire or plot'
      value: ''
    - name: threshold
      description: The probability threshold for predicting a tree as dead
      value: ''
    - name: window
      description: The mapped rectangle in metres, as xmin,ymin,xmax,ymax
      value: ''
    - name: simulations
      description: Simulations per envelope
      value: ''
    - name: clump_m
      description: The maximum distance that links trees into a clump
      value: ''
    - name: max_r_m
      description: The maximum distance r of K and g(r)
      value: ''
    - name: correction
      description: 'The edge correction: translation or isotropic'
      value: ''
    - name: half_width_m
      description: The kernel half-width of g(r); by default Stoyan's rule
      value: ''
    - name: model
      description: A model file from `fire fit`, to evaluate alongside the other models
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
  - name: fire
    metadata:
      labels:
        treecensus/step: fire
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
      - fire
      - --parameters={{=replace(workflow.parameters.json, '$', '$$')}}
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
      expression: lastRetry.exitCode != '2' && (lastRetry.exitCode != '1' || asInt(retries) < 4)
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: scratch
      emptyDir:
        sizeLimit: 1Gi
