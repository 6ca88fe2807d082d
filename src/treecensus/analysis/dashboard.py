"""Dashboard styles and quality checks of a product. A layer without a style is not listed."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray

from treecensus.typing import Json

Colour = tuple[int, int, int, int]


class LayerStyle(NamedTuple):
    """Style of a layer, with a fixed value range so that colours are comparable across runs.

    Set one of `ramp` (from 0 to `max_value`), `classes` (by value) or three `bands`, each with a
    legend entry.
    """

    title: str
    unit: str = ""
    max_value: float = 255
    ramp: str = ""
    # If set, `max_value` is per hectare and scales with the cell area.
    per_hectare: bool = False
    classes: Mapping[int, tuple[str, Colour]] = {}
    bands: Mapping[str, tuple[str, Colour]] = {}

    @property
    def colormap(self) -> dict[int, Any] | None:
        if self.ramp:
            ramp = colormaps[self.ramp](np.arange(256), bytes=True).tolist()
            # Low values are translucent, but zero remains distinguishable from nodata.
            return {v: (*ramp[v][:3], min(30 + round(1.75 * v), 255)) for v in range(256)}
        if self.bands:
            return None
        # Values above the last class are its subclasses, such as forest height classes.
        last_class = max(self.classes)
        return {v: self.classes.get(min(v, last_class), ("", (0, 0, 0, 0)))[1] for v in range(256)}

    @property
    def legend(self) -> Json:
        ramp = list((self.colormap or {}).values())[::17] if self.ramp else []
        entries = [*self.classes.values(), *self.bands.values()]
        return {
            "title": self.title,
            "unit": self.unit,
            "top": self.max_value,
            "colours": list(map(_to_css, ramp)),
            "keys": [(_to_css(colour), label) for label, colour in entries],
        }


class QualityFlag(NamedTuple):
    kind: str
    text: str


class DashboardSpec(NamedTuple):
    """A product's layer styles and quality checks."""

    # Styles of the per-tile rasters, by layer name.
    tile_styles: Mapping[str, LayerStyle] = {}
    # Styles of the summary grids in menu order, by layer name without a suffix such as `-100m`.
    grid_styles: Mapping[str, LayerStyle] = {}
    # A 100 m grid that is checked for discontinuities at tile borders.
    border_layer: str | None = None
    # By grid name, a check that receives the valid values of that grid sampled over one tile.
    grid_checks: Mapping[str, Callable[[NDArray[np.float32]], QualityFlag | None]] = {}
    # The crown attribute that selects the outline colour, and the CSS colour by its value.
    crown_class_column: str | None = None
    crown_colours: Mapping[str, str] = {}


_SHARED_GRID_STYLES = {
    "observed-area": LayerStyle("Area observed", "m² per cell", 10_000, "Blues", per_hectare=True),
}


def get_style(spec: DashboardSpec, layer: str) -> LayerStyle | None:
    grid_styles = {**spec.grid_styles, **_SHARED_GRID_STYLES}
    if not ((match := re.fullmatch(r"(.+)-(\d{1,6})m", layer)) and match[1] in grid_styles):
        return spec.tile_styles.get(layer)
    style, cell_m = grid_styles[match[1]], int(match[2])
    max_value = (
        max(round(style.max_value * cell_m**2 / 1e4), 4) if style.per_hectare else style.max_value
    )
    return style._replace(title=f"{style.title}, {cell_m} m", max_value=max_value)


def get_sort_key(spec: DashboardSpec, layer: str) -> tuple[int, int]:
    """Return the key that orders a styled `layer` in the layer list."""
    kind, _, cell_size = layer.rpartition("-")
    grid_names = [*spec.grid_styles, *_SHARED_GRID_STYLES]
    return (-1, 0) if layer in spec.tile_styles else (grid_names.index(kind), int(cell_size[:-1]))


def _to_css(colour: Colour) -> str:
    return "#{:02x}{:02x}{:02x}{:02x}".format(*colour)
