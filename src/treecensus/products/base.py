"""The interface that every product implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treecensus.errors import InputError
from treecensus.pipeline.step import ProductPipeline
from treecensus.training.config import EvaluationConfig, TrainingConfig

if TYPE_CHECKING:
    from treecensus.analysis.change.spec import ChangeSpec
    from treecensus.analysis.dashboard import DashboardSpec
    from treecensus.analysis.report.sections import ReportLayout
    from treecensus.analysis.validation.spec import SamplingSpec, Validator
    from treecensus.training.task import AnyTrainingTask


@dataclass(frozen=True, kw_only=True)
class Product(ProductPipeline):
    """A pipeline, and the optional declarations that enable other commands.

    Each declaration is a function, so that its imports load only for the command that uses it.
    """

    # For `train` and `evaluate`.
    load_training_task: Callable[[], type[AnyTrainingTask]] | None = None
    train_config_class: type[TrainingConfig] = TrainingConfig
    evaluate_config_class: type[EvaluationConfig] = EvaluationConfig
    # The quantity whose error the score `bias_pct` measures.
    bias_quantity: str = "count"
    # For `validate`, by kind.
    load_validators: Callable[[], Mapping[str, Validator]] | None = None
    # For `sample`, `estimate` and `suggest`.
    load_sampling_spec: Callable[[], SamplingSpec] | None = None
    # For `change`.
    load_change_spec: Callable[[], ChangeSpec] | None = None
    # Without it, the report has totals, coverage and provenance.
    load_report_spec: Callable[[], ReportLayout] | None = None
    # Without it, the dashboard has the imagery, the observed area and the shared quality checks.
    load_dashboard_spec: Callable[[], DashboardSpec] | None = None

    def load_required[T](self, loader: Callable[[], T] | None, command: str) -> T:
        """Call `loader`, or raise InputError if the product omits what `command` needs."""
        if loader is None:
            raise InputError(f"The product {self.name} does not support `treecensus {command}`.")
        return loader()
