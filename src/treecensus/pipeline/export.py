"""Exporting a layer of a run as one file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from treecensus.errors import InputError
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store
from treecensus.io.vector.export import SPATIAL_SUFFIXES, TABULAR_SUFFIXES, TableStream
from treecensus.pipeline.completeness import Completeness
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.export_rasters import (
    RasterLayer,
    decode_dates,
    iter_date_rasters,
    iter_mosaic_rasters,
    merge_rasters,
    rescale_raster,
    write_geotiff,
)
from treecensus.pipeline.output_protection import create_output_writer
from treecensus.pipeline.plan import Run
from treecensus.pipeline.results import RunResults, make_not_ready_error
from treecensus.pipeline.scratch import create_scratch_directory
from treecensus.pipeline.status import measure_completeness, read_status
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.steps import mosaic
from treecensus.pipeline.task import TileTasks, load_tile_tasks
from treecensus.sources.radiometry import detect_value_encoding

_MOSAIC_LAYERS = ("mosaic", "date")
_RASTER_SUFFIXES = (".tif", ".tiff")


def export_layer(
    product: ProductPipeline,
    run: Run,
    layer: str,
    output_url: str,
    tile_ids: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Write `layer` to `output_url` atomically; a GeoPackage keeps its other layers."""
    layer_steps = {**product.tile_rasters, **dict.fromkeys(_MOSAIC_LAYERS, mosaic.NAME)}
    if tile_ids and layer not in layer_steps:
        raise InputError(
            f"Cannot export {layer} by tile. Only {', '.join(layer_steps)} can be exported by tile."
        )
    writer = create_output_writer("export", [run], overwrite=overwrite, layers=[layer], append=True)
    writer.check([output_url])
    all_tiles = load_tile_tasks(product, run)
    tiles = [TileTasks(product, run, name) for name in tile_ids] or all_tiles
    completeness = measure_completeness(run, read_status(product, run, all_tiles))
    with create_scratch_directory() as scratch_directory, RasterPool() as pool:
        path = Path(scratch_directory, Store.split_url(output_url)[1])
        context = StepContext(run.store, "", path.parent, [], run.compute, pool, lambda *_: None)
        if layer in layer_steps:
            _write_from_tiles(run, tiles, layer, layer_steps[layer], context, path, completeness)
        else:
            _write_from_summary(product, run, tiles, layer, context, path, completeness)
        writer.write_file(output_url, path)
    completeness.warn_if_partial()


def _write_from_tiles(
    run: Run,
    tiles: list[TileTasks],
    layer: str,
    step: str,
    context: StepContext,
    path: Path,
    completeness: Completeness,
) -> None:
    _check_suffix(path, layer, _RASTER_SUFFIXES)
    if not (entries := [tile.outputs[step] for tile in tiles if step in tile.outputs]):
        raise make_not_ready_error(run)

    def merge_parts(rasters: Iterable[RasterLayer | None]) -> RasterLayer:
        if raster_list := list(filter(None, rasters)):
            return merge_rasters(raster_list, run.plan.equal_area_crs)
        raise InputError(
            f"The run {run.plan.name} has no {layer}: its entire area is masked or has no imagery."
        )

    card, tags = run.plan.card, {}
    mosaics = [
        mosaic.MosaicReader(replace(context, upstream=[entry]))
        for entry in entries
        if step == mosaic.NAME
    ]
    if not mosaics:
        raster = merge_parts(
            RasterLayer.from_entry(entry, layer, run.store, context.pool) for entry in entries
        )
        tags = card.provenance
    elif layer == "date":
        raster = decode_dates(
            merge_parts(part for tile in mosaics for part in iter_date_rasters(tile))
        )
    else:
        raster = merge_parts(
            part for tile in mosaics for part in iter_mosaic_rasters(tile, card.bands)
        )
        scenes = [scene for tile in mosaics for scene in tile.scenes]
        # The tag keeps the file from being read as 8-bit aerial imagery when used as input.
        tags = {"values": detect_value_encoding(scenes)}
        if tags["values"] == "scaled":
            raster = rescale_raster(raster, scenes[0].scale or 255)
    write_geotiff(raster, path, tags | completeness.tags, run.compute.thread_count)


def _write_from_summary(
    product: ProductPipeline,
    run: Run,
    tiles: list[TileTasks],
    layer: str,
    context: StepContext,
    path: Path,
    completeness: Completeness,
) -> None:
    results, tags = RunResults(product, run, tiles), run.plan.card.provenance
    if layer in product.tables:
        rows = product.tables[layer](run, results.summary, results.tiles)
        _check_suffix(path, layer, SPATIAL_SUFFIXES if rows.crs else TABULAR_SUFFIXES)
        completeness.write_rows(rows, path, layer, tags)
    elif layer in results.table_names:
        _check_suffix(path, layer, TABULAR_SUFFIXES)
        table = results.read_table(layer)
        completeness.write_rows(TableStream(table.schema, [(table, "")]), path, layer, tags)
    elif raster := results.open_grid(layer, context.pool):
        _check_suffix(path, layer, _RASTER_SUFFIXES)
        write_geotiff(raster, path, tags | completeness.tags, run.compute.thread_count)
    else:
        tables = [*product.tables, *results.table_names]
        layers = ", ".join([*product.tile_rasters, *tables, *_MOSAIC_LAYERS, *results.grid_names])
        hint = ""
        if settings := product.optional_layers.get(layer):
            hint = (
                f", which requires {settings}. A rerun with that setting reuses the inference "
                "results"
            )
        raise InputError(
            f"The run {run.plan.name} has no layer {layer}{hint}. Available layers: {layers}."
        )


def _check_suffix(path: Path, layer: str, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"Cannot write {layer} as {path.name}. Supported extensions: {', '.join(suffixes)}."
        )
