"""Protection of a run's input files and store files from being overwritten by an output."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from os import PathLike

from treecensus.config import list_input_urls
from treecensus.io.store.outputs import OutputWriter
from treecensus.pipeline.ancillary import SCENE_LIST_ADAPTER
from treecensus.pipeline.catalog.items import JSON_TYPE
from treecensus.pipeline.catalog.layout import ROOT_CATALOG, RUNS_DIRECTORY, get_data_directory
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Run
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.sources.files.identity import list_source_files
from treecensus.sources.files.scenes import list_scene_files
from treecensus.sources.registry import list_delivery_prefixes
from treecensus.sources.scene import Scene

_STORE_PATHS = (ROOT_CATALOG, RUNS_DIRECTORY, get_data_directory())


def save_input_urls(run: Run, config: RunConfig, config_file: str | PathLike[str] | None) -> None:
    """Record the locations of the inputs that the plan holds only as copies.

    They are stored outside plan.json, so that moving an input does not change the plan's key.
    """
    if urls := list_input_urls(config, config_file):
        run.store.write(_get_inputs_path(run), json.dumps(urls, indent=1).encode())


def create_output_writer(
    command: str,
    runs: Sequence[Run],
    inputs: Iterable[str] = (),
    *,
    overwrite: bool,
    layers: Collection[str] = (),
    append: bool = False,
) -> OutputWriter:
    """Create a writer that protects `inputs`, and the inputs and store files of `runs`."""

    def list_inputs() -> Iterator[str]:
        for url in inputs:
            yield from list_source_files(url) if url.lower().endswith(".vrt") else [url]
        for run in runs:
            yield from json.loads(run.store.read(_get_inputs_path(run)) or "[]")
            yield from list_scene_files(_list_scenes(run))

    paths = [*_STORE_PATHS, *(prefix.partition("/")[0] for prefix in list_delivery_prefixes())]
    return OutputWriter(
        command,
        overwrite=overwrite,
        list_inputs=list_inputs,
        reserved=[run.store.get_href(path) for run in runs for path in paths],
        layers=layers,
        append=append,
    )


def _get_inputs_path(run: Run) -> str:
    return f"{run.plan_directory}/inputs.json"


def _list_scenes(run: Run) -> Iterator[Scene]:
    for tile in prefetch_map(run.read_tile_plan, list(run.plan.tiles), REQUEST_THREADS):
        yield from (*tile.scenes, *tile.ancillary_scenes)
    for layer in run.plan.layers.values():
        if layer.media_type == JSON_TYPE:
            yield from SCENE_LIST_ADAPTER.validate_json(run.store.read_required(layer.path))
