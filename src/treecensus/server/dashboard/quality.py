"""Quality checks that flag tiles for review."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import shapely

from treecensus.analysis.dashboard import QualityFlag
from treecensus.errors import format_error
from treecensus.geo.grid.tiles import Tile
from treecensus.io.raster.reader import RasterPool
from treecensus.io.vector.geoparquet import read_table
from treecensus.pipeline.heartbeat import RUN_SCOPE
from treecensus.pipeline.steps import mosaic
from treecensus.server.dashboard.layers import (
    IMAGERY_LAYER,
    BandValues,
    get_dashboard_spec,
    list_layer_files,
    make_projector,
    read_asset,
    read_manifest,
    sample_points,
)
from treecensus.server.dashboard.monitor import BackgroundWorker, RunSnapshot

MIN_COVERAGE = 0.9
MAX_Z_SCORE, MAX_PIXEL_RATIO = 2, 1.5
_CELL_DEGREES = 100 / 111_320
_MIN_BORDER_CELLS = 20
_QUADRANT_SIGNS = np.array([[1, 1, -1, -1], [1, -1, 1, -1]])


class QualityChecker:
    """Checks each tile in the background, and caches its flags until its items change."""

    def __init__(self, pool: RasterPool) -> None:
        self._pool, self._workers = pool, defaultdict[str, BackgroundWorker](BackgroundWorker)
        self._cache: dict[tuple[str, str], tuple[object, list[QualityFlag]]] = {}

    def get_flags(
        self, snapshot: RunSnapshot, *, start: bool = True
    ) -> tuple[dict[str, list[QualityFlag]], int]:
        """Return the flags of the checked tiles, and the number of unchecked tiles."""
        name, flags_by_tile, pending = snapshot.index.run.plan.name, defaultdict(list), {}
        summary_ids = [task.item_id for task in snapshot.task_states[RUN_SCOPE].values()]
        for tile, steps in snapshot.tiles.items():
            version = [snapshot.index.run.key, steps[mosaic.NAME].item_id, *summary_ids]
            cached_version, flags = self._cache.get((name, tile), (None, []))
            if cached_version == version:
                flags_by_tile[tile] = flags
            elif steps[mosaic.NAME].item_id:
                pending[tile] = version

        def check_pending() -> None:
            observed_ha = _read_observed_ha(snapshot)
            for tile, version in pending.items():
                flags = list(check_tile(snapshot, self._pool, tile, observed_ha.get(tile)))
                self._cache[name, tile] = version, flags

        if pending and start:
            self._workers[name].start(check_pending)
        return {tile: flags for tile, flags in flags_by_tile.items() if flags}, len(pending)


def check_tile(
    snapshot: RunSnapshot, pool: RasterPool, tile: str, observed_ha: float | None
) -> Iterator[QualityFlag]:
    for flags in (
        _check_coverage(snapshot, tile, observed_ha),
        _check_domain_shift(snapshot, pool, tile),
        _run_grid_checks(snapshot, pool, tile),
        _check_borders(snapshot, pool, tile),
    ):
        try:
            yield from flags
        except Exception as error:
            yield QualityFlag("not checked", format_error(error))


def _read_observed_ha(snapshot: RunSnapshot) -> dict[str, float | None]:
    if not (summary := snapshot.get_item(RUN_SCOPE, snapshot.index.summary_step)):
        return {}
    rows = read_table(read_asset(snapshot.index.run.store, summary, "totals")).to_pylist()
    return {row["tile"]: row["observed_ha"] for row in rows}


def _check_coverage(
    snapshot: RunSnapshot, tile: str, observed_ha: float | None
) -> Iterator[QualityFlag]:
    plan, item = snapshot.index.run.plan, snapshot.get_item(tile, mosaic.NAME)
    assert item
    mosaic_flags = set(item.results.get("flags", ()))
    if (clear_pct := item.results.get("clear_pct")) is not None:
        if clear_pct < 100 * MIN_COVERAGE or "low-coverage" in mosaic_flags:
            text = f"Only {clear_pct:.0f} % of its land has clear imagery."
            yield QualityFlag("low coverage", text)
    elif observed_ha is not None and "land" not in item.layers:
        pixel_m = snapshot.index.get_tile_plan(tile).lattice.pixel_m
        fraction = observed_ha * 1e4 / max(plan.tile_pixels[tile] * pixel_m**2, 1)
        if fraction < MIN_COVERAGE:
            text = f"Only {100 * fraction:.0f} % of its scenes' area is observed."
            yield QualityFlag("low coverage", text)
    for flag in sorted(mosaic_flags - {"low-coverage"}):
        yield QualityFlag("mosaic", f"The mosaic reports {flag}.")


def _check_domain_shift(
    snapshot: RunSnapshot, pool: RasterPool, tile: str
) -> Iterator[QualityFlag]:
    if snapshot.index.run.plan.until == mosaic.NAME:
        return  # the run has no inference step
    card, manifest = snapshot.index.run.plan.card, read_manifest(snapshot, tile)
    pixel_sizes_m = [
        max(scene.lattice.measure_pixel_size_m(scene.extent)) for scene in manifest.scenes[:50]
    ]
    pixel_m = float(np.median(pixel_sizes_m)) if pixel_sizes_m else 0
    if pixel_m > MAX_PIXEL_RATIO * card.pixel_m:
        text = f"Its pixels are {pixel_m:.2g} m, but the model was trained on {card.pixel_m:.2g} m."
        yield QualityFlag("unfamiliar imagery", text)
    if not card.band_statistics:
        return
    statistics = np.array(card.band_statistics)
    files, patches = list_layer_files(snapshot, tile, IMAGERY_LAYER), []
    footprint = shapely.geometry.shape(snapshot.index.get_tile_plan(tile).footprint)
    # Sample one patch per quadrant, since reading a whole file without overviews is slow.
    (x, y) = footprint.envelope.centroid.coords[0]
    offsets = np.mgrid[-16:16, -16:16] * _CELL_DEGREES / 16
    quadrants = shapely.box(x, y, x + _QUADRANT_SIGNS[0], y + _QUADRANT_SIGNS[1])
    for quadrant in shapely.intersection(footprint, quadrants):
        if not quadrant.area:
            continue
        points = offsets + np.reshape(quadrant.representative_point().coords, (2, 1, 1))
        inner_points = points[:, shapely.intersects_xy(footprint, *points)]
        values = sample_points(pool, files, make_projector(*inner_points), card.bands)
        patches += [] if values is None else [values[:, ~np.isnan(values[0])]]
    if sum(patch.shape[1] for patch in patches) >= 100:
        means = np.concatenate(patches, axis=1).mean(axis=1)
        z_scores = np.abs(means - statistics[0]) / statistics[1]
        if z_scores[band := int(z_scores.argmax())] > MAX_Z_SCORE:
            training_range = f"{statistics[0][band]:.0f} ± {statistics[1][band]:.0f}"
            text = (
                f"Its {card.bands[band]} band averages {means[band]:.0f}; in training, "
                f"{training_range}."
            )
            yield QualityFlag("unfamiliar imagery", text)


def _run_grid_checks(snapshot: RunSnapshot, pool: RasterPool, tile: str) -> Iterator[QualityFlag]:
    (south, west), offsets = Tile.parse(tile), np.linspace(0, 1, 445, endpoint=False) + 1 / 890
    for layer, check in get_dashboard_spec(snapshot).grid_checks.items():
        points = make_projector(*np.meshgrid(west + offsets, south + offsets))
        values = sample_points(pool, list_layer_files(snapshot, RUN_SCOPE, layer), points)
        if values is not None and len(valid_values := values[~np.isnan(values)]):
            yield from filter(None, [check(valid_values)])


def _check_borders(snapshot: RunSnapshot, pool: RasterPool, tile: str) -> Iterator[QualityFlag]:
    """Flag discontinuities at the east and north borders of `tile`."""
    layer = get_dashboard_spec(snapshot).border_layer
    if not (layer and (files := list_layer_files(snapshot, RUN_SCOPE, layer))):
        return
    area_files = list_layer_files(snapshot, RUN_SCOPE, "observed-area-100m")
    (south, west) = Tile.parse(tile)
    cell_width = _CELL_DEGREES / np.cos(np.radians(south + 0.5))
    # Four strips parallel to the border, excluding the cells that it crosses.
    offsets = np.array([-3.9, -1.3, 1.3, 3.9])[:, None]
    east_strips = west + 1 + offsets * cell_width, south + np.arange(0, 1, _CELL_DEGREES)
    north_strips = west + np.arange(0, 1, cell_width), south + 1 + offsets * _CELL_DEGREES
    borders = {Tile(south, west + 1): east_strips, Tile(south + 1, west): north_strips}
    for neighbour, (x, y) in borders.items():
        if neighbour.name not in snapshot.tiles:
            continue
        project = make_projector(*map(np.array, np.broadcast_arrays(x, y)))
        values = sample_points(pool, files, project)
        observed_m2 = sample_points(pool, area_files, project)
        if values is None or observed_m2 is None:
            continue
        strips = values[0][:, (observed_m2[0] > MIN_COVERAGE * 1e4).all(axis=0)]
        if has_discontinuity(strips):
            tile_mean, neighbour_mean = strips[1:3].mean(axis=1)
            change = f"from {tile_mean:.3g} to {neighbour_mean:.3g}"
            text = f"Values per hectare jump {change} at the border with {neighbour.name}."
            yield QualityFlag("border step", text)


def has_discontinuity(strips: BandValues) -> bool:
    """Return whether the middle two of four `strips` differ beyond noise and the local slope."""
    if strips.shape[1] < _MIN_BORDER_CELLS:
        return False
    diff_before, diff_across, diff_after = np.diff(strips, axis=0)
    jump, standard_error = abs(diff_across.mean()), diff_across.std() / np.sqrt(len(diff_across))
    slope = (abs(diff_before.mean()) + abs(diff_after.mean())) / 2
    return bool(jump > max(4 * standard_error, 2 * slope, 0.2 * strips[1:3].mean()))
