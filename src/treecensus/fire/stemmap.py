"""Stem coordinates and the rectangular observation window in which all stems were mapped."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from treecensus.errors import InputError
from treecensus.fire.table import AnalysisNotes, StemTable, TextArray
from treecensus.typing import FloatArray, IntArray

M2_PER_HA = 10_000


class PlotWindow(NamedTuple):
    xmin: float
    ymin: float
    xmax: float
    ymax: float

    @classmethod
    def from_points(cls, x: FloatArray, y: FloatArray) -> PlotWindow:
        return cls(float(x.min()), float(y.min()), float(x.max()), float(y.max()))

    @property
    def sides_m(self) -> tuple[float, float]:
        return self.xmax - self.xmin, self.ymax - self.ymin

    @property
    def area_m2(self) -> float:
        return self.sides_m[0] * self.sides_m[1]


class StemMap(NamedTuple):
    # Indices, into the input rows, of the trees on the map.
    rows: IntArray
    x: FloatArray
    y: FloatArray
    window: PlotWindow


def has_coordinates(table: StemTable) -> bool:
    return table.has_columns("x_m", "y_m") or table.has_columns("longitude", "latitude")


def read_plot_names(table: StemTable) -> TextArray:
    """Return plot names prefixed by fire name, as different fires may reuse plot numbers."""
    names = [
        table.read_names(quantity) for quantity in ("fire", "plot") if table.has_columns(quantity)
    ]
    return reduce(lambda a, b: a + "/" + b, names) if names else np.full(len(table), "all", object)


def read_coordinates(table: StemTable) -> tuple[FloatArray, FloatArray]:
    """Return eastings and northings in metres; NaN for a tree without coordinates."""
    table.require_column(
        has_coordinates(table), "coordinates (x and y, or longitude and latitude)", "x"
    )
    if table.has_columns("x_m", "y_m"):
        return table.read_values("x_m"), table.read_values("y_m")
    from pyproj import Proj

    lon, lat = table.read_values("longitude"), table.read_values("latitude")
    if not (is_located := np.isfinite(lon + lat)).any():
        return lon, lat
    projection = Proj(
        proj="aeqd", lon_0=lon[is_located][0], lat_0=lat[is_located][0], ellps="WGS84"
    )
    x, y = np.where(is_located, projection(lon, lat), np.nan)
    return x, y


def build_stem_map(
    table: StemTable, rows: IntArray, bounds: tuple[float, ...] | None, notes: AnalysisNotes
) -> StemMap:
    """Map `rows` within `bounds`, or by default within their minimum rotated rectangle.

    Non-rectangular plots are rejected: unmapped land would be read as gaps between clumps.
    """
    x, y = (values[rows] for values in read_coordinates(table))
    keep_mask = np.isfinite(x + y)
    if missing_count := (~keep_mask).sum():
        notes.add_warning(
            f"{missing_count:,} trees without coordinates are excluded from the stem map."
        )
    if bounds:
        in_bounds = (bounds[0] <= x) & (x <= bounds[2]) & (bounds[1] <= y) & (y <= bounds[3])
        if outside_count := (keep_mask & ~in_bounds).sum():
            notes.add_warning(
                f"{outside_count:,} trees outside the window are excluded from the stem map."
            )
        keep_mask = in_bounds
    x, y = x[keep_mask], y[keep_mask]
    if len(x) < 3 or min(PlotWindow.from_points(x, y).sides_m) < 1:
        raise InputError(
            f"The {len(x):,} mapped trees span less than a metre. x and y must be in metres and "
            "within any --window; if they are in degrees, name the columns longitude and latitude."
        )
    _check_plot_overlap(table, rows[keep_mask], x, y)
    if not bounds:
        x, y = _align_to_axes(x, y)
    window = PlotWindow(*bounds) if bounds else PlotWindow.from_points(x, y)
    return StemMap(np.flatnonzero(keep_mask), x, y, window)


def compute_axis_rotation(rectangle: shapely.Geometry) -> FloatArray:
    """Return the rotation matrix for (x, y) rows that aligns `rectangle` with the axes."""
    east, north = np.diff(shapely.get_coordinates(rectangle)[:2], axis=0)[0]
    rotation: FloatArray = np.array([[east, -north], [north, east]]) / np.hypot(east, north)
    return rotation


def _check_plot_overlap(table: StemTable, rows: IntArray, x: FloatArray, y: FloatArray) -> None:
    plot_points = pd.DataFrame({"x": x, "y": y}).groupby(read_plot_names(table)[rows])
    extents = plot_points.max() - plot_points.min()
    # Rotation can double a subplot's bounding-box area, but it does the same to the whole plot's.
    if extents["x"] @ extents["y"] > 1.3 * PlotWindow.from_points(x, y).area_m2:
        raise InputError(
            f"The {len(extents)} plots or fires in the table overlap, as if each had its own "
            "coordinate origin. Analyse one at a time."
        )


def _align_to_axes(x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    offsets = np.column_stack([x - x.min(), y - y.min()])
    hull = shapely.convex_hull(shapely.linestrings(offsets))
    envelope = shapely.oriented_envelope(hull)
    # The approximate fraction of a rectangle outside the convex hull of this many random points.
    tolerance = 4 * np.log(len(x)) / len(x)
    if 0 < envelope.area < (0.99 - tolerance) * PlotWindow.from_points(x, y).area_m2:
        x, y = (offsets @ compute_axis_rotation(envelope)).T.copy()
    cell_counts = np.histogram2d(x, y, int(np.clip((len(x) / 50) ** 0.5, 1, 8)))[0]
    fill_ratio = hull.area / PlotWindow.from_points(x, y).area_m2
    if fill_ratio < max(0.87 - tolerance, 0.1) or (cell_counts == 0).mean() > 0.2:
        raise InputError(
            "The trees do not fill a rectangle: the plot is not rectangular, there are several "
            "plots, or a coordinate is mistyped. Specify a rectangle in which every tree was "
            "mapped with --window xmin,ymin,xmax,ymax."
        )
    return x, y
