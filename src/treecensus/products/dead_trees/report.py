"""The report of a dead-trees run, after the figures of Cheng et al. 2024."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from treecensus.analysis.report import charts, closeups, examples
from treecensus.analysis.report.charts import BLUE, BROWN, GREEN, TEXT_COLOUR
from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.formatting import format_number, format_percent
from treecensus.analysis.report.overviews import RasterValues
from treecensus.analysis.report.sections import (
    FigureContent,
    Headline,
    ReportFigure,
    ReportLayout,
    ReportSection,
    TableView,
)
from treecensus.geo.zonal.row_labels import NOT_COVERED
from treecensus.products.dead_trees.accuracy import ACCURACY_FIGURES
from treecensus.products.dead_trees.agents import NO_RECORD

_COUNT_COLUMNS = ["observed_ha", "dead_trees", "dead_trees_per_ha", "share_pct", "brown_pct"]
_MAX_GROUP_SIZE = 20
_COUNT_UPPER_BOUND = 10_000
_STAGE_COLOURS = {"brown": "#ff9d2e", "grey": "#4de1ff"}
# High or low count, brown share and crown size, as in the paper's Fig. 3a to f.
_MORTALITY_TYPES = {
    "HLL": "Many small grey crowns",
    "HLH": "Many large grey crowns",
    "LHL": "Few small brown crowns",
    "HHL": "Many small brown crowns",
    "LLH": "Few large grey crowns",
    "LHH": "Few large brown crowns",
}
_HOTSPOT_LEGEND = {
    "Many trees": "#f00",
    "Mostly brown": "#0f0",
    "Large crowns": "#00f",
    "Many, brown": "#ff0",
    "Many, large": "#f0f",
    "Brown, large": "#0ff",
    "Few or none": "#000",
}
_ATTRIBUTE_MAPS = {
    "dead-canopy-pct-100m": ("Dead canopy", "% of the land", "YlOrBr", None),
    "median-crown-area-100m": ("Median crown area", "m²", "YlGnBu", None),
    "brown-pct-100m": ("Brown stage", "% of dead trees", "Oranges", (0, 100)),
    "median-eccentricity-500m": ("Median eccentricity", "0 is round", "Purples", (0, 1)),
}


def _build_headlines(source: ReportSource) -> list[Headline]:
    totals = source.totals
    headlines = [
        Headline(format_number(totals["dead_trees"]), "standing dead trees"),
        Headline(format_number(totals["dead_trees_per_ha"]), "per hectare"),
    ]
    if count := totals["dead_trees"]:
        brown_share = format_percent(100 * totals["brown_stage"] / count)
        headlines.append(Headline(brown_share, "brown: recently dead"))
    if "dead_trees_corrected" in totals:
        corrected_count = format_number(totals["dead_trees_corrected"])
        headlines.append(Headline(corrected_count, "corrected by local labels"))
    return headlines


def _select_counts(table: pd.DataFrame, key_column: str) -> pd.DataFrame:
    columns = [key_column, *_COUNT_COLUMNS, "dead_trees_corrected", "mortality_pct"]
    return table.filter(columns).sort_values("dead_trees", ascending=False, kind="stable")


def _render_density(source: ReportSource) -> FigureContent:
    figure, all_axes = source.renderer.create_panels()
    overview = source.get_overview("count-100m")
    source.renderer.draw_continuous(all_axes, overview, "Dead trees per hectare", "YlOrRd", None)
    caption = "Each tree counts in the hectare that holds the middle of its crown."
    return FigureContent(figure, caption)


def _render_zones(source: ReportSource) -> FigureContent | None:
    if not source.zones or (table := _select_counts(source.get_zone_rows("zones"), "zone")).empty:
        return None
    series = {"dead_trees": ("Dead trees", BROWN), "dead_trees_per_ha": ("Per hectare", GREEN)}
    series |= {"mortality_pct": ("Mortality (%)", BLUE)} if "mortality_pct" in table else {}
    top_zone, densest_zone = table.iloc[0], table.loc[table["dead_trees_per_ha"].idxmax()]
    location = "there" if densest_zone["zone"] == top_zone["zone"] else f"in {densest_zone['zone']}"
    summary = (
        f"{top_zone['zone']} has the most dead trees, {format_percent(top_zone['share_pct'])} of "
        f"all. They are densest {location}, at {format_number(densest_zone['dead_trees_per_ha'])} "
        "per hectare."
    )
    table_view = TableView("zones", _select_counts(source.tables["zones"], "zone"))
    figure, caption = charts.plot_bars(table, "zone", series), "The zones with the most dead trees."
    return FigureContent(figure, caption, [table_view], summary if top_zone["dead_trees"] else "")


def _render_mortality(source: ReportSource) -> FigureContent:
    figure, (axes,) = source.renderer.create_panels()
    overview = source.get_overview("mortality-pct-240m")
    source.renderer.draw_continuous([axes], overview, "Dead trees, % of living trees", "PuRd", None)
    zones = source.get_zone_rows("zones").nlargest(100, "dead_trees")
    zones = zones[zones["zone"].isin(source.renderer.zones) & (zones["dead_trees"] > 0)]
    caption = "Dead trees as a share of the trees in the live-tree map, in cells of 240 m."
    if len(zones):
        counts = zones["dead_trees"].to_numpy(int)
        x, y = np.array([source.renderer.find_label_point(name) for name in zones["zone"]]).T
        sizes = 1600 * counts / counts.max()
        axes.scatter(
            x, y, sizes, facecolors="#f0a23b99", edgecolors=TEXT_COLOUR, linewidths=0.6, zorder=5
        )
        caption += f" Circles are in proportion to each zone's dead trees, up to {counts.max():,}."
    share_pct = source.get_total_rows("zones")["mortality_pct"].iloc[0]
    summary = f"The dead trees are {format_percent(share_pct)} of the trees in the live-tree map."
    table_view = TableView(
        "mortality", _select_counts(source.get_total_rows("mortality"), "live_map")
    )
    return FigureContent(figure, caption, [table_view], summary if pd.notna(share_pct) else "")


def _render_forest_types(source: ReportSource) -> FigureContent:
    table = _select_counts(source.get_total_rows("forest-types"), "forest_type")
    series = {
        "dead_trees": ("Dead trees", BROWN),
        "observed_ha": ("Area observed (ha)", GREEN),
        "brown_pct": ("Brown stage (%)", charts.PALETTE[1]),
    }
    valid_rows = table[(table["forest_type"] != NOT_COVERED) & (table["dead_trees"] > 0)]
    summaries = (
        f"{format_percent(row.share_pct)} of the dead trees are in {row.forest_type}."
        for row in valid_rows.itertuples()
    )
    figure, caption = charts.plot_bars(table, "forest_type", series), "Totals by forest type."
    return FigureContent(figure, caption, [TableView("forest-types", table)], next(summaries, ""))


def _render_distribution(source: ReportSource) -> FigureContent | None:
    table = source.tables["mortality-spread"]
    if (rows := table[table["cells"] > 0].nlargest(charts.MAX_BARS, "cells")).empty:
        return None
    figure, (axes,) = charts.create_bar_panels(len(rows))
    keys = {"whislo": "p02", "q1": "p25", "med": "p50", "q3": "p75", "whishi": "p98"}
    axes.bxp(
        [{key: row[f"{name}_pct"] for key, name in keys.items()} for _, row in rows.iterrows()],
        positions=range(len(rows)),
        widths=0.6,
        orientation="horizontal",
        showfliers=False,
        patch_artist=True,
        boxprops={"facecolor": "#e6c3a5", "edgecolor": BROWN},
        medianprops={"color": TEXT_COLOUR, "linewidth": 1.6},
    )
    charts.set_row_labels(axes, list(rows["forest_type"]))
    axes.set(xlabel="Mortality in a cell of 240 m (%)", xlim=(0, None))
    axes.grid(axis="x")
    caption = (
        "A box spans the middle half of the cells, and its whiskers the 2nd to 98th percentile."
    )
    return FigureContent(figure, caption, [TableView("mortality-spread", table)])


def _render_gallery(
    source: ReportSource, extents: dict[str, closeups.CloseupExtent], caption: str
) -> FigureContent | None:
    if not extents:
        return None
    figure = closeups.plot_gallery(source.reader, source.overlay, extents, 3)
    return FigureContent(figure, caption, is_photograph=True)


def _render_examples(source: ReportSource) -> FigureContent | None:
    max_count = float(np.nanmax(source.get_overview("count-100m").values, initial=0))
    counts = {"Clustered": _COUNT_UPPER_BOUND, "In groups": max(max_count / 3, 3), "Scattered": 2}
    scores = {name: partial(examples.score_closeness, count) for name, count in counts.items()}
    matches = examples.find_examples(source, "count-100m", scores, 120)
    extents = {
        f"{name}: {values[0]:.0f} in the hectare": extent
        for name, (extent, values) in reversed(matches.items())
    }
    caption = "The imagery around three hectares, with the crowns that the model outlined."
    return _render_gallery(source, extents, caption)


def _sum_by_group_size(source: ReportSource, columns: list[str]) -> pd.DataFrame:
    """Sum `columns` by dead trees per cell, pooling sizes from `_MAX_GROUP_SIZE` up."""
    table = source.tables["group-sizes"].query("trees_per_cell > 0")
    return table.groupby(table["trees_per_cell"].clip(upper=_MAX_GROUP_SIZE))[columns].sum()


def _format_group_axis(axes: Axes, sizes: pd.Index) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    suffix = f" ({_MAX_GROUP_SIZE}: that or more)" if sizes.max() == _MAX_GROUP_SIZE else ""
    axes.set(xlabel=f"Dead trees in a cell of 30 m{suffix}", xlim=(0.3, max(sizes.max(), 5) + 0.7))


def _render_group_sizes(source: ReportSource) -> FigureContent | None:
    if (sums := _sum_by_group_size(source, ["dead_trees", "share_pct"])).empty:
        return None
    figure, (axes,) = charts.create_panels(3.3)
    axes.bar(sums.index, sums["dead_trees"], color=BROWN)
    charts.format_value_axis(axes, "Dead trees")
    _format_group_axis(axes, sums.index)
    share_axes = axes.twinx()
    share_axes.plot(
        sums.index, sums["share_pct"].cumsum(), "o-", color=TEXT_COLOUR, markersize=4, clip_on=False
    )
    share_axes.set(ylim=(0, 100), ylabel="Cumulative share (%)")
    share_axes.spines["right"].set_visible(True)
    line = Line2D([], [], color=TEXT_COLOUR, marker="o", markersize=4, label="Cumulative share")
    charts.add_legend(axes, {"Dead trees": BROWN}, [line])
    single_pct, small_group_pct = (sums["share_pct"][sums.index <= size].sum() for size in (1, 3))
    return FigureContent(
        figure,
        "A cell of 30 m is a Landsat pixel, in which a few dead trees go unseen.",
        summary=f"{format_percent(single_pct)} of the dead trees stand alone in their cell of "
        f"30 m, and {format_percent(small_group_pct)} in groups of three at most.",
    )


def _render_missed_loss(source: ReportSource) -> FigureContent:
    table, figure = _select_counts(source.get_total_rows("hansen"), "loss"), None
    sums = _sum_by_group_size(source, ["missed_share_pct", "missed_canopy_share_pct"])
    if sums.to_numpy().any():
        figure, (axes,) = charts.create_panels(3.1)
        colours = {"Of the missed trees": BROWN, "Of their crown area": BLUE}
        for column, offset, colour in zip(sums, (-0.2, 0.2), colours.values(), strict=True):
            axes.bar(sums.index + offset, sums[column], 0.4, color=colour)
        charts.format_value_axis(axes, "Share (%)")
        _format_group_axis(axes, sums.index)
        charts.add_legend(axes, colours)
    counts = table.set_index("loss")["dead_trees"]
    missed_count = counts.get("no loss", 0)
    covered_count = counts.drop(NOT_COVERED, errors="ignore").sum()
    share = format_percent(100 * missed_count / max(covered_count, 1))
    summary = f"The forest-loss map misses {share} of the dead trees on its land."
    caption = "The dead trees where the forest-loss map shows no loss, by the size of their group."
    return FigureContent(
        figure, caption, [TableView("hansen", table)], summary if covered_count else ""
    )


def _render_hotspots(source: ReportSource) -> FigureContent:
    overview, scale = source.get_overview("hotspots-100m"), source.tables["hotspot-scale"]
    figure, (axes,) = source.renderer.create_panels()
    rgb = (overview.values - 1) / 254
    source.renderer.draw_raster(axes, overview, np.dstack([*rgb, rgb[0] * 0 + 1]))
    charts.add_legend(axes, _HOTSPOT_LEGEND)
    caption = (
        "Red is the count per hectare, green the share in the brown stage, and blue the median "
        "crown area, each from its 2nd to its 98th percentile. Green and yellow mark recent "
        "deaths; red and magenta, older ones."
    )
    return FigureContent(figure, caption, [TableView("hotspot-scale", scale)])


def _render_mortality_types(source: ReportSource) -> FigureContent | None:
    def score_similarity(type_code: str, values: RasterValues) -> RasterValues:
        target = np.array([255 if letter == "H" else 1 for letter in type_code], np.float32)
        distance: RasterValues = np.linalg.norm(values - target[:, None, None], axis=0)
        return -distance

    scores = {code: partial(score_similarity, code) for code in _MORTALITY_TYPES}
    matches = examples.find_examples(source, "hotspots-100m", scores, 120)
    extents = {
        _MORTALITY_TYPES[type_code]: extent
        for type_code, (extent, values) in matches.items()
        if "".join(np.where(values >= 128, "H", "L")) == type_code
    }
    caption = "A hectare of each kind that was found. Many and large are relative to this run."
    return _render_gallery(source, extents, caption)


def _render_attribute_maps(source: ReportSource) -> FigureContent | None:
    if not source.totals["dead_trees"]:
        return None
    figure, all_axes = source.renderer.create_panels(len(_ATTRIBUTE_MAPS), 2)
    for axes, (layer, (title, unit, colormap, limits)) in zip(
        all_axes, _ATTRIBUTE_MAPS.items(), strict=True
    ):
        source.renderer.draw_continuous([axes], source.get_overview(layer), unit, colormap, limits)
        axes.set_title(title)
    caption = (
        "Per hectare, and eccentricity per 500 m. Above an eccentricity of 0.8 the view was "
        "oblique, and crown areas are unreliable. Cells with one brown tree have no brown share."
    )
    return FigureContent(figure, caption)


def _render_agents(source: ReportSource) -> FigureContent:
    table = source.get_total_rows("agents")
    level_1, level_3 = (_select_counts(table[table["level"] == level], "agent") for level in (1, 3))
    series = {
        "share_pct": ("Share of the dead trees (%)", BROWN),
        "dead_trees_per_ha": ("Per hectare", GREEN),
    }
    valid_rows = level_3[(level_3["agent"] != NO_RECORD) & (level_3["dead_trees"] > 0)]
    summaries = (
        "Surveys and fire records give a likely cause for "
        f"{format_percent(valid_rows['share_pct'].sum())} of the dead trees; most often "
        f"{row.agent} ({format_percent(row.share_pct)})."
        for row in valid_rows.itertuples()
    )
    table_views = [TableView("agents", level_1), TableView("agents", level_3)]
    if source.has_layer("drought-types"):
        table_views.append(TableView("drought-types", source.tables["drought-types"]))
    caption = "A tree takes the agents of the latest survey of its place, and of any later fire."
    return FigureContent(
        charts.plot_bars(level_3, "agent", series), caption, table_views, next(summaries, "")
    )


REPORT_LAYOUT = ReportLayout(
    title="Standing dead trees",
    paper="Cheng et al. 2024",
    build_headlines=_build_headlines,
    validation_kinds=ACCURACY_FIGURES,
    overlay=closeups.ImageryOverlay(
        partial(closeups.draw_crown_outlines, "stage", _STAGE_COLOURS),
        {f"{stage.capitalize()}-stage crown": colour for stage, colour in _STAGE_COLOURS.items()},
    ),
    sections=(
        ReportSection(
            "Where the dead trees are",
            (
                examples.AERIAL_VIEW,
                ReportFigure("Dead trees per hectare", "Suppl. Fig. 9a", _render_density),
                ReportFigure("By zone", "Fig. 1a", _render_zones, setting="--zones"),
                ReportFigure(
                    "Percent mortality", "Fig. 1a", _render_mortality, "mortality-pct-240m"
                ),
                ReportFigure("By forest type", "Fig. 1b", _render_forest_types, "forest-types"),
                ReportFigure(
                    "The spread of mortality", "Fig. 1c", _render_distribution, "mortality-spread"
                ),
            ),
        ),
        ReportSection(
            "Scattered and clustered deaths",
            (
                ReportFigure("Examples", "Fig. 2a-c", _render_examples),
                ReportFigure("The size of groups", "Fig. 2d", _render_group_sizes, "group-sizes"),
                ReportFigure(
                    "What a forest-loss map misses", "Fig. 2e", _render_missed_loss, "hansen"
                ),
            ),
        ),
        ReportSection(
            "Hotspots and causes",
            (
                ReportFigure("Hotspots", "Fig. 3", _render_hotspots, "hotspots-100m"),
                ReportFigure(
                    "Kinds of mortality", "Fig. 3a-f", _render_mortality_types, "hotspots-100m"
                ),
                ReportFigure(
                    "Canopy, crown size and stage", "Suppl. Fig. 9", _render_attribute_maps
                ),
                ReportFigure("Damage agents", "Suppl. Fig. 6", _render_agents, "agents"),
            ),
        ),
    ),
)
