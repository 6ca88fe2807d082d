"""Removal of damaged files, so that a rerun recreates exactly those outputs."""

import posixpath

from treecensus.io.store import Store
from treecensus.pipeline.backlog import recommit_outputs
from treecensus.pipeline.catalog.collections import publish_root
from treecensus.pipeline.catalog.layout import RECORD_FILENAME
from treecensus.pipeline.maintenance.inventory import (
    ProductResolver,
    RunInventory,
    list_run_names,
    read_inventory,
)
from treecensus.pipeline.maintenance.verification import StoreProblem
from treecensus.pipeline.status import publish_status


def repair_store(
    store: Store, problems: list[StoreProblem], resolve_product: ProductResolver
) -> list[str]:
    """Remove the damaged files that a rerun can recreate, and return their paths."""
    problem_paths = {problem.path for problem in problems if problem.kind != "incomplete"}
    damaged_files: set[str] = set()
    repairs = []
    # Scan every run, since runs share outputs.
    for name in list_run_names(store):
        inventory, damaged_documents = read_inventory(store, name, resolve_product), []
        prefixes = ("data/", f"{inventory.paths.directory}/")
        for path, document in inventory.documents.items():
            files = {
                asset.path
                for asset in document.assets
                if asset.checksum
                and asset.path in problem_paths
                and asset.path.startswith(prefixes)
            }
            if inventory.is_regenerated(path) and (files or path in problem_paths):
                damaged_documents.append(path)
                damaged_files |= files
        if damaged_documents or (
            inventory.run and inventory.paths.get_collection_path() in problem_paths
        ):
            repairs.append((inventory, damaged_documents))
    for inventory, _ in repairs:
        store.remove(inventory.paths.get_collection_path())
    publish_root(store)
    documents = [path for _, damaged_documents in repairs for path in damaged_documents]
    records = {
        f"{posixpath.dirname(p)}/{RECORD_FILENAME}" for p in damaged_files if p.startswith("data/")
    }
    for path in (*documents, *records, *damaged_files):
        store.remove(path)
    for inventory, _ in repairs:
        _republish_run(store, inventory)
    return sorted(problem_paths & {*documents, *damaged_files})


def _republish_run(store: Store, inventory: RunInventory) -> None:
    """Recommit the items of intact outputs, and publish the run if its input items exist.

    Missing input items are restored only by replanning the run.
    """
    run, product = inventory.run, inventory.product
    assert run
    tiles = recommit_outputs(product, run)
    if run.paths.get_item_paths(run.plan.inputs) <= store.walk(run.paths.directory).keys():
        publish_status(product, run, tiles)
