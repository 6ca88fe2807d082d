"""The report of a tree-cover run, after the figures of Reiner et al. 2023."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from scipy import ndimage

from treecensus.analysis.report import charts, closeups, examples, maps
from treecensus.analysis.report.charts import BLUE, BROWN, GREEN, NODATA_COLOUR
from treecensus.analysis.report.context import MAX_FINE_MAP_M, ReportSource
from treecensus.analysis.report.formatting import format_label, format_number, format_percent
from treecensus.analysis.report.sections import (
    FigureContent,
    Headline,
    ReportFigure,
    ReportLayout,
    ReportSection,
    TableView,
)
from treecensus.geo.zonal.class_sums import format_ranges
from treecensus.geo.zonal.row_labels import ALL, NOT_COVERED
from treecensus.products.tree_cover.accuracy import ACCURACY_FIGURES

_RAINFALL_LABEL = "Annual rainfall (mm)"
_NON_FOREST_COLOURS = ("#f0d98a", "#dd9a3c")
_EXAMPLE_PCTS = (3, 10, 25, 50, 75, 95)
# The Gaussian sigma of the isolines is the cover and rainfall range divided by these.
_SMOOTHING_DIVISORS = 20, 30
_MAX_HECTARE_MAP_M = 600_000
_MAX_POINTS = 20_000


def _build_headlines(source: ReportSource) -> list[Headline]:
    totals, total_row = source.totals, source.get_total_rows("zones").iloc[0]
    headlines = [
        Headline(f"{format_number(totals['tree_cover_ha'])} ha", "of tree cover"),
        Headline(format_percent(totals["tree_cover_pct"]), "of the land observed"),
        Headline(format_percent(total_row["outside_forest_pct"]), "of it is outside forests"),
    ]
    if "scattered_trees" in totals:
        headlines.append(Headline(format_number(totals["scattered_trees"]), "scattered trees"))
    return headlines


def _render_cover(source: ReportSource) -> FigureContent:
    coarse_cell_m = 100 if source.side_m < _MAX_HECTARE_MAP_M else 1000
    cell_m = 30 if source.side_m < MAX_FINE_MAP_M else coarse_cell_m
    figure, all_axes = source.renderer.create_panels()
    overview = source.get_overview(f"cover-pct-{cell_m}m")
    source.renderer.draw_continuous(all_axes, overview, "Tree cover (%)", "YlGn", (0, 100))
    caption = f"The share of the land under tree crowns, in cells of {cell_m:,} m."
    return FigureContent(figure, caption)


def _render_examples(source: ReportSource) -> FigureContent | None:
    scores = {str(pct): partial(examples.score_closeness, pct) for pct in _EXAMPLE_PCTS}
    matches = examples.find_examples(source, "cover-pct-100m", scores, 240).values()
    extents = {f"{values[0]:.0f} % in the middle hectare": extent for extent, values in matches}
    if not extents:
        return None
    caption = "The imagery and the 1 m mask, from open land to closed canopy."
    figure = closeups.plot_gallery(source.reader, source.overlay, extents, 3)
    return FigureContent(figure, caption, is_photograph=True)


def _format_class_names(table: pd.DataFrame) -> pd.Series:
    names = table["cover_class"]
    heights = table["height_class"].replace(NOT_COVERED, "height unknown")
    return names.where(heights.isna(), names + ", " + heights.fillna("").astype(str))


def _build_class_legend(source: ReportSource) -> dict[int, tuple[str, Any]]:
    """Return the name and colour of each code of the class map."""
    rules, forests = source.plan.rules, ["forest"]
    if "canopy_height" in source.plan.layers:
        heights = format_ranges(rules["heights_m"], "m")
        forests = [f"forest, {name}" for name in ("height unknown", *heights)]
    names = [*format_ranges([rules["sparse_pct"], rules["forest_pct"]], "%")[:2], *forests]
    greens = colormaps["Greens"](np.linspace(0.4, 1, max(len(names) - 3, 1)))
    default_colour = "#8fa89a" if len(names) > 3 else GREEN
    colours = [*_NON_FOREST_COLOURS, default_colour, *greens]
    return dict(enumerate(zip(names, colours, strict=False), start=1))


def _render_classes(source: ReportSource) -> FigureContent:
    table, classes = source.get_total_rows("cover-classes"), _build_class_legend(source)
    figure, (axes,) = source.renderer.create_panels()
    overview = source.get_overview("cover-class-30m", is_categorical=True)
    source.renderer.draw_categorical(
        axes, overview, {code: colour for code, (_, colour) in classes.items()}
    )
    present_names = set(_format_class_names(table))
    charts.add_legend(
        axes, {name: colour for name, colour in classes.values() if name in present_names}
    )
    caption = (
        "Cells of 30 m by their tree cover. Trees in the first two classes are outside forests."
    )
    return FigureContent(
        figure, caption, [TableView("cover-classes", table.dropna(axis=1, how="all"))]
    )


def _render_zones(source: ReportSource) -> FigureContent | None:
    table = source.get_zone_rows("zones").sort_values(
        "outside_forest_pct", ascending=False, kind="stable"
    )
    if not source.zones or (table := table[table["zone"].isin(source.renderer.zones)]).empty:
        return None
    figure, (axes,) = source.renderer.create_panels()
    shapes = [source.renderer.zones[name] for name in table["zone"]]
    shares = table["outside_forest_pct"]
    norm = Normalize(0, max(shares.fillna(0).max(), 1))
    collection = maps.draw_polygons(
        axes, shapes, cmap="YlOrBr", norm=norm, edgecolors="none", zorder=0.5
    )
    collection.set_array(shares.to_numpy(float))
    maps.add_colorbar(collection, [axes], "Tree cover outside forests (%)")
    top_zone = table.iloc[0]
    return FigureContent(
        figure,
        "The share of each zone's tree cover that is outside forests, on the land observed.",
        [TableView("zones", pd.concat([source.tables["zones"].head(1), table]))],
        f"Trees outside forests matter most in {top_zone['zone']}, where they are "
        f"{format_percent(top_zone['outside_forest_pct'])} of the tree cover."
        if shares.any()
        else "",
    )


def _render_rainfall(source: ReportSource) -> FigureContent:
    table = source.tables["rainfall"].dropna(subset="rainfall_from_mm")
    table_views = [TableView("rainfall-zones", source.get_total_rows("rainfall-zones"))]
    figure = None
    if len(table):
        figure, (axes,) = charts.create_panels(3.9)
        step = float((table["rainfall_to_mm"] - table["rainfall_from_mm"]).iloc[0])
        bin_centres = table["rainfall_from_mm"].astype(float) + step / 2
        groups = table.groupby([bin_centres, _format_class_names(table)])
        areas = groups["tree_cover_ha"].sum().unstack(fill_value=0)
        colours = {
            name: colour for name, colour in _build_class_legend(source).values() if name in areas
        }
        bottoms, lines = np.zeros(len(areas)), []
        for name, colour in colours.items():
            axes.bar(areas.index, areas[name], step * 0.92, bottoms, color=colour)
            bottoms = bottoms + areas[name].to_numpy()
        if "hansen_cover_ha" in table:
            hansen = table.groupby(bin_centres)["hansen_cover_ha"].sum(min_count=1)
            lines = axes.plot(
                hansen.astype(float), "o-", color="#58a6ff", markersize=4, label="Hansen's map"
            )
        charts.format_value_axis(axes, "Tree cover (ha)")
        axes.set_xlabel(_RAINFALL_LABEL)
        charts.add_legend(axes, colours, lines)
    return FigureContent(figure, "The area of tree cover along the rainfall gradient.", table_views)


def _index_bins(starts: pd.Series, ends: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's bin index and the bin centres, padded by one empty bin on each side."""
    step = float(ends.iloc[0] - starts.iloc[0])
    index = (starts.to_numpy(float) / step).round().astype(int)
    return index - index.min() + 1, (np.arange(index.min() - 1, index.max() + 2) + 0.5) * step


