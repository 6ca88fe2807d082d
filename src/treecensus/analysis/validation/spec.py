"""A product's declarations for `validate`, `sample`, `estimate` and `suggest`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from treecensus.analysis.validation.results import ResultTables
from treecensus.config import BaseConfig
from treecensus.pipeline.run_reader import RunReader


class Validator(NamedTuple):
    """A comparison with reference data. `function` takes a reader, the URLs and a config."""

    title: str
    config_class: type[BaseConfig]
    function: Callable[[RunReader, Any, Any], ResultTables]
    accepts_multiple: bool = False
    # The options that name files. The catalog records their file names without directories.
    file_settings: tuple[str, ...] = ()


class SamplingSpec(NamedTuple):
    """The class that a sample measures. The run needs `observed-area` grids of 30 and 100 m."""

    # The objects of the instructions for labelling points, counting in plots, and outlining.
    point_target: str
    count_target: str
    outline_target: str
    # The labels accepted for the class and for its absence, besides yes and no.
    positive_labels: tuple[str, ...]
    negative_labels: tuple[str, ...]
    # The percent-cover grid of a mask, by which points are stratified. Default: by the crowns.
    cover_grid: str | None = None
    # The crown column that holds a tree count. Default: one tree per crown.
    count_column: str | None = None
