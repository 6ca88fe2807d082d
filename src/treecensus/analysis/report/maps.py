"""Maps in a run's equal-area CRS, with zones, a graticule and a scale bar."""

import json
import math
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.path import Path
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D
from numpy.typing import NDArray
from scipy import ndimage

from treecensus.analysis.report import charts
from treecensus.analysis.report.formatting import format_label
from treecensus.analysis.report.overviews import Overview, RasterValues
from treecensus.geo.grid.lonlat import LONLAT, get_transformer, reproject_geometry
from treecensus.geo.grid.repair import repair_polygons
from treecensus.geo.grid.windows import extract_polygons
from treecensus.sources.ancillary.zones import Zones
from treecensus.typing import GeometryArray

BACKGROUND_COLOUR = "#eef0ed"
_LABEL_BBOX = {"fc": "white", "ec": "none", "alpha": 0.75, "pad": 1.5}
_MAX_LABELS, _MAX_OUTLINES = 20, 1500
# Shapes with more vertices are rasterized, to keep the page small.
_MAX_VERTICES = 4000
_MAX_CLIPPED_MAP_M = 10_000
# Maps wider than this include country borders for orientation.
_MIN_BORDERS_MAP_M = 150_000
# Rasters with a smaller share of valid pixels are dilated, to be visible.
_SPARSE_SHARE = 0.01