def _render_sample(source: ReportSource) -> FigureContent | None:
    sample = source.tables["cover-sample"].dropna(subset="rainfall_mm").head(_MAX_POINTS)
    if sample.empty:
        return None
    figure, (axes,) = charts.create_panels(4.2)
    style = {"s": np.clip(8000 / len(sample), 2, 22), "linewidths": 0, "rasterized": True}
    has_height = sample["height_m"].notna()
    scatter = partial(axes.scatter, "rainfall_mm", "tree_cover_pct", **style)
    scatter(c=NODATA_COLOUR if has_height.any() else GREEN, data=sample[~has_height])
    if has_height.any():
        points = scatter(c="height_m", data=sample[has_height], cmap="viridis_r")
        maps.add_colorbar(points, [axes], "Canopy height (m)")
    other_density = source.tables["cover-density"].query("product == 'other'").dropna()
    caption = f"{len(sample):,} random hectares."
    axes.set(xlabel=_RAINFALL_LABEL, ylabel="Tree cover (%)", ylim=(-2, 102))
    if len(other_density):
        rows, y = _index_bins(other_density["cover_from_pct"], other_density["cover_to_pct"])
        columns, x = _index_bins(other_density["rainfall_from_mm"], other_density["rainfall_to_mm"])
        density = np.zeros((len(y), len(x)))
        density[rows, columns] = other_density["probability"]
        density = ndimage.gaussian_filter(density, np.divide(density.shape, _SMOOTHING_DIVISORS))
        levels = density.max() * np.array([0.05, 0.2, 0.5])
        axes.contour(x, y, density, levels, colors=charts.RED, linewidths=0.9)
        charts.add_legend(axes, {}, [Line2D([], [], color=charts.RED, label="The other map")])
        caption += " Isolines are at 5, 20 and 50 % of the greatest density of the other map's."
    else:
        caption += " The setting analysis.other_cover adds the isolines of another map."
    return FigureContent(figure, caption)


