"""The dashboard layers of a tree-cover run."""

from treecensus.analysis.dashboard import DashboardSpec, LayerStyle
from treecensus.products.tree_cover import classification

_BARE_COLOUR = (237, 224, 176, 150)
_OPEN_COLOUR = (161, 204, 106, 220)
_CLOSED_COLOUR = (26, 112, 58, 235)
MASK_STYLES = {"tree-mask": LayerStyle("Trees at 1 m", classes={1: ("tree", (46, 204, 113, 255))})}
_GRIDS = {
    "cover-pct": LayerStyle("Tree cover", "%", 100, "YlGn"),
    "cover-class": LayerStyle(
        "Cover class",
        classes={
            classification.SPARSE: ("sparse", _BARE_COLOUR),
            classification.OPEN: ("open", _OPEN_COLOUR),
            classification.FOREST: ("forest", _CLOSED_COLOUR),
        },
    ),
    "fao-class": LayerStyle(
        "FAO class",
        classes={
            classification.FAO_OTHER: ("other land", _BARE_COLOUR),
            classification.FAO_WOODED: ("other wooded land", _OPEN_COLOUR),
            classification.FAO_FOREST: ("forest", _CLOSED_COLOUR),
        },
    ),
}
DASHBOARD_SPEC = DashboardSpec(MASK_STYLES, _GRIDS, border_layer="cover-pct-100m")
