"""The compared quantities of a product and their column names."""

from typing import NamedTuple

from treecensus.analysis.change.tracks import TrackStatus


class ChangeSpec(NamedTuple):
    # True if cover is the area of the tree mask, False if it is the area of the crowns.
    cover_is_mask: bool
    # The crown table's column of trees per crown; None if each crown is one tree.
    trees_column: str | None
    count_name: str
    cover_name: str
    new_status_name: str
    # The metric that determines a cell's direction, and the minimum change that counts.
    primary_metric: str
    min_change: float
    # For the report: the primary metric's name in a sentence, and its title in a map legend.
    label: str
    legend_title: str
    # Whether the report draws an increase in warning colours.
    is_increase_adverse: bool = False
    # The figure of the product's paper that the report's change section follows.
    paper_figure: str = ""

    @property
    def status_names(self) -> list[str]:
        """The output name of each `TrackStatus`."""
        names = {TrackStatus.NEW: self.new_status_name, TrackStatus.STANDING: "still_standing"}
        return [names.get(status, status.name.lower()) for status in TrackStatus]
