"""What `change`, `sample`, `estimate` and `suggest` measure in a tree-cover run."""

from treecensus.analysis.change.spec import ChangeSpec
from treecensus.analysis.validation.spec import SamplingSpec

CHANGE_SPEC = ChangeSpec(
    cover_is_mask=True,
    trees_column="trees",
    count_name="scattered_trees",
    cover_name="tree_cover",
    new_status_name="new",
    primary_metric="tree_cover_pct",
    min_change=5,
    label="tree cover",
    legend_title="Tree cover (%)",
)
SAMPLING_SPEC = SamplingSpec(
    point_target="a tree",
    count_target="the trees outside woods",
    outline_target="every tree crown and canopy",
    positive_labels=("tree", "trees", "crown", "canopy"),
    negative_labels=("notree", "nottree", "nontree", "notatree"),
    cover_grid="cover-pct",
    # One connected component of the mask may represent several trees.
    count_column="trees",
)