def _render_hansen(source: ReportSource) -> FigureContent:
    table = (
        source.get_total_rows("hansen").query("rainfall_zone == @ALL").drop(columns="rainfall_zone")
    )
    series = {
        "tree_cover_ha": ("This map (ha)", GREEN),
        "hansen_cover_ha": ("Hansen's map (ha)", BLUE),
    }
    figure = charts.plot_bars(table, "cover_class", series, share_scale=True)
    return FigureContent(
        figure, "Tree cover in both maps, by this map's class.", [TableView("hansen", table)]
    )


def _render_land_cover(source: ReportSource) -> FigureContent:
    table = source.get_total_rows("land-cover")
    totals = table[table["rainfall_zone"] == ALL].drop(columns="rainfall_zone")
    totals = totals.sort_values("tree_cover_ha", ascending=False, kind="stable")
    top_classes = totals["land_cover"].head(len(charts.PALETTE) - 1)
    classes = table["land_cover"].where(table["land_cover"].isin(top_classes), "other classes")
    groups = table.groupby(["rainfall_zone", classes], sort=False)
    shares = groups["share_pct"].sum().unstack(fill_value=0, sort=False)
    shares = shares.filter([*top_classes, "other classes"]).astype(float).rename({ALL: "all land"})
    figure, (axes,) = charts.create_bar_panels(len(shares) + 2)
    charts.plot_stacked_bars(axes, shares, charts.PALETTE)
    axes.set_xlabel("Share of the tree cover (%)")
    caption = "What the land-cover map calls the land on which the trees stand."
    return FigureContent(figure, caption, [TableView("land-cover", totals)])


def _render_cropland(source: ReportSource) -> FigureContent:
    table = source.tables["cropland"]
    totals = table[table["rainfall_zone"] == ALL]
    density_columns = ["trees_per_ha", "trees_per_ha_low", "trees_per_ha_high"]
    columns = ["region", "observed_ha", "trees", *density_columns, "tree_cover_pct"]
    bins, figure = table.dropna(subset="rainfall_from_mm"), None
    if len(bins):
        figure, all_axes = charts.create_panels(3.6, 2)
        bins = bins.assign(mm=(bins["rainfall_from_mm"] + bins["rainfall_to_mm"]).astype(float) / 2)
        top_regions = totals[totals["region"] != ALL].nlargest(6, "observed_ha")
        regions = top_regions["region"].tolist() or [ALL]
        total_bins = bins[bins["region"] == ALL]
        titles = {"tree_cover_pct": "Tree cover (%)", "trees_per_ha": "Trees per hectare"}
        for axes, (column, title) in zip(all_axes, titles.items(), strict=True):
            area_axes = axes.twinx()
            width = (total_bins["rainfall_to_mm"] - total_bins["rainfall_from_mm"]).astype(float)
            area_axes.bar(
                total_bins["mm"], total_bins["observed_ha"], 0.92 * width, color=charts.GRID_COLOUR
            )
            area_axes.set_ylabel("Cropland (ha)")
            axes.set(zorder=1, facecolor="none", title=title, xlabel=_RAINFALL_LABEL)
            lines = []
            for region, colour in zip(regions, charts.PALETTE, strict=False):
                region_bins = bins[bins["region"] == region]
                x, y = region_bins["mm"], region_bins[column].astype(float)
                bounds = (region_bins[f"{column}_{end}"].astype(float) for end in ("low", "high"))
                axes.fill_between(x, *bounds, color=colour, alpha=0.2, linewidth=0)
                label = format_label(region)
                lines += axes.plot(x, y, "o-", color=colour, markersize=3, label=label)
            # Limit the axis, so that the wide interval of a sparse bin does not flatten the curves.
            axes.set_ylim(0, min(axes.get_ylim()[1], 1.6 * bins[column].fillna(0).max() or 1))
        charts.add_legend(all_axes[0], {"Area of cropland": charts.GRID_COLOUR}, lines)
    summaries = (
        f"Cropland holds {format_number(round(row.trees))} trees, "
        f"{format_number(row.trees_per_ha)} per hectare."
        for row in totals[totals["observed_ha"] > 0].itertuples()
    )
    caption = (
        f"A crown over {source.plan.rules['one_tree_m2']:g} m² counts as several trees. Bands, "
        "and low and high, bound the 95 % interval of the mean."
    )
    return FigureContent(
        figure, caption, [TableView("cropland", totals[columns])], next(summaries, "")
    )


