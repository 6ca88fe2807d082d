"""Argo runner: submits the product's WorkflowTemplate and polls the store for progress."""

import logging
import time
from collections.abc import Iterator

import stamina

from treecensus.errors import StorageError, TreecensusError
from treecensus.io.store import compute_cache_key
from treecensus.pipeline.catalog.layout import list_item_ids
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Run
from treecensus.pipeline.status import RunStatus, read_status
from treecensus.pipeline.step import ProductPipeline
from treecensus.runners import TaskListener
from treecensus.runners.argo import names
from treecensus.runners.argo.client import ArgoClient, ArgoNotFoundError, WorkflowStatus
from treecensus.runners.worker import check_reachable_from_pods, find_pending_tiles_or_status

log = logging.getLogger(__name__)
POLL_INTERVAL_S = 3.0
# A restart of the Argo Server or of a port-forward must not abort a run that takes hours.
_RETRY_TIMEOUT_S = 600.0


class ArgoRunner:
    """Runner that plans locally, so that the AOI, model and labels can be local files."""

    def __init__(self, product: ProductPipeline, config: RunConfig) -> None:
        check_reachable_from_pods(config)
        self._product, self._template = product, names.format_name(product.name)
        self._client = ArgoClient(config.cluster, config.namespace)
        self._client.check_template(self._template)

    def __call__(self, run: Run, listener: TaskListener) -> RunStatus:
        product, client = self._product, self._client
        if isinstance(pending := find_pending_tiles_or_status(product, run, listener), RunStatus):
            return pending
        seen_items = set(self._list_committed_items(run))
        labels = {names.PLAN_LABEL: compute_cache_key(run.url)}
        parameters = {"name": run.plan.name, "plan": run.url}
        workflow = client.find_active_workflow(labels) or client.submit_workflow(
            self._template, parameters, labels
        )
        log.info(
            "Monitoring workflow %s. It continues if this command exits; stop it with `argo stop "
            "-n %s %s`",
            *(workflow, client.namespace, workflow),
        )
        while True:
            workflow_status = self._get_workflow_status(workflow)
            for step, item_id in set(self._list_committed_items(run)) - seen_items:
                seen_items.add((step, item_id))
                listener(step, item_id.partition("-")[0], 1)
            if workflow_status.has_ended:
                break
            time.sleep(POLL_INTERVAL_S)
        status = read_status(product, run)
        if status.state == "planned":
            raise TreecensusError(
                f"Workflow {workflow} ended before any tile started. {workflow_status.message}"
            )
        if status.totals:
            listener(product.summary_step.name, None, 1)
        if workflow_status.message:
            log.error("%s: %s", workflow, workflow_status.message)
        return status

    def _get_workflow_status(self, workflow: str) -> WorkflowStatus:
        retry = stamina.retry(on=StorageError, attempts=None, timeout=_RETRY_TIMEOUT_S)
        try:
            return retry(self._client.get_workflow_status)(workflow)
        except ArgoNotFoundError:
            return WorkflowStatus("Error", "The workflow was deleted.")

    def _list_committed_items(self, run: Run) -> Iterator[tuple[str, str]]:
        """Yield (step, item ID) pairs from listings, which are far cheaper than the run status."""
        for step in self._product.tile_steps:
            for item_id in list_item_ids(run.store, run.paths, step.name):
                yield step.name, item_id
