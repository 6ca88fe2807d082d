"""Dask runner: one task per step and tile, with dependencies that only enforce order."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import stamina
from distributed import Future, KilledWorker, as_completed

from treecensus.errors import InputError, StorageError, TreecensusError, format_error
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Run
from treecensus.pipeline.status import RunStatus, finalize_run
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import TileTasks
from treecensus.runners import TaskListener
from treecensus.runners.dask import clusters
from treecensus.runners.local import check_device
from treecensus.runners.worker import (
    check_no_secrets,
    check_reachable_from_pods,
    find_pending_tiles_or_status,
    load_worker_plan,
)
from treecensus.runtime import isolate_call

log = logging.getLogger(__name__)
# Dask's own retries have no backoff and would include input errors. Dask still reschedules the
# tasks of a dead worker.
_retry_with_backoff = stamina.retry(
    on=StorageError, attempts=3, timeout=None, wait_initial=2, wait_max=30
)


class DaskRunner:
    def __init__(self, product: ProductPipeline, config: RunConfig) -> None:
        self._product, self._address, self._cluster_factory = product, config.cluster, None
        compute = config.compute
        check_no_secrets(config)
        if config.cluster == "kubernetes":
            from treecensus.runners.dask.kubernetes import KubeClusterFactory

            check_reachable_from_pods(config)
            worker_count = compute.workers if "workers" in compute.model_fields_set else None
            self._cluster_factory = KubeClusterFactory(config.namespace, worker_count)
        elif config.namespace:
            raise InputError("With Dask, --namespace requires `--cluster kubernetes`.")
        elif config.store.startswith("memory://"):
            raise InputError(
                "Dask workers are separate processes and cannot share a memory:// store."
            )
        elif config.cluster:
            clusters.connect_client(config.cluster).close()
        else:
            check_device(compute)

    def __call__(self, run: Run, listener: TaskListener) -> RunStatus:
        product = self._product
        if isinstance(pending := find_pending_tiles_or_status(product, run, listener), RunStatus):
            return pending
        with self._open_worker_pool(run, pending) as workers:
            self._wait_for_tasks(run, self._submit_tasks(run, pending, workers), workers, listener)
            summary = workers.client.submit(
                _summarize_run, run.url, pure=False, resources=workers.get_resources(gpu=False)
            )
            try:
                status: RunStatus = summary.result()
            except KilledWorker as error:
                raise TreecensusError(f"The summary failed: {error}") from None
        if status.totals:
            listener(product.summary_step.name, None, 1)
        return status

    def _open_worker_pool(
        self, run: Run, pending: dict[str, int]
    ) -> AbstractContextManager[clusters.WorkerPool]:
        if self._cluster_factory:
            steps = self._product.tile_steps
            gpu_task_count = sum(
                step.resources.uses_gpu
                for done_count in pending.values()
                for step in steps[done_count:]
            )
            return self._cluster_factory.start_cluster(len(pending), gpu_task_count)
        if self._address:
            return clusters.connect_to_cluster(self._address, run.compute)
        return clusters.start_local_cluster(run.compute)

    def _submit_tasks(
        self, run: Run, pending: dict[str, int], workers: clusters.WorkerPool
    ) -> dict[Future[Any], tuple[str, str]]:
        tasks = {}
        for index, (tile, done_count) in enumerate(pending.items()):
            future = None
            for step in self._product.tile_steps[done_count:]:
                future = workers.client.submit(
                    _execute_step,
                    *(run.url, step.name, tile, future),
                    key=f"{step.name}-{tile}-{workers.client.id}",
                    resources=workers.get_resources(gpu=step.resources.uses_gpu),
                    # Prioritize earlier tiles, so that inference starts before all mosaics finish.
                    priority=-index,
                )
                tasks[future] = step.name, tile
        return tasks

    def _wait_for_tasks(
        self,
        run: Run,
        tasks: dict[Future[Any], tuple[str, str]],
        workers: clusters.WorkerPool,
        listener: TaskListener,
    ) -> None:
        failed_tiles = set()
        for future in (completed := as_completed(tasks, loop=workers.client.loop)):
            step, tile = tasks[future]
            if future.status == "finished":
                listener(step, tile, 1)
            elif future.status in ("lost", "pending"):
                # The worker died after finishing this task, so Dask recomputes it.
                completed.add(future)
            elif future.status != "error":
                raise TreecensusError(
                    "Lost the connection to the Dask scheduler. Run the command again."
                )
            elif tile not in failed_tiles:
                failed_tiles.add(tile)
                self._record_failure(run, tile, future.exception())

    def _record_failure(self, run: Run, tile: str, error: BaseException) -> None:
        """Record `error` for the first unfinished step of `tile`.

        A killed worker writes no failure record, and downstream tasks inherit the upstream error.
        """
        tile_tasks = TileTasks(self._product, run, tile)
        for step in self._product.tile_steps:
            if step.name not in tile_tasks.outputs:
                tile_tasks.build_task(step).record_failure(error)
                log.error("%s of %s failed: %s", step.name, tile, format_error(error))
                return


@isolate_call
@_retry_with_backoff
def _execute_step(plan_url: str, step: str, tile: str, _: None) -> None:
    with _redact_errors():
        product, run = load_worker_plan(plan_url)
        TileTasks(product, run, tile).execute_step(product.get_tile_step(step))


@isolate_call
@_retry_with_backoff
def _summarize_run(plan_url: str) -> RunStatus:
    with _redact_errors():
        return finalize_run(*load_worker_plan(plan_url))


@contextmanager
def _redact_errors() -> Iterator[None]:
    """Redact third-party errors, which may contain signed URLs and which workers log verbatim."""
    try:
        yield
    except TreecensusError:
        raise
    except Exception as error:
        raise TreecensusError(format_error(error)).with_traceback(error.__traceback__) from None