def _render_fao(source: ReportSource) -> FigureContent:
    table, total_row = source.tables["fao"], source.get_total_rows("fao").iloc[0]
    rows = source.get_zone_rows("fao").nlargest(charts.MAX_BARS, "forest_ha")
    rows = rows if len(rows) else table.head(1)
    figure, all_axes = charts.create_bar_panels(
        1.5 * len(rows) + 1 if "reported_forest_ha" in table else len(rows), 2
    )
    titles = {"forest_ha": "Forest (ha)", "other_wooded_ha": "Other wooded land (ha)"}
    for axes, (column, title) in zip(all_axes, titles.items(), strict=True):
        columns = list(rows.filter([column, f"reported_{column}"]))
        charts.plot_grouped_bars(axes, rows[columns], (GREEN, BROWN), title)
        charts.set_row_labels(axes, list(rows["zone"]))
    caption = (
        "Forest has over {fao_forest_pct:g} % cover, and other wooded land {fao_wooded_pct:g} to "
        "{fao_forest_pct:g} %, on more than {fao_min_ha:g} ha."
    ).format_map(source.plan.rules)
    if "reported_forest_ha" in table:
        charts.add_legend(all_axes[0], {"Mapped, on the land observed": GREEN, "Reported": BROWN})
    else:
        caption += " The setting analysis.reported puts reported figures beside them."
    summary = (
        f"By the FAO's rules, {format_number(total_row['forest_ha'])} ha are forest and "
        f"{format_number(total_row['other_wooded_ha'])} ha other wooded land."
    )
    return FigureContent(figure, caption, [TableView("fao", table)], summary)


_MASK_COLOUR = "#ff3df2"
REPORT_LAYOUT = ReportLayout(
    title="Tree cover",
    paper="Reiner et al. 2023",
    build_headlines=_build_headlines,
    validation_kinds=ACCURACY_FIGURES,
    overlay=closeups.ImageryOverlay(
        partial(closeups.draw_mask_outline, _MASK_COLOUR), {"Edge of tree cover": _MASK_COLOUR}
    ),
    sections=(
        ReportSection(
            "Where the trees are",
            (
                examples.AERIAL_VIEW,
                ReportFigure("Tree cover", "Fig. 1a", _render_cover),
                ReportFigure("Examples", "Fig. 1b-h", _render_examples),
                ReportFigure(
                    "Forest, and trees outside it", "", _render_classes, "cover-class-30m"
                ),
                ReportFigure("By zone", "Fig. 2c", _render_zones, setting="--zones"),
                ReportFigure("Forest as the FAO defines it", "Fig. 3d-e", _render_fao, "fao"),
            ),
        ),
        ReportSection(
            "Rainfall and land use",
            (
                ReportFigure("Tree cover by rainfall", "Fig. 2a", _render_rainfall, "rainfall"),
                ReportFigure(
                    "Hectares by rainfall and cover", "Fig. 2b", _render_sample, "cover-sample"
                ),
                ReportFigure("Against Hansen's map", "Fig. 2a", _render_hansen, "hansen"),
                ReportFigure("By land cover", "Fig. 3a", _render_land_cover, "land-cover"),
                ReportFigure("Trees on cropland", "Fig. 3b-c", _render_cropland, "cropland"),
            ),
        ),
    ),
)
