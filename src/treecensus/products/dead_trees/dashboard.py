"""The dashboard layers and quality checks of a dead-trees run."""

import numpy as np
from numpy.typing import NDArray

from treecensus.analysis.dashboard import DashboardSpec, LayerStyle, QualityFlag
from treecensus.products.dead_trees.mortality import HOTSPOT_LAYERS

# Cheng et al. 2024: crowns above this eccentricity indicate off-nadir views.
MAX_ECCENTRICITY, MIN_SKEWED_FRACTION = 0.8, 0.2
_HOTSPOT_LEGEND = (
    ("many dead trees", (255, 0, 0, 255)),
    ("brown stage", (0, 255, 0, 255)),
    ("large crowns", (0, 0, 255, 255)),
)
_GRIDS = {
    "count": LayerStyle("Dead trees", "trees per cell", 25, "YlOrRd", per_hectare=True),
    "count-corrected": LayerStyle("Dead trees, corrected", "trees per cell", 25, "YlOrRd", True),
    "mortality-pct": LayerStyle("Mortality", "% of trees", 10, "YlOrRd"),
    "hotspots": LayerStyle(
        "Hotspots, on this run's scale",
        bands=dict(zip(HOTSPOT_LAYERS, _HOTSPOT_LEGEND, strict=True)),
    ),
    "dead-canopy-pct": LayerStyle("Dead canopy", "%", 10, "YlOrRd"),
    "brown-pct": LayerStyle("Brown stage", "% of dead trees", 100, "YlOrBr"),
    "median-crown-area": LayerStyle("Median crown area", "m²", 60, "viridis"),
    "median-eccentricity": LayerStyle("Median eccentricity", "0 is round", 1, "magma"),
}


def _check_eccentricity(values: NDArray[np.float32]) -> QualityFlag | None:
    if (share := float((values > MAX_ECCENTRICITY).mean())) < MIN_SKEWED_FRACTION:
        return None
    text = f"Median eccentricity is over {MAX_ECCENTRICITY} in {100 * share:.0f} % of its"
    return QualityFlag("skewed crowns", f"{text} 500 m cells with crowns.")


DASHBOARD_SPEC = DashboardSpec(
    grid_styles=_GRIDS,
    border_layer="count-100m",
    grid_checks={"median-eccentricity-500m": _check_eccentricity},
    crown_class_column="stage",
    crown_colours={"brown": "#ff8a2b", "grey": "#45d7ff"},
)
