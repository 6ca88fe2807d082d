"""The paper's Figures 2 and 3, and calibration curves, as PNG."""

import io
from string import ascii_lowercase

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.lines import Line2D

from treecensus.fire.config import FOFEM_VARIANTS, StemTableConfig
from treecensus.fire.dataset import MortalityStudy
from treecensus.fire.fofem import predict_fofem
from treecensus.fire.metrics import ALL_GROUP
from treecensus.fire.patterns import NO_CHANGE, POST_FIRE, PRE_FIRE, RANDOM, PatternResult
from treecensus.fire.species import find_species
from treecensus.fire.stemmap import M2_PER_HA
from treecensus.fire.stems import read_stems
from treecensus.fire.table import StemTable
from treecensus.fire.validation import CrossValidationResult
from treecensus.typing import FloatArray

MAX_PANELS = 12
# The Okabe-Ito palette, which is colour-blind safe.
_COLOURS = {
    "fofem": "#D55E00",
    "fofem-direct": "#7F3800",
    "cvs": "#56B4E9",
    "cvs_mono": "#0072B2",
    "cvs_gt10": "#8C8CD9",
    "cvs_dbh": "#009E73",
    "dbh": "#E69F00",
    "spline": "#CC79A7",
    "saved": "#6A3D9A",
    PRE_FIRE: "0.55",
    POST_FIRE: "black",
    RANDOM: "0.55",
    NO_CHANGE: "0.55",
}
_CVS_ONLY_MODELS = ("cvs", "cvs_mono", "cvs_gt10")
_SCORCH_PCT = np.arange(101.0)


