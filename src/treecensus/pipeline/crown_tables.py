"""Writing a tile's crown tables, and reading crowns reconciled across tile borders."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.lonlat import LONLAT, get_transformer, reproject_geometry
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.store import Store, compute_cache_key
from treecensus.io.vector.export import TableStream
from treecensus.io.vector.geoparquet import (
    ROWS_PER_GROUP,
    decode_geometries,
    read_batches,
    read_table,
    set_geometries,
)
from treecensus.pipeline.catalog.entries import Asset, CatalogEntry, Overrides
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Run
from treecensus.pipeline.steps.summary import get_tile_name, save_table
from treecensus.pipeline.steps.tile_mask import TileMask
from treecensus.runtime import prefetch_map
from treecensus.typing import BoolArray

if TYPE_CHECKING:
    from treecensus.geo.crowns.delineation import CrownArrays

BORDER_CHANGES = "border-changes"
_MAX_BUFFERED_WINDOWS = 1024
# Each writer keeps one tile's crowns on the scratch disk.
_MAX_WRITERS = 4


class TileCrowns(NamedTuple):
    """A window's crowns that the tile owns, and those near its border on either side."""

    owned: pa.Table
    border: pa.Table
    is_owned: BoolArray


def partition_crowns(
    crowns: CrownArrays,
    columns: Mapping[str, Any],
    schema: pa.Schema,
    tile_mask: TileMask,
    window: PixelWindow,
) -> TileCrowns:
    """Split `crowns` into owned and border tables, adding the product-specific `columns`."""
    grid, crs = tile_mask.grid, tile_mask.grid.crs
    lonlat = get_transformer(crs, LONLAT).transform(*grid.to_xy(*crowns.centroid.T))
    # A crown's ID comes from its first pixel, so it does not depend on tiles or windows.
    crs_id = crs.removeprefix("EPSG:") if crs.startswith("EPSG:") else compute_cache_key(crs)[:6]
    first_pixels = zip(*grid.to_xy(*(crowns.first_pixel + 0.5).T), strict=True)
    common_columns = {
        "id": [f"{crs_id}-{east * 10:.0f}-{north * 10:.0f}" for east, north in first_pixels],
        "tile": [tile_mask.tile.name] * len(crowns.outline),
        "area_m2": (crowns.area_px * grid.pixel_m**2).round(6),
        "eccentricity": crowns.eccentricity.round(4),
        "longitude": lonlat[0],
        "latitude": lonlat[1],
        "geometry": shapely.to_wkb(shapely.orient_polygons(grid.to_map(crowns.outline))),
    }
    table = pa.table({**common_columns, **columns}, schema=schema)
    in_run = tile_mask.is_in_run(*lonlat, crowns.centroid, window)
    is_owned = in_run & tile_mask.is_in_tile(*lonlat)
    is_near_border = in_run & tile_mask.is_near_border(
        crowns.centroid, MAX_CROWN_RADIUS_PX / 2, window
    )
    border = table.add_column(2, "owned", pa.array(is_owned)).filter(is_near_border)
    border = set_geometries(border, reproject_geometry(decode_geometries(border), crs, LONLAT))
    return TileCrowns(table.filter(is_owned), border, is_owned)


class CrownWriter(ExitStack):
    """Writes a tile's crowns as the assets `crowns` and `border`.

    `add_columns` is called in the writing thread, with the crowns of many windows at once.
    """

    def __init__(
        self,
        context: StepContext,
        schema: pa.Schema,
        crs: str,
        add_columns: Callable[[pa.Table], pa.Table] = lambda crowns: crowns,
    ) -> None:
        super().__init__()
        self._add_columns, schema = add_columns, add_columns(schema.empty_table()).schema
        self._buffer: list[TileCrowns] = []
        self._buffered_row_count = 0
        self.owned_writer = self.enter_context(
            context.open_table_writer("crowns", schema, crs, "Crowns whose centroid is in the tile")
        )
        border_schema = schema.insert(2, pa.field("owned", pa.bool_()))
        self._border_writer = self.enter_context(
            context.open_table_writer(
                "border", border_schema, LONLAT, "Crowns on both sides of the tile's border"
            )
        )
        self.push(lambda exc_type, *_: None if exc_type else self._flush())

    def __enter__(self) -> Self:
        return self

    def write(self, crowns: TileCrowns) -> None:
        if row_count := len(crowns.owned) + len(crowns.border):
            self._buffer.append(crowns)
            self._buffered_row_count += row_count
        if self._buffered_row_count >= ROWS_PER_GROUP or len(self._buffer) > _MAX_BUFFERED_WINDOWS:
            self._flush()

    def _flush(self) -> None:
        if self._buffer:
            owned_tables, border_tables, _ = zip(*self._buffer, strict=True)
            self.owned_writer.write(self._add_columns(pa.concat_tables(owned_tables)))
            self._border_writer.write(self._add_columns(pa.concat_tables(border_tables)))
        self._buffer, self._buffered_row_count = [], 0


