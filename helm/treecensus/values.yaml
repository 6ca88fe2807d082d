# Object names are fixed, since commands refer to them: install one release per namespace.

# `production` rejects values that are only suitable for evaluation. See profiles/.
profile: custom

image:
  # The images are REPOSITORY-cpu, -gpu and -services. The default resolves only to node-local images.
  repository: localhost/treecensus
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

store:
  # The default store URL for workflows, in the form s3://bucket/prefix.
  url: ""
  region: ""
  # For S3 servers other than AWS.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave empty with workload identity.
  secret: ""

database:
  # A Secret with PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE, of a PostgreSQL with PostGIS.
  secret: ""

# The pods that read and write the store, on Argo and on Dask.
workers:
  # For workload identity, e.g. eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}
  # Secrets whose keys become environment variables, e.g. PC_SDK_SUBSCRIPTION_KEY.
  secrets: []
  env: {}
  volumes: []
  volumeMounts: []

cpu:
  nodeSelector: {}
  tolerations: []

gpu:
  # If false, inference and training run on the CPU nodes, from the cpu image.
  enabled: false
  resource: nvidia.com/gpu
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Concurrency limits, shared by all runs in the namespace.
limits:
  # Inference and training pods, with or without a GPU.
  gpus: 4
  # Mosaic pods, which read from the imagery provider.
  provider: 16
  # Postprocessing pods.
  pods: 32
  # Child workflows, of up to 40 tiles each.
  batches: 4

# Per-step resource overrides: cores, memoryGiB, scratchGiB and hours. The defaults, in
# workflows/, are sized for a full tile. `all` applies to every step without its own override.
steps: {}

# The delay before a pod's first retry. It doubles on each retry, up to two minutes.
backoff: 10s

dask:
  # Installs the cluster spec for `--runner dask --cluster kubernetes`. Requires the Dask operator.
  enabled: false
  workers: 4
  gpuWorkers: 1
  # Idle timeout: a cluster whose client has disconnected is deleted after this many seconds.
  idleSeconds: 300
  # The network policy allows this namespace, since the operator polls the scheduler's idle state.
  operatorNamespace: dask-operator

# The dashboard and the STAC API, for store.url. With a database, an indexer populates it and
# searches query it; without one, searches read the store.
services:
  enabled: true
  # The services are read-only, so they can use a less privileged service account or access keys.
  serviceAccount: treecensus-worker
  storeSecret: ""
  memoryGiB: 2
  nodeSelector: {}
  tolerations: []
  # Base URL of the Argo UI for links from task attempts, e.g. https://argo.example.org.
  argoUrl: ""
  # Unit prices for run cost estimates.
  coreHourUsd: 0.05
  gpuHourUsd: 1.0
  # A Secret with `username` and `password`, which every request must then supply.
  loginSecret: ""
  # Excludes all imagery, which may be licensed. Results are still served.
  public: false

# Requires either services.loginSecret with tlsSecret, or services.public.
ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  # Set instead of tlsSecret if an upstream load balancer terminates TLS.
  tlsUpstream: false
  annotations: {}

# A ServiceMonitor, alert rules and a Grafana dashboard. Requires the Prometheus operator.
monitoring:
  enabled: false
  # Prometheus's namespace, which the network policy allows, and the labels that its selectors match.
  namespace: monitoring
  labels: {}

# RBAC subjects that may submit runs, in addition to the service account treecensus-user.
users: []

# Single-pod servers inside the namespace, with generated passwords.
dev:
  s3:
    enabled: false
    image: chrislusf/seaweedfs:4.18
    # The persistent volume size. If empty, the data is deleted with the pod.
    storage: 50Gi
  database:
    enabled: false
    image: postgis/postgis:17-3.5
    storage: 5Gi
