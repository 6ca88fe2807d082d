"""Helpers for Dask and Argo workers, which load a plan by URL and share only the store."""

from treecensus.errors import InputError
from treecensus.io.store import is_local, strip_secrets
from treecensus.pipeline.backlog import find_pending_tiles
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Run
from treecensus.pipeline.status import RunStatus, publish_status, read_status
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import load_tile_tasks
from treecensus.products.base import Product
from treecensus.products.registry import get_product
from treecensus.runners import TaskListener
from treecensus.runtime import configure_allocator, configure_json_logging
from treecensus.sources.ancillary.landcover import NAMED_MAPS
from treecensus.sources.config import NAMED_REFERENCES
from treecensus.sources.registry import list_source_names


def check_shared_url(setting: str, url: str) -> None:
    """Reject a local or in-memory `url`, since pod storage is ephemeral and not shared."""
    if is_local(url) or url.startswith("memory://"):
        raise InputError(
            f"On Kubernetes, `{setting}` must be in a bucket, such as s3://bucket/prefix. Pods "
            f"cannot access {url}."
        )


def check_reachable_from_pods(config: RunConfig) -> None:
    check_no_secrets(config)
    for setting, url in _get_worker_urls(config).items():
        check_shared_url(setting, url)


def check_no_secrets(config: RunConfig) -> None:
    for setting, url in _get_worker_urls(config).items():
        if strip_secrets(url) != url:
            raise InputError(
                f"`{setting}` contains a password or signature, which is never stored, so remote "
                "workers cannot use it. Use the local runner, or files in a bucket."
            )


def _get_worker_urls(config: RunConfig) -> dict[str, str]:
    """Return the URLs that workers read, by setting; planning copies other inputs to the store."""
    builtin_names = {
        "imagery": list_source_names(),
        "landcover": NAMED_MAPS,
        "reference": NAMED_REFERENCES,
    }
    sources = {
        setting: source
        for setting, names in builtin_names.items()
        if (source := getattr(config, setting, None)) and source.lower() not in names
    }
    maps = {f"analysis.{setting}": url for setting, url in config.analysis.raster_urls.items()}
    return {"store": config.store} | sources | maps


def load_worker_plan(url: str) -> tuple[Product, Run]:
    """Load the plan at `url` and configure this process as one of its workers."""
    configure_json_logging()  # Dask workers do not start through the CLI
    configure_allocator()
    run = Run.from_url(url)
    product = get_product(run.plan.product)
    if run.plan.step_versions != product.step_versions:
        raise InputError(
            f"Step version mismatch: the plan has {run.plan.step_versions}, but this worker has "
            f"{product.step_versions}. Use the same version of treecensus everywhere."
        )
    run.compute = run.compute.apply_worker_environment()
    return product.truncate_steps(run.plan.until), run


def find_pending_tiles_or_status(
    product: ProductPipeline, run: Run, listener: TaskListener
) -> dict[str, int] | RunStatus:
    """Return the completed step count of each pending tile, or the status of a finished run.

    Completed steps are reported to `listener`. A finished run, summary included, is published.
    """
    pending = find_pending_tiles(product, run, tiles := load_tile_tasks(product, run))
    for tile in run.plan.tiles:
        for step in product.tile_steps[: pending.get(tile)]:
            listener(step.name, tile, 1)
    if not pending and read_status(product, run, tiles).exit_status == 0:
        return publish_status(product, run, tiles)
    return pending
