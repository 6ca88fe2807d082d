"""A per-run KubeCluster, built from the specs that the Helm chart installs."""

import asyncio
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import kr8s
import yaml
from dask_kubernetes.operator import KubeCluster
from dask_kubernetes.operator._objects import DaskCluster
from distributed import Client
from kr8s.objects import ConfigMap

from treecensus.errors import InputError, StorageError, TreecensusError, format_error
from treecensus.runners.dask.clusters import CPU, GPU, WorkerPool

log = logging.getLogger(__name__)
_CONFIG_MAP = "treecensus-dask"
# A node pool scaled to zero must first start a node and pull the image.
_START_TIMEOUT_S = 900
_OPERATOR_TIMEOUT_S = 60


class _AnyPhaseKubeCluster(KubeCluster):  # type: ignore[misc]
    async def _wait_for_controller(self) -> None:
        """Wait for any phase: a race between operator handlers can leave it Pending forever."""
        cluster = await DaskCluster.get(self.name, namespace=self.namespace)
        for _ in range(_OPERATOR_TIMEOUT_S):
            await cluster.refresh()
            if cluster.raw.get("status", {}).get("phase"):
                return
            await asyncio.sleep(1)
        await cluster.delete()
        raise TreecensusError(
            f"DaskCluster {self.name} has no status after {_OPERATOR_TIMEOUT_S} s. Is the Dask "
            "operator running?"
        )


class KubeClusterFactory:
    def __init__(self, namespace: str | None, worker_count: int | None) -> None:
        self._namespace, self._worker_count = namespace or "treecensus", worker_count
        try:
            config_map = ConfigMap.get(_CONFIG_MAP, namespace=self._namespace, timeout=1)
        except kr8s.NotFoundError:
            raise InputError(
                f"The namespace {self._namespace} has no ConfigMap {_CONFIG_MAP}. Install the "
                "chart there with dask.enabled=true, or specify its namespace with --namespace."
            ) from None
        except (kr8s.ServerError, httpx.HTTPError, ValueError) as error:
            raise StorageError(f"Kubernetes API request failed: {format_error(error)}") from None
        self._specs = {name: yaml.safe_load(text) for name, text in config_map.data.items()}

    @contextmanager
    def start_cluster(self, tile_count: int, gpu_task_count: int) -> Iterator[WorkerPool]:
        """Start a cluster with no more workers than tasks, and delete it on exit."""
        name, specs = f"treecensus-{uuid.uuid4().hex[:8]}", self._specs
        spec, gpu_spec = specs["cluster"], specs.get("gpu-workers") if gpu_task_count else None
        max_worker_count = self._worker_count or spec["worker"]["replicas"]
        spec["worker"]["replicas"] = max(min(max_worker_count, tile_count), 1)
        spec["scheduler"]["service"]["selector"]["dask.org/cluster-name"] = name
        manifest = {"apiVersion": "kubernetes.dask.org/v1", "kind": "DaskCluster", "spec": spec}
        log.info("Starting the DaskCluster %s in %s", name, self._namespace)
        with (
            _AnyPhaseKubeCluster(
                namespace=self._namespace,
                custom_cluster_spec=manifest | {"metadata": {"name": name}},
                resource_timeout=_START_TIMEOUT_S,
                quiet=True,
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            if gpu_spec:
                replica_count = min(gpu_spec["replicas"], gpu_task_count)
                cluster.add_worker_group("gpu", custom_spec=gpu_spec | {"replicas": replica_count})
            yield WorkerPool(client, frozenset({CPU, GPU} if gpu_spec else {CPU}))
