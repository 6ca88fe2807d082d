"""Matplotlib style and chart types shared by the report figures."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from treecensus.analysis.report.formatting import format_label, format_number

WIDTH_IN = 9.0
TEXT_COLOUR, MUTED_COLOUR, GRID_COLOUR, NODATA_COLOUR = "#14241c", "#62716a", "#dfe4e0", "#c9cecb"
GREEN, BROWN, BLUE, RED = "#2b7a55", "#b5652a", "#3c78b4", "#c23b33"
# Colour-blind safe.
PALETTE = (
    *("#2b7a55", "#e0a030", "#3c78b4", "#c2553b", "#8a64b0", "#7fc0d8"),
    *("#94b84c", "#d98cb0", "#7a5230", "#1c3f66", "#e8d36a", "#5a6660"),
)
MAX_BARS = 15
_STYLE: dict[Any, Any] = {
    # Never parse labels as mathtext, and leave text to the browser's fonts for Unicode coverage.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "treecensus",
    "font.size": 9.5,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "text.color": TEXT_COLOUR,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": MUTED_COLOUR,
    "axes.edgecolor": NODATA_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "grid.color": GRID_COLOUR,
    "xtick.color": NODATA_COLOUR,
    "ytick.color": NODATA_COLOUR,
    "xtick.labelcolor": MUTED_COLOUR,
    "ytick.labelcolor": MUTED_COLOUR,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


@contextmanager
def use_report_style() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def to_data_url(figure: Figure, *, is_photograph: bool) -> str:
    buffer = io.BytesIO()
    if is_photograph:
        figure.savefig(buffer, format="jpeg", dpi=150, pil_kwargs={"quality": 84})
    else:
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    subtype = "jpeg" if is_photograph else "svg+xml"
    return f"data:image/{subtype};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def create_panels(
    height_in: float, columns: int = 1, rows: int = 1, **options: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure((WIDTH_IN, height_in), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def create_compressed_panels(
    height_in: float, columns: int, count: int
) -> tuple[Figure, list[Axes]]:
    """Create `count` panels for content of fixed aspect ratio, in rows of `columns`."""
    figure, all_axes = create_panels(height_in, columns, math.ceil(count / columns))
    figure.set_layout_engine("compressed")
    for axes in all_axes[count:]:
        axes.remove()
    return figure, all_axes[:count]


def create_bar_panels(row_count: float, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """Create side-by-side panels sized for `row_count` horizontal bars."""
    return create_panels(0.7 + 0.29 * row_count, columns, sharey=True)


def set_row_labels(axes: Axes, names: Sequence[object]) -> None:
    axes.set_yticks(range(len(names)), [format_label(name) for name in names], color=TEXT_COLOUR)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def plot_bars(
    table: pd.DataFrame,
    label_column: str,
    series: dict[str, tuple[str, str]],
    *,
    share_scale: bool = False,
) -> Figure:
    """Plot the first MAX_BARS rows; `series` maps each panel's column to its title and colour."""
    table = table.head(MAX_BARS)
    figure, all_axes = create_bar_panels(len(table), len(series))
    for axes, (column, (title, colour)) in zip(all_axes, series.items(), strict=True):
        plot_grouped_bars(axes, table[[column]], [colour], title)
        set_row_labels(axes, list(table[label_column]))
    x_limits = max(axes.get_xlim() for axes in all_axes)
    for axes in all_axes if share_scale else ():
        axes.set_xlim(x_limits)
    return figure


def plot_grouped_bars(axes: Axes, table: pd.DataFrame, colours: Sequence[str], title: str) -> None:
    """Plot a group of bars per row of `table`, one per column, labelled with its value."""
    values, series_count = table.to_numpy(float, na_value=np.nan), len(table.columns)
    for index, (series_values, colour) in enumerate(zip(values.T, colours, strict=False)):
        rows = np.arange(len(table)) + (index - (series_count - 1) / 2) * 0.7 / series_count
        container = axes.barh(rows, np.nan_to_num(series_values), 0.7 / series_count, color=colour)
        axes.bar_label(
            container, [format_number(value) for value in series_values], padding=3, size=8.5
        )
    axes.set(title=title, xticks=[], xlim=(0, 1.3 * np.nanmax(values, initial=0) or 1))
    axes.spines["bottom"].set_visible(False)


def plot_stacked_bars(axes: Axes, shares: pd.DataFrame, colours: Sequence[Any]) -> None:
    """Plot a stacked percentage bar per row of `shares`, with a legend."""
    starts = shares.cumsum(axis=1) - shares
    for name, colour in zip(shares, colours, strict=False):
        container = axes.barh(range(len(shares)), shares[name], 0.7, starts[name], color=colour)
        is_dark = np.dot(mpl.colors.to_rgb(colour), (0.3, 0.6, 0.1)) < 0.55
        labels = [f"{share:.0f}" if share >= 4 else "" for share in shares[name]]
        axes.bar_label(
            container, labels, label_type="center", size=8, color="w" if is_dark else TEXT_COLOUR
        )
    axes.set_xlim(0, 100)
    set_row_labels(axes, list(shares.index))
    add_legend(axes, dict(zip(shares, colours, strict=False)))


def add_legend(axes: Axes, colours: dict[Any, Any], extra_handles: Sequence[Any] = ()) -> None:
    """Add a legend below the figure, with a patch per item of `colours` and `extra_handles`."""
    handles = [Patch(color=colour, label=format_label(name)) for name, colour in colours.items()]
    handles += extra_handles
    max_length = max(len(str(handle.get_label())) for handle in handles)
    columns = min(len(handles), max(110 // (max_length + 8), 1))
    axes.figure.legend(handles=handles, loc="outside lower center", ncols=columns)


def format_value_axis(axes: Axes, title: str) -> None:
    axes.set_ylabel(title)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.grid(axis="y")


def plot_agreement(axes: Axes, reference: pd.Series, mapped: pd.Series, unit: str) -> None:
    """Plot `mapped` against `reference`, with the 1:1 line."""
    limit = 1.05 * max(reference.max(), mapped.max(), 1e-9)
    if len(reference) > 2000:
        hexbin_style: dict[str, Any] = {"cmap": "YlGn", "bins": "log", "rasterized": True}
        axes.hexbin(reference, mapped, gridsize=40, extent=(0, limit) * 2, **hexbin_style)
    else:
        axes.scatter(reference, mapped, 16, GREEN, alpha=0.65, linewidths=0, clip_on=False)
    axes.plot((0, limit), (0, limit), "--", color=MUTED_COLOUR, linewidth=0.8)
    axes.set(xlim=(0, limit), ylim=(0, limit), aspect=1)
    axes.set(xlabel=f"Reference ({unit})", ylabel=f"Map ({unit})")