def render_figure_2(study: MortalityStudy) -> bytes:
    """Plot mortality against CVS for the `MAX_PANELS` most common species."""
    species_names = list(study.species_rows)[:MAX_PANELS]
    row_count = -(-len(species_names) // 3)
    height_in = 3.3 * row_count + 0.8
    figure, line_styles = Figure((12, height_in)), dict[str, str]()
    grid = GridSpec(
        row_count, 3, figure, 0.06, 0.6 / height_in, 0.99, 1 - 0.8 / height_in, 0.17, 0.33
    )
    for index, name in enumerate(species_names):
        axes = figure.add_subplot(grid[index], xlim=(-3, 103), ylim=(-0.03, 1.03))
        line_styles |= _draw_species(axes, study, name)
        species = find_species(name)
        label = species.scientific_name if species else name[:30]
        title = f"{label}, n = {len(study.species_rows[name]):,}"
        axes.set_title(title, fontsize=11, y=1, parse_math=False)
        axes.set(xlabel="Crown volume scorched (%)", ylabel="" if index % 3 else "Mortality")
    return _encode_with_legend(figure, line_styles)


def render_figure_3(validation: CrossValidationResult, patterns: PatternResult | None) -> bytes:
    """Plot error by scale (top row) and clumps, g(r) and its change (bottom row).

    As in the paper, only the best CVS-only model is shown.
    """
    scales, scores = validation.scales, validation.scores
    cvs_scores = scores[(scores["species"] == ALL_GROUP) & scores["model"].isin(_CVS_ONLY_MODELS)]
    excluded_models = set(cvs_scores.sort_values("log_loss")["model"][1:])
    models = [model for model in scores["model"].unique() if model not in excluded_models]
    figure, letters = Figure((12, 8)), iter(ascii_lowercase)
    plotted_models = [model for model in models if (scales["model"] == model).any()]
    top_grid = GridSpec(1, max(len(plotted_models), 1), figure, 0.06, 0.57, 0.99, 0.9, 0.1)
    y_limit = 1.05 * max(scales[["error_pct", "null_error_pct"]].abs().to_numpy().max(initial=1), 1)
    for index, model in enumerate(plotted_models):
        axes = figure.add_subplot(top_grid[index], xlabel="Quadrat (ha)", ylim=(-y_limit, y_limit))
        axes.set_title(f"({next(letters)}) {model}", fontsize=11, y=1)
        by_area = scales[scales["model"] == model].groupby("area_ha")
        for column, colour in (("error_pct", _COLOURS[model]), ("null_error_pct", "0.35")):
            low, high = by_area[column].min(), by_area[column].max()
            axes.fill_between(low.index, low, high, color=colour, alpha=0.45, linewidth=0.5)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(yticklabels=[]) if index else axes.set(ylabel="Stand-level error (%)")
    line_styles = dict.fromkeys(models, "-")
    if patterns:
        bottom_grid = GridSpec(1, 3, figure, 0.06, 0.07, 0.99, 0.44, 0.24)
        panels = [figure.add_subplot(bottom_grid[index]) for index in range(3)]
        line_styles |= {PRE_FIRE: "-", POST_FIRE: "-", RANDOM: ":", NO_CHANGE: ":"}
        _draw_clumps(panels[0], patterns, [*models, PRE_FIRE, POST_FIRE])
        for axes, statistic in zip(panels[1:], ("g", "g_change"), strict=True):
            excluded_null = NO_CHANGE if statistic == "g" else RANDOM
            styles = {name: style for name, style in line_styles.items() if name != excluded_null}
            _draw_curves(axes, patterns, statistic, styles)
        for axes, title in zip(panels, ("Clumps", "Pair correlation", "Its change"), strict=True):
            axes.set_title(f"({next(letters)}) {title}", fontsize=11, y=1)
    return _encode_with_legend(figure, line_styles)


def render_calibration_figure(validation: CrossValidationResult) -> bytes:
    figure = Figure((6.5, 5.5))
    axes = figure.add_axes((0.11, 0.1, 0.86, 0.76))
    axes.set(xlabel="Predicted mortality", ylabel="Observed mortality")
    axes.plot([0, 1], [0, 1], color="0.55", linewidth=0.8)
    bins = validation.calibration[validation.calibration["species"] == ALL_GROUP]
    for model, model_bins in bins.groupby("model", sort=False):
        x, y = model_bins["predicted"], model_bins["observed"]
        axes.plot(x, y, "o-", color=_COLOURS[model], markersize=3)
    return _encode_with_legend(figure, dict.fromkeys(bins["model"], "-"), legend_columns=4)


def _draw_species(axes: Axes, study: MortalityStudy, species_name: str) -> dict[str, str]:
    trees = study.trees.take_rows(study.species_rows[species_name])
    # The first value is the mean DBH; the others span the DBH range.
    sizes_cm = np.append(
        trees.dbh_cm.mean(), np.geomspace(trees.dbh_cm.min(), trees.dbh_cm.max(), 9)
    )
    cvs_pct, dbh_cm = (values.ravel() for values in np.meshgrid(_SCORCH_PCT, sizes_cm))
    surfaces: dict[str, FloatArray] = {}
    grid = StemTable(
        pd.DataFrame({"species": species_name, "dbh_cm": dbh_cm, "cvs_pct": cvs_pct}),
        StemTableConfig(),
    )
    for model in (model for model in FOFEM_VARIANTS if model in study.options.models):
        predictions = predict_fofem(grid, read_stems(grid), direct=model == "fofem-direct")
        surfaces[model] = predictions["p_mortality"].to_numpy()
    for form, fitted_model in study.models.species.get(species_name, {}).items():
        if form == "spline":
            p, low, high = fitted_model.predict_interval(cvs_pct[:101], dbh_cm[:101]).T
            axes.fill_between(_SCORCH_PCT, low, high, color=_COLOURS[form], alpha=0.3, linewidth=0)
            surfaces[form] = p
        elif form != "dbh":
            surfaces[form] = fitted_model.predict_probability(cvs_pct, dbh_cm)
    line_styles = {}
    for label, surface in surfaces.items():
        curves = surface.reshape(-1, len(_SCORCH_PCT))
        if np.isnan(curves[0]).any():
            continue
        line_styles[label] = "-"
        if (spread := np.nanmax(curves, axis=0) - (minimum := np.nanmin(curves, axis=0))).any():
            band = (_SCORCH_PCT, minimum, minimum + spread)
            axes.fill_between(*band, color=_COLOURS[label], alpha=0.12, linewidth=0)
        axes.plot(_SCORCH_PCT, curves[0], ":" if spread.any() else "-", color=_COLOURS[label])
    bins = np.where(trees.cvs_pct == 100, 11, np.ceil(trees.cvs_pct / 10))
    means = pd.DataFrame({"cvs": trees.cvs_pct, "dead": trees.dead}).groupby(bins).mean()
    axes.plot(means["cvs"], means["dead"], "o", color="black", markersize=4)
    return line_styles


def _draw_clumps(axes: Axes, patterns: PatternResult, names: list[str]) -> None:
    clumps, area_ha = patterns.clumps, patterns.window.area_m2 / M2_PER_HA
    sizes = np.arange(1, 31)
    for name in (name for name in names if (clumps["pattern"] == name).any()):
        pattern_rows = clumps[clumps["pattern"] == name].set_index("clump_size")
        counts = pattern_rows[["value", "low", "high"]].reindex(sizes, fill_value=0)
        _draw_envelope(axes, sizes, counts / area_ha, name, "-")
    axes.set(xlabel="Trees in the clump", ylabel="Clumps per ha")


def _draw_curves(
    axes: Axes, patterns: PatternResult, statistic: str, line_styles: dict[str, str]
) -> None:
    curves = patterns.curves[patterns.curves["statistic"] == statistic]
    # At r well below the kernel half-width the estimate diverges as 1/r.
    curves = curves[curves["r_m"] >= min(patterns.half_width_m, curves["r_m"].max()) / 2]
    for name, style in line_styles.items():
        pattern_rows = curves[curves["pattern"] == name]
        _draw_envelope(axes, pattern_rows["r_m"].to_numpy(), pattern_rows, name, style)
    axes.set(xlabel="r (m)", ylabel="g(r)" if statistic == "g" else "g(r) after minus before")


def _draw_envelope(axes: Axes, x: np.ndarray, rows: pd.DataFrame, name: str, style: str) -> None:
    axes.fill_between(x, rows["low"], rows["high"], color=_COLOURS[name], alpha=0.2, linewidth=0)
    axes.plot(x, rows["value"], style, color=_COLOURS[name], linewidth=1.3)


def _encode_with_legend(
    figure: Figure, line_styles: dict[str, str], legend_columns: int = 9
) -> bytes:
    handles = [
        Line2D([], [], color=_COLOURS[name], ls=style) for name, style in line_styles.items()
    ]
    if handles:
        figure.legend(
            handles, list(line_styles), loc="upper center", ncols=legend_columns, frameon=False
        )
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
