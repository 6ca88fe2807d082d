"""Stratified random sampling: points for area estimates and plots for counts."""

import logging

import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from shapely import Geometry

from treecensus.analysis.validation.config import MAX_UNITS, SampleConfig
from treecensus.analysis.validation.estimators import (
    Z_95,
    allocate_units,
    compute_default_shares,
    compute_sample_size,
)
from treecensus.analysis.validation.geopackage import CROWNS_LAYER, LabellingLayer
from treecensus.analysis.validation.results import ResultTables
from treecensus.analysis.validation.sampling_frame import (
    SamplingFrame,
    StratumTotals,
    select_point_cell_m,
)
from treecensus.analysis.validation.spec import SamplingSpec
from treecensus.analysis.validation.strata import PLOTS, POINTS, SamplingScheme
from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.grid.vectorize import vectorize_runs
from treecensus.geo.grid.windows import PixelWindow, extract_polygons
from treecensus.geo.zonal.row_labels import ALL
from treecensus.io.store import compute_cache_key, compute_multihash
from treecensus.io.vector.geoparquet import decode_geometries
from treecensus.pipeline.run_reader import RunReader, get_centroids
from treecensus.sources.ancillary.zones import Zones
from treecensus.typing import FloatArray, IntArray

log = logging.getLogger(__name__)
_DEFAULT_SAMPLE_SIZES = {POINTS: 500, PLOTS: 150}
# The minimum size derived from a target precision; smaller samples give unreliable intervals.
_MIN_SAMPLE_SIZES = {POINTS: 100, PLOTS: 30}


def draw_sample(
    reader: RunReader, spec: SamplingSpec, zones: Zones | None, options: SampleConfig
) -> ResultTables:
    """Return the strata table and the sample units in labelling order."""
    if options.plots and not reader.crown_columns:
        raise InputError("--plots samples tree counts, which require a run with --crowns.")
    samples = []
    cell_sizes_m = {POINTS: select_point_cell_m(reader), PLOTS: options.plot_m}
    for index, (scheme, cell_m) in enumerate(cell_sizes_m.items()):
        if getattr(options, scheme.units) != 0 and (scheme is POINTS or reader.crown_columns):
            frame = SamplingFrame(reader, spec, scheme, cell_m, zones)
            rng = np.random.default_rng([options.seed, index])
            samples.append(_draw_units(frame, zones.names if zones else [ALL], options, rng))
    if not samples:
        raise InputError(
            "The sample would have neither points nor plots. Check --points and --plots."
        )
    return ResultTables(
        *(pd.concat(parts, ignore_index=True) for parts in zip(*samples, strict=True))
    )


def compute_zones_key(zones: Zones | None) -> str | None:
    if zones is None:
        return None
    return compute_cache_key(
        zones.table["zone"].to_pylist(),
        compute_multihash(b"".join(zones.table["geometry"].to_pylist())),
    )


def build_strata_table(
    frame: SamplingFrame, totals: StratumTotals, zone_names: list[str]
) -> pd.DataFrame:
    """Tabulate the strata; `size` is in m² for points and in cells for plots."""
    scheme = frame.scheme
    return pd.DataFrame(
        {
            "units": scheme.units,
            "cell_m": round(frame.grid.pixel_m),
            "zone": np.repeat(zone_names, len(scheme.strata)),
            "stratum": np.tile(scheme.strata, len(zone_names)),
            "size": totals.sizes,
            "mapped_m2": totals.mapped_m2,
            "mapped_count": totals.trees,
        }
    )


