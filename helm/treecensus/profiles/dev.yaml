# Evaluation on a small cluster, with in-cluster S3 and PostgreSQL. Not sized for full tiles.
profile: dev
dev:
  s3: {enabled: true}
  database: {enabled: true}
limits: {gpus: 1, provider: 2, pods: 2, batches: 2}
steps:
  all: {cores: 1, memoryGiB: 2, scratchGiB: 4}
dask: {workers: 1}
