"""Creation of the runner that a run's config selects."""

from collections.abc import Callable

from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Run
from treecensus.pipeline.status import RunStatus
from treecensus.pipeline.step import ProductPipeline
from treecensus.runners import TaskListener

Runner = Callable[[Run, TaskListener], RunStatus]


def create_runner(product: ProductPipeline, config: RunConfig) -> Runner:
    """Create the runner for `config.runner`, rejecting unsupported settings before planning."""
    if config.runner == "argo":
        from treecensus.runners.argo.runner import ArgoRunner

        return ArgoRunner(product, config)
    if config.runner == "dask":
        from treecensus.runners.dask.runner import DaskRunner

        return DaskRunner(product, config)
    from treecensus.runners.local import LocalRunner

    return LocalRunner(product, config)