def build_sample_layers(
    spec: SamplingSpec, key: str, units: pd.DataFrame
) -> dict[str, LabellingLayer]:
    """Build the layers to label, omitting the map's predictions so that labelling is blind."""
    layers = {}
    layer_specs = {
        POINTS.units: (
            f"Is it on the crown of {spec.point_target}? Write yes or no.",
            "label",
            pa.string(),
            "Point",
        ),
        PLOTS.units: (
            f"Count {spec.count_target} with their centre inside.",
            "count",
            pa.int32(),
            "MultiPolygon",
        ),
    }
    for name, layer_units in units.groupby("units", sort=False):
        instructions, label_column, label_type, geometry_type = layer_specs[name]
        columns = {
            "id": pa.array(f"{key}-" + layer_units["unit"]),
            label_column: pa.nulls(len(layer_units), label_type),
            "note": pa.nulls(len(layer_units), pa.string()),
            **{axis: pa.array(layer_units[axis].round(7)) for axis in ("longitude", "latitude")},
        }
        shapes = shapely.from_wkb(layer_units["geometry"].to_numpy())
        layers[name] = LabellingLayer(instructions, columns, shapes, geometry_type)
    if PLOTS.units in layers:
        instructions = "For their area too, outline the crowns that you count."
        layers[CROWNS_LAYER] = LabellingLayer(
            instructions, {"note": pa.nulls(0, pa.string())}, np.empty(0, object)
        )
    return layers


def _draw_units(
    frame: SamplingFrame, zone_names: list[str], options: SampleConfig, rng: np.random.Generator
) -> ResultTables:
    scheme, totals = frame.scheme, frame.compute_totals()
    if not totals.sizes.any():
        raise InputError(f"The run {frame.reader.run.plan.name} observed no land.")
    if len(zone_names) > 1 and not totals.sizes[len(scheme.strata) :].any():
        raise InputError(f"The zones of {options.zones} do not overlap the run's observed area.")
    counts = _allocate_sample(scheme, totals, options)
    strata, sampled_strata = np.repeat(np.arange(len(counts)), counts), np.flatnonzero(counts)
    if scheme.is_finite:
        ranks = (rng.choice(int(totals.sizes[s]), counts[s], replace=False) for s in sampled_strata)
        offsets = np.concatenate(list(ranks)) + 0.5
    else:
        offsets = rng.random(len(strata)) * totals.sizes[strata]
    table = build_strata_table(frame, totals, zone_names).assign(drawn=counts)
    units = table.loc[strata, ["units", "zone", "stratum"]].reset_index(drop=True)
    units = units.assign(**frame.locate_cells(strata, offsets))
    shapes = np.empty(len(units), object)
    # Process units in spatial order, since neighbours share cached raster blocks.
    for unit in units.sort_values(["row", "column"]).itertuples():
        cell = PixelWindow(unit.column, unit.row, unit.column + 1, unit.row + 1)
        shapes[unit.Index] = _build_unit_geometry(frame, cell, unit.stratum == "mapped", rng)
    centres = shapely.point_on_surface(shapes)
    units = units.assign(
        longitude=shapely.get_x(centres),
        latitude=shapely.get_y(centres),
        geometry=shapely.to_wkb(shapes),
    )
    units = units.iloc[_compute_labelling_order(strata, counts, rng)].dropna(subset="longitude")
    names = [f"{scheme.units[:-1]}{number + 1:04}" for number in range(len(units))]
    log.info("Sampled %d %s", len(units), scheme.units)
    return ResultTables(table[table["size"] > 0], units.assign(unit=names))


