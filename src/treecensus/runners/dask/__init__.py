"""Dask runner for a local cluster, an existing scheduler or Kubernetes."""