class MapRenderer:
    """Renders north-up maps of one frame around `area`, which is in `crs`.

    Rasters are clipped to `footprint` (in degrees) at scales where their cells would visibly extend
    beyond it.
    """

    def __init__(
        self,
        crs: str,
        area: shapely.Geometry,
        zones: Zones | None,
        footprint: shapely.Geometry | None = None,
    ) -> None:
        self._crs, centre = crs, shapely.get_coordinates(area.envelope.centroid)[0]
        self._centre_lonlat = longitude, latitude = get_transformer(crs, LONLAT).transform(*centre)
        east, north = get_transformer(LONLAT, crs).transform(longitude, latitude + 0.01) - centre
        self._rotation = Affine2D().rotate_around(centre[0], centre[1], math.atan2(east, north))
        left, bottom, right, top = shapely.transform(area, self._rotation.transform).bounds
        # Limit the aspect ratio, so that titles and the scale bar fit.
        width, height = max(right - left, (top - bottom) / 2), max(top - bottom, (right - left) / 3)
        half_size = 0.52 * np.array([width, height])
        frame_centre = np.array([left + right, bottom + top]) / 2
        self._frame = shapely.box(*(frame_centre - half_size), *(frame_centre + half_size))
        self._size_m, self._aspect = 2 * half_size.max(), height / width
        self.zones: dict[str, shapely.Geometry] = {}
        if zones:
            parts, source_indices = shapely.get_parts(
                self.project_shapes(zones.overlay.shapes), return_index=True
            )
            zone_ids = zones.overlay.values[source_indices]
            visible_indices = np.flatnonzero(shapely.area(parts) > 0)
            visible_indices = visible_indices[np.argsort(zone_ids[visible_indices])]
            unique_ids, group_indices = np.unique(zone_ids[visible_indices], return_inverse=True)
            shapes = (
                shapely.multipolygons(parts[visible_indices], indices=group_indices)
                if len(visible_indices)
                else []
            )
            self.zones = {
                zones.names[zone_id]: shape
                for zone_id, shape in zip(unique_ids, shapes, strict=True)
            }
        needs_clip = footprint and self._size_m < _MAX_CLIPPED_MAP_M
        self._clip_path = (
            _to_path(self.project_shapes(np.array([footprint]))[0]) if needs_clip else None
        )
        self._countries = self._load_borders() if self._size_m > _MIN_BORDERS_MAP_M else []

    def create_panels(self, count: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
        rows, width_in = math.ceil(count / columns), charts.WIDTH_IN / columns - 1.1 / columns**0.5
        height_in = min(width_in * self._aspect, 5.8 / columns**0.5) + 0.3
        figure, all_axes = charts.create_compressed_panels(rows * height_in + 0.15, columns, count)
        for index, axes in enumerate(all_axes):
            self._draw_base_map(axes, is_single_panel=count == 1, has_scale=index == 0)
        return figure, all_axes

    def project_shapes(self, shapes: GeometryArray) -> GeometryArray:
        """Project `shapes` from degrees into the frame, simplified to the display resolution."""
        simple_shapes = shapely.simplify(shapes, self._size_m / 111_000 / 2000)
        map_shapes = reproject_geometry(shapely.segmentize(simple_shapes, 0.25), LONLAT, self._crs)
        map_shapes = np.where(
            np.isfinite(shapely.bounds(map_shapes)).all(axis=1), map_shapes, shapely.Polygon()
        )
        rotated_shapes = shapely.transform(map_shapes, self._rotation.transform)
        valid_shapes = repair_polygons(rotated_shapes)
        return np.asarray(
            shapely.intersection(valid_shapes, self._frame.buffer(self._size_m / 100))
        )

    def find_label_point(self, zone: str) -> tuple[float, float]:
        visible_shape = self.zones[zone] & self._frame or self.zones[zone]
        x, y = shapely.maximum_inscribed_circle(visible_shape, self._size_m / 200).coords[0]
        return x, y

    def _draw_base_map(self, axes: Axes, *, is_single_panel: bool, has_scale: bool) -> None:
        left, bottom, right, top = self._frame.bounds
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect=1, facecolor=BACKGROUND_COLOUR)
        axes.set(xticks=[], yticks=[], autoscale_on=False)
        axes.spines[:].set_visible(True)
        axes.add_collection(
            LineCollection(self._countries, colors=charts.MUTED_COLOUR, linewidths=0.4)
        )
        if 0 < len(self.zones) <= _MAX_OUTLINES:
            outlines = draw_polygons(
                axes, list(self.zones.values()), facecolors="none", edgecolors=charts.TEXT_COLOUR
            )
            outlines.set_path_effects([withStroke(linewidth=1.6, foreground="#ffffff99")])
        if is_single_panel:
            self._draw_graticule(axes)
        has_labels = is_single_panel and len(self.zones) <= _MAX_LABELS
        for name, shape in self.zones.items() if has_labels else ():
            if (shape & self._frame).area > self._frame.area / 400:
                position = self.find_label_point(name)
                text = axes.annotate(
                    format_label(name), position, ha="center", va="center", size=8.5, zorder=6
                )
                text.set(bbox=_LABEL_BBOX, in_layout=False)
        if has_scale:
            add_scale_bar(axes, right - left)

    def _draw_graticule(self, axes: Axes) -> None:
        """Draw the graticule, labelled where it crosses the bottom and left edges."""
        left, bottom, right, top = self._frame.bounds
        x, y = np.meshgrid(np.linspace(left, right, 40), np.linspace(bottom, top, 40))
        map_points = self._rotation.inverted().transform(np.column_stack([x.ravel(), y.ravel()]))
        lonlat = get_transformer(self._crs, LONLAT).transform(*map_points.T)
        longitude, latitude = np.ma.masked_invalid(np.reshape(lonlat, (2, *x.shape)))
        longitude = (longitude - self._centre_lonlat[0] + 180) % 360 - 180 + self._centre_lonlat[0]
        for degrees, edge, positions, axis, hemispheres in (
            (longitude, longitude[0], x[0], axes.xaxis, "EW"),
            (latitude, latitude[:, 0], y[:, 0], axes.yaxis, "NS"),
        ):
            levels = MaxNLocator(5, steps=[1, 2, 5]).tick_values(degrees.min(), degrees.max())
            axes.contour(
                x, y, degrees, levels, colors="w", linewidths=0.8, linestyles="-", zorder=0
            )
            is_valid = ~np.ma.getmaskarray(edge)
            if is_valid.any():
                ticks = {
                    np.interp(level, edge[is_valid], positions[is_valid]): (level + 180) % 360 - 180
                    for level in levels
                    if edge.min() < level < edge.max()
                }
                labels = [
                    f"{abs(round(value, 6)):.9g}° {hemispheres[int(value < 0)]}"
                    for value in ticks.values()
                ]
                axis.set_ticks(list(ticks), labels, size=8)

    def _load_borders(self) -> list[NDArray[np.float64]]:
        outlines = json.loads(
            files("treecensus").joinpath("dashboard/static/countries.json").read_bytes()
        )
        rings = (np.array(ring).T[::-1] for ring in outlines["rings"])
        nearby_rings = (
            ring
            for ring in rings
            if (abs((ring[0] - self._centre_lonlat[0] + 180) % 360 - 180) < 60).any()
        )
        map_rings = (
            np.column_stack(get_transformer(LONLAT, self._crs).transform(*ring))
            for ring in nearby_rings
        )
        rotated_rings = (
            self._rotation.transform(ring) for ring in map_rings if np.isfinite(ring).all()
        )
        return [ring for ring in rotated_rings if self._frame.intersects(shapely.linestrings(ring))]

    def draw_raster(
        self,
        axes: Axes,
        overview: Overview,
        values: RasterValues,
        *,
        allow_dilation: bool = True,
        **style: Any,
    ) -> AxesImage:
        """Draw `values`, one band or a (row, column, RGBA) array; NaN is transparent."""
        is_nodata = np.isnan(values if values.ndim == 2 else values[..., 0])
        if is_dilated := allow_dilation and 0 < (~is_nodata).mean() < _SPARSE_SHARE:
            distance, nearest = ndimage.distance_transform_edt(is_nodata, return_indices=True)
            values = values[*nearest]
            values[distance > max(is_nodata.shape) / 130] = np.nan
        left, bottom, right, top = overview.bounds
        pixels = values if values.ndim == 2 else np.nan_to_num(values)
        style |= {"interpolation": "none", "transform": self._rotation + axes.transData}
        image = axes.imshow(pixels, extent=(left, right, bottom, top), **style)
        if self._clip_path and not is_dilated:
            image.set_clip_path(self._clip_path, axes.transData)
        return image

    def draw_continuous(
        self,
        all_axes: list[Axes],
        overview: Overview,
        unit: str,
        colormap: str | Colormap,
        limits: tuple[float, float] | None = None,
    ) -> None:
        """Draw one band per axes with a shared colorbar; `limits` default to 0..robust max."""
        low, high = limits or (0, compute_robust_max(overview.values))
        images = [
            self.draw_raster(axes, overview, band, cmap=colormap, norm=Normalize(low, high))
            for axes, band in zip(all_axes, overview.values, strict=True)
        ]
        is_under, is_over = overview.values < 1.001 * low, overview.values > 1.001 * high
        extend = ("neither", "min", "max", "both")[int(is_under.any()) + 2 * int(is_over.any())]
        add_colorbar(images[0], all_axes, unit, extend)

    def draw_categorical(
        self,
        axes: Axes,
        overview: Overview,
        colours: Mapping[int, Any],
        *,
        allow_dilation: bool = True,
    ) -> None:
        colormap = ListedColormap(
            [colours.get(code, charts.NODATA_COLOUR) for code in range(max(colours) + 1)]
        )
        norm = Normalize(-0.5, colormap.N - 0.5)
        band = overview.values[0]
        self.draw_raster(
            axes, overview, band, allow_dilation=allow_dilation, cmap=colormap, norm=norm
        )


