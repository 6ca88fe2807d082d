# Managed storage and GPU nodes. Also set image.repository, store.url, and either store.secret or a
# workload identity for the service account treecensus-worker. infra/aws sets them all.
profile: production
gpu: {enabled: true}
limits: {gpus: 8, provider: 32, pods: 64, batches: 8}
