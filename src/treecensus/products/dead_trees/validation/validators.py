"""The kinds of `validate` for a dead-trees run."""

from treecensus.analysis.validation.spec import Validator
from treecensus.products.dead_trees.validation import config, field, snags

VALIDATORS = {
    "trees": Validator(
        "Dead crowns against the field trees of",
        config.FieldValidationConfig,
        field.validate_trees,
        accepts_multiple=True,
        file_settings=("fires",),
    ),
    "plots": Validator(
        "Counts against the field plots of",
        config.PlotValidationConfig,
        field.validate_plots,
        accepts_multiple=True,
        file_settings=("fires", "trees"),
    ),
    "stage": Validator(
        "The brown stage against the aerial survey",
        config.StageValidationConfig,
        field.validate_stage,
    ),
    "snags": Validator(
        "Counts against the snag density of",
        config.SnagValidationConfig,
        snags.validate_snags,
        file_settings=("fires",),
    ),
}