def add_colorbar(
    mappable: ScalarMappable, all_axes: list[Axes], unit: str, extend: str = "neither"
) -> None:
    colorbar = all_axes[0].figure.colorbar(
        mappable, ax=all_axes, label=unit, extend=extend, aspect=28, pad=0.02
    )
    colorbar.ax.spines[:].set_visible(False)


def compute_robust_max(values: RasterValues) -> float:
    """Return the 99th percentile of the nonzero magnitudes in `values`, or 1 if none."""
    magnitudes = np.abs(values[~np.isnan(values) & (values != 0)])
    return float(np.percentile(magnitudes, 99)) if len(magnitudes) else 1


def draw_polygons(axes: Axes, shapes: list[shapely.Geometry], **style: Any) -> PathCollection:
    collection = PathCollection(
        [_to_path(shape) for shape in shapes], **{"linewidths": 0.6} | style
    )
    collection.set_rasterized(shapely.get_num_coordinates(shapes).sum() > _MAX_VERTICES)
    axes.add_collection(collection, autolim=False)
    return collection


def _to_path(shape: shapely.Geometry) -> Path:
    rings = shapely.get_rings(shapely.orient_polygons(extract_polygons(shape)))
    return Path.make_compound_path(
        *(Path(shapely.get_coordinates(ring), closed=True) for ring in rings)
    )


def add_scale_bar(axes: Axes, width_m: float) -> None:
    power = 10 ** math.floor(math.log10(width_m / 4))
    length_m = max(step * power for step in (1, 2, 5) if step * power <= width_m / 4)
    text = f"{length_m / 1000:,g} km" if length_m >= 1000 else f"{length_m:g} m"
    ends, effects = (0.03, 0.03 + length_m / width_m), [withStroke(linewidth=4, foreground="w")]
    (line,) = axes.plot(
        ends, (0.035, 0.035), charts.TEXT_COLOUR, linewidth=2, transform=axes.transAxes
    )
    line.set(solid_capstyle="butt", path_effects=effects, zorder=7)
    annotation = axes.annotate(text, (0.03, 0.035), (0, 5), "axes fraction", "offset points")
    annotation.set(size=8, zorder=7, bbox=_LABEL_BBOX)
