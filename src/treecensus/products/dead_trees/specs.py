"""What `change`, `sample`, `estimate` and `suggest` measure in a dead-trees run."""

from treecensus.analysis.change.spec import ChangeSpec
from treecensus.analysis.validation.spec import SamplingSpec

CHANGE_SPEC = ChangeSpec(
    cover_is_mask=False,
    trees_column=None,
    count_name="dead_trees",
    cover_name="dead_canopy",
    new_status_name="newly_dead",
    primary_metric="dead_trees",
    min_change=1,
    label="dead trees",
    legend_title="Dead trees per hectare",
    is_increase_adverse=True,
    paper_figure="Fig. 4",
)
SAMPLING_SPEC = SamplingSpec(
    point_target="a dead tree",
    count_target="the dead trees",
    outline_target="every dead crown",
    positive_labels=("dead", "deadtree", "snag"),
    negative_labels=("notdead", "live", "alive", "livetree", "notree"),
)
