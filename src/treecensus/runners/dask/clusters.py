"""Dask cluster connections, and the worker resources that route steps to workers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from distributed import Client, Nanny, Scheduler, SpecCluster

from treecensus.config import ComputeConfig
from treecensus.errors import InputError, StorageError

log = logging.getLogger(__name__)
# Dask resource names: GPU workers run inference, and CPU workers run the other steps.
GPU, CPU = "GPU", "CPU"


class WorkerPool(NamedTuple):
    client: Client
    # Resources that at least one worker has. Steps whose resource is absent run on any worker.
    resource_names: frozenset[str]

    def get_resources(self, *, gpu: bool) -> dict[str, int] | None:
        name = GPU if gpu else CPU
        return {name: 1} if name in self.resource_names else None


@contextmanager
def start_local_cluster(compute: ComputeConfig) -> Iterator[WorkerPool]:
    """Start one process per worker; only the first runs inference, loading torch and the GPU."""
    host_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    # Steps use only unmanaged memory, so Dask's spilling and pausing are disabled.
    options = host_options | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    workers = {
        index: {"cls": Nanny, "options": options | {"resources": {GPU: int(index == 0)}}}
        for index in range(compute.workers)
    }
    scheduler = {"cls": Scheduler, "options": host_options | {"port": 0, "dashboard": False}}
    with (
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield WorkerPool(client, frozenset({GPU}))


def connect_client(address: str) -> Client:
    try:
        return Client(address, set_as_default=False)
    except ValueError as error:
        raise InputError(f"{address} is not a valid scheduler address: {error}") from None
    except OSError as error:
        raise StorageError(f"Could not reach the scheduler {address}: {error}") from None


@contextmanager
def connect_to_cluster(address: str, compute: ComputeConfig) -> Iterator[WorkerPool]:
    """Connect to the existing cluster at `address`, and leave it running on exit."""
    with connect_client(address) as client:
        log.info("Waiting for a worker at %s", address)
        client.wait_for_workers(1)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        resource_names = {
            name for worker in workers for name, count in worker["resources"].items() if count
        }
        if "cuda" in compute.device:
            resource_names.add(GPU)
        yield WorkerPool(client, frozenset(resource_names))
