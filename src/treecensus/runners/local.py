"""In-process runner: a few tiles run concurrently, and each step uses all cores."""

import logging
import threading
from contextlib import nullcontext

from treecensus.config import ComputeConfig
from treecensus.errors import InputError, format_error
from treecensus.pipeline.backlog import find_pending_tiles
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Run
from treecensus.pipeline.status import RunStatus, finalize_run
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import TileTasks, load_tile_tasks
from treecensus.runners import TaskListener
from treecensus.runtime import ContextThreadPool

log = logging.getLogger(__name__)


def check_device(compute: ComputeConfig) -> None:
    """Fail early, before any mosaic is built, if `compute.device` is an unavailable GPU."""
    if compute.device.startswith("cuda"):
        from treecensus.models.devices import select_device

        select_device(compute.device)


class LocalRunner:
    """In-process runner that records a failed tile, continues, and ends the run as partial."""

    def __init__(self, product: ProductPipeline, config: RunConfig) -> None:
        if config.cluster or config.namespace:
            raise InputError(
                "--cluster and --namespace require `--runner dask` or `--runner argo`."
            )
        check_device(config.compute)
        self._product = product

    def __call__(self, run: Run, listener: TaskListener) -> RunStatus:
        product, device_lock, stop_event = self._product, threading.Lock(), threading.Event()

        pending = find_pending_tiles(product, run, tiles := load_tile_tasks(product, run))

        def run_tile(tile_tasks: TileTasks) -> None:
            tile = tile_tasks.name
            for index, step in enumerate(product.tile_steps):
                if index < pending.get(tile, len(product.tile_steps)):
                    listener(step.name, tile, 1)
                    continue

                def report_progress(done: int, total: int, name: str = step.name) -> None:
                    if stop_event.is_set():
                        raise _StepCancelled
                    listener(name, tile, done / total)

                try:
                    with device_lock if step.resources.uses_gpu else nullcontext():
                        report_progress(0, 1)
                        tile_tasks.execute_step(step, report_progress)
                except Exception as error:
                    log.error("%s of %s failed: %s", step.name, tile, format_error(error))
                    return
                report_progress(1, 1)

        pool = ContextThreadPool(run.compute.workers)
        try:
            list(pool.map(run_tile, tiles))
        finally:
            stop_event.set()
            pool.shutdown(cancel_futures=True)
        summary_name = product.summary_step.name
        return finalize_run(
            product, run, lambda done, total: listener(summary_name, None, done / total), tiles
        )


class _StepCancelled(BaseException):
    """Aborts a running step after an interrupt, without recording a tile failure."""