def _allocate_sample(
    scheme: SamplingScheme, stratum_totals: StratumTotals, options: SampleConfig
) -> IntArray:
    requested_size, stratum_count = getattr(options, scheme.units), len(scheme.strata)
    zone_sizes = stratum_totals.sizes.reshape(-1, stratum_count)
    totals = stratum_totals.trees if scheme.is_finite else stratum_totals.mapped_m2
    totals = totals.reshape(-1, stratum_count)
    allocations = {}
    for zone in np.flatnonzero(zone_sizes.any(axis=1)).tolist():
        sizes, mapped_totals = zone_sizes[zone], totals[zone]
        shares = compute_default_shares(
            sizes, deviations := scheme.estimate_deviations(sizes, mapped_totals)
        )
        unit_count = requested_size or _DEFAULT_SAMPLE_SIZES[scheme]
        if options.precision_pct and not requested_size and mapped_totals.any():
            target_error = options.precision_pct / 100 * mapped_totals.sum() / Z_95
            required_size = compute_sample_size(
                sizes, deviations, shares, target_error, scheme.is_finite
            )
            unit_count = max(required_size, _MIN_SAMPLE_SIZES[scheme])
        allocations[zone] = unit_count, shares
    if len(allocations) > 1 and 0 in allocations:
        # Land outside the zones only affects the total and is often tiny: cap it at its area share.
        zoned_count = sum(allocations[zone][0] for zone in allocations if zone)
        proportional_size = zoned_count * zone_sizes[0].sum() / zone_sizes[1:].sum()
        allocations[0] = min(allocations[0][0], round(proportional_size)), allocations[0][1]
    total = sum(max(unit_count, 2 * stratum_count) for unit_count, _ in allocations.values())
    if total > MAX_UNITS:
        raise InputError(
            f"The sample would have {total:,} {scheme.units}; the limit is {MAX_UNITS:,}. Use "
            f"fewer zones, a smaller --{scheme.units}, or a larger --precision-pct."
        )
    counts = np.zeros(zone_sizes.shape, int)
    for zone, (unit_count, shares) in allocations.items():
        limits: FloatArray = (
            zone_sizes[zone] if scheme.is_finite else np.full(stratum_count, np.inf)
        )
        counts[zone] = allocate_units(unit_count, shares, limits)
    return counts.ravel()


def _compute_labelling_order(
    strata: IntArray, counts: IntArray, rng: np.random.Generator
) -> IntArray:
    """Order two units per stratum first, then so that every prefix is a proportional sample."""
    ranks = np.arange(len(strata)) - (counts.cumsum() - counts)[strata]
    jitter = rng.random(len(strata))
    return np.argsort(np.where(ranks < 2, jitter - 1, (ranks + jitter) / counts[strata]))


def _build_unit_geometry(
    frame: SamplingFrame, cell: PixelWindow, is_mapped: bool, rng: np.random.Generator
) -> Geometry | None:
    """Return, in lon/lat, a plot's observed area or a random point in the cell's stratum."""
    reader, crs = frame.reader, frame.grid.crs
    square, cell_lonlat = frame.grid.to_map(cell.polygon), frame.grid.to_lonlat(cell.polygon)
    if frame.scheme.is_finite or frame.uses_mask:
        codes = (0, 1) if frame.scheme.is_finite else (int(is_mapped),)
        geometry = _vectorize_pixels(reader, cell_lonlat, codes, crs) & square
    else:
        crown_table = reader.read_crowns(
            frame.grid.to_lonlat(cell.pad(2).polygon), ["geometry"], crs
        )
        crowns = decode_geometries(crown_table)
        if is_mapped:
            geometry = shapely.union_all(
                crowns[shapely.intersects_xy(cell_lonlat, *get_centroids(crown_table))]
            )
        else:
            geometry = _vectorize_pixels(reader, cell_lonlat, (0,), crs) & square
            geometry -= shapely.union_all(crowns)
    # At the map's edge, a neighbouring cell's crown can cover all of this cell's observed land.
    if not (polygons := extract_polygons(geometry)):
        return None
    geometry = square if geometry.equals(square) else shapely.MultiPolygon(polygons)
    if not frame.scheme.is_finite:
        geometry = geopandas.GeoSeries([geometry]).sample_points(1, rng=rng).iloc[0].centroid
    return reproject_geometry(geometry, crs, LONLAT)


def _vectorize_pixels(
    reader: RunReader, area: Geometry, codes: tuple[int, ...], crs: str
) -> Geometry:
    parts = []
    for tile, _, window in reader.iter_windows(area):
        window = window.pad(1)
        runs = vectorize_runs(np.isin(tile.read(window), codes), window)
        shape = tile.grid.to_map(shapely.union_all(runs))
        parts.append(reproject_geometry(shape, tile.grid.crs, crs))
    return shapely.union_all(parts)
