"""Report figure of the area that a run did not observe, by cause."""

from typing import Any

import numpy as np
import pandas as pd
import shapely
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from treecensus.analysis.report import charts, maps
from treecensus.analysis.report.context import MAX_FINE_MAP_M, OBSERVED_LAYER, ReportSource
from treecensus.analysis.report.formatting import format_list, format_number, format_percent
from treecensus.analysis.report.sections import FigureContent, ReportFigure, TableView
from treecensus.geo.grid.lonlat import from_lonlat
from treecensus.geo.metrics import M2_PER_HA
from treecensus.io.vector.geoparquet import decode_geometries, read_table
from treecensus.pipeline.ancillary import AOI
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.typing import GeometryArray

_TABLE = "not-observed"
# Relative difference between the vector and raster measurements of one area.
_AREA_TOLERANCE = 1e-3
_COLORMAP = LinearSegmentedColormap.from_list("observed", [charts.NODATA_COLOUR, "#5fb088"])
_UNFINISHED = "failed or unfinished tiles"
_STYLES: dict[str, dict[str, Any]] = {
    "Area asked for": {"facecolor": charts.NODATA_COLOUR, "edgecolor": charts.MUTED_COLOUR},
    _UNFINISHED.capitalize(): {"facecolor": "#fbe3e1", "edgecolor": charts.RED, "hatch": "////"},
}


def _render_coverage(source: ReportSource) -> FigureContent:
    run, missing_tiles = source.reader.run, source.results.missing_tiles
    plans = prefetch_map(run.read_tile_plan, missing_tiles, REQUEST_THREADS)
    missing_shapes = np.array([shapely.geometry.shape(plan.footprint) for plan in plans], object)
    aoi_layer = run.plan.layers.get(AOI)
    aoi_shapes = (
        decode_geometries(read_table(run.store.read_required(aoi_layer.path)))
        if aoi_layer
        else missing_shapes[:0]
    )
    projected_shapes = (
        from_lonlat(shapes, run.plan.equal_area_crs) for shapes in (aoi_shapes, missing_shapes)
    )
    table = _build_coverage_table(
        source, *(shapely.area(shapes).sum() / M2_PER_HA for shapes in projected_shapes)
    )
    source.tables[_TABLE] = table
    caption = "Land that was not observed is in no other figure. It does not count as empty."
    for reason, names in (
        (_UNFINISHED, missing_tiles),
        ("tiles without imagery", run.plan.tiles_without_imagery),
    ):
        caption += f" The {reason}: {format_list(names)}." if names else ""
    area_ha, share_pct = table.iloc[1:-1][["area_ha", "share_pct"]].sum()
    if not area_ha and not missing_tiles:
        return FigureContent(None, "All of the area was observed.", [TableView(_TABLE, table)])
    summary = (
        f"{format_number(area_ha)} ha, {format_percent(share_pct)} of the area, were not observed."
    )
    figure = _plot_coverage_map(source, [aoi_shapes, missing_shapes])
    return FigureContent(figure, caption, [TableView(_TABLE, table)], summary)


def _plot_coverage_map(source: ReportSource, areas: list[GeometryArray]) -> Figure:
    """Plot the coverage map; `areas` are in degrees, in the order of `_STYLES`."""
    crs = source.plan.equal_area_crs
    extent = shapely.GeometryCollection(
        list(from_lonlat(np.concatenate([*areas, [source.footprint]]), crs))
    )
    renderer = maps.MapRenderer(crs, extent, source.zones, source.footprint)
    figure, (axes,) = renderer.create_panels()
    handles = []
    for shapes, (name, style) in zip(areas, _STYLES.items(), strict=True):
        if len(shapes):
            maps.draw_polygons(axes, list(renderer.project_shapes(shapes)), zorder=-0.5, **style)
            handles.append(Patch(label=name, **style))
    if source.has_layer(OBSERVED_LAYER):
        cell_m = 30 if source.side_m < MAX_FINE_MAP_M else 100
        overview = source.get_overview(f"observed-area-{cell_m}m")
        observed_pct = overview._replace(values=np.minimum(100 * overview.values / cell_m**2, 100))
        renderer.draw_continuous([axes], observed_pct, "Observed (%)", _COLORMAP, (0, 100))
    if handles:
        charts.add_legend(axes, {}, handles)
    return figure


def _build_coverage_table(
    source: ReportSource, aoi_ha: float, unfinished_ha: float
) -> pd.DataFrame:
    observed_ha, imagery_ha = source.totals["observed_ha"], 100 * source.plan.imagery_km2
    gaps = {
        "masked land, cloud, or gaps in the imagery": imagery_ha - unfinished_ha - observed_ha,
        "no imagery": aoi_ha - imagery_ha,
    }
    tolerance_ha = _AREA_TOLERANCE * imagery_ha + 0.01
    areas = {"observed": observed_ha, _UNFINISHED: unfinished_ha}
    areas |= {reason: area_ha if area_ha > tolerance_ha else 0 for reason, area_ha in gaps.items()}
    areas["total"] = sum(areas.values())
    table = pd.DataFrame({"land": list(areas), "area_ha": list(areas.values())})
    return table.assign(share_pct=100 * table["area_ha"] / areas["total"]).round(4)


COVERAGE_FIGURE = ReportFigure("The land observed, and the rest", "", _render_coverage)