def save_border_changes(context: StepContext, crs: str) -> pa.Table:
    """Save and return the border crowns to drop or add; `crs` must be equal-area."""
    from treecensus.geo.crowns.seams import reconcile_border_crowns

    tables = [
        read_table(context.store.read_required(tile.assets["border"].path))
        for tile in context.upstream
    ]
    border = pa.concat_tables(tables).drop_columns("bbox")
    tile_indices = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    is_owned = border["owned"].to_numpy()
    is_kept = reconcile_border_crowns(
        reproject_geometry(decode_geometries(border), LONLAT, crs), tile_indices, is_owned
    )
    changes = border.filter(is_kept != is_owned)
    save_table(context, BORDER_CHANGES, changes, LONLAT, "Owned crowns to drop and others to add")
    return changes


def save_reconciled_crowns(context: StepContext, summary: CatalogEntry) -> Overrides:
    """Apply the border changes to the tiles' `crowns`, and return the replacement assets.

    Only tiles that have a border change are rewritten. The summary's table of border changes is
    replaced with an empty one, so that the concatenated `crowns` assets are the run's final crowns.
    """
    if BORDER_CHANGES not in summary.assets:
        return {}
    content = context.store.read_required(summary.assets[BORDER_CHANGES].path)
    changes = read_table(content).drop_columns("bbox")
    schema, changed_tiles = changes.drop_columns("owned").schema, set(changes["tile"].to_pylist())
    if not (tiles := [tile for tile in context.upstream if get_tile_name(tile) in changed_tiles]):
        return {}

    def save_tile(tile: CatalogEntry) -> dict[str, Asset]:
        name, crs = f"crowns-{get_tile_name(tile)}", get_tile_crs(tile)
        batches = read_reconciled_crowns(context.store, tile, changes, schema.names)
        title = "The tile's crowns, with borders reconciled"
        with context.open_table_writer(name, schema, crs, title) as writer:
            for table in TableStream(schema, batches, crs).iter_tables(crs):
                writer.write(table.select(schema.names).cast(schema))
        return {"crowns": context.assets[name]}

    saved = prefetch_map(save_tile, tiles, min(context.compute.thread_count, _MAX_WRITERS))
    crowns = dict(zip((tile.id for tile in tiles), saved, strict=True))
    title = "Empty: `crowns` assets are reconciled"
    save_table(context, BORDER_CHANGES, changes.slice(0, 0), LONLAT, title)
    return {
        tiles[0].collection: crowns,
        summary.collection: {summary.id: {BORDER_CHANGES: context.assets[BORDER_CHANGES]}},
    }


def read_reconciled_crowns(
    store: Store, tile: CatalogEntry, changes: pa.Table, columns: list[str]
) -> Iterator[tuple[pa.Table, str]]:
    """Yield batches of a tile's crowns with their CRS, after applying the border `changes`.

    Each row of `changes` is a border crown, which is dropped if `owned` and added otherwise.
    """
    changes = changes.filter(pc.field("tile") == get_tile_name(tile))
    with store.open(tile.assets["crowns"].path) as file:
        for table in read_batches(file, columns):
            yield remove_dropped_crowns(table, changes, get_tile_name(tile)), get_tile_crs(tile)
    yield select_added_crowns(changes).select(columns), LONLAT


def remove_dropped_crowns(crowns: pa.Table, changes: pa.Table, tile_id: str) -> pa.Table:
    """Return the stored `crowns` of a tile without those that the border `changes` drop."""
    dropped = changes.filter(pc.field("owned") & (pc.field("tile") == tile_id))
    return crowns.filter(pc.invert(pc.is_in(crowns["id"], dropped["id"].combine_chunks())))


def select_added_crowns(changes: pa.Table) -> pa.Table:
    """Return the crowns that the border `changes` add, with geometry in longitude and latitude."""
    return changes.filter(~pc.field("owned"))


def read_crown_rows(run: Run, summary: CatalogEntry, tiles: list[CatalogEntry]) -> TableStream:
    """Read all crowns, in the tiles' CRS if they share one, else in the equal-area CRS."""
    changes = read_table(run.store.read_required(summary.assets[BORDER_CHANGES].path))
    schema = changes.drop_columns(["owned", "bbox"]).schema
    crs_set = set(map(get_tile_crs, tiles))
    batches = (
        batch
        for tile in tiles
        for batch in read_reconciled_crowns(run.store, tile, changes, schema.names)
    )
    crs = crs_set.pop() if len(crs_set) == 1 else run.plan.equal_area_crs
    return TableStream(schema, batches, crs)


def get_tile_crs(tile: CatalogEntry) -> str:
    return str(tile.properties["treecensus:results"]["crs"])
