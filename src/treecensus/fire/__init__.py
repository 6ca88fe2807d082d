"""Post-fire tree mortality (Furniss et al. 2019) on DataFrames with one row per tree.

Keyword settings have the same names as the CLI flags. Each function imports its dependencies
lazily, so importing this package is fast.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from treecensus.runtime import isolate_call

if TYPE_CHECKING:
    from pandas import DataFrame

    from treecensus.fire.models import Models
    from treecensus.fire.patterns import PatternResult
    from treecensus.fire.reporting import FireReport
    from treecensus.fire.validation import CrossValidationResult

__all__ = ["example", "fit", "pattern", "predict", "read_sheet", "report", "validate"]


@isolate_call
def read_sheet(url: str, sheet: str | None = None, headers: Iterable[str] = ()) -> DataFrame:
    """Read a CSV or xlsx field sheet as text. `headers` are extra column names to look for."""
    from treecensus.fire import readers

    return readers.read_sheet(url, sheet, headers)


@isolate_call
def predict(trees: DataFrame, model: str | Models = "fofem", **settings: Any) -> DataFrame:
    """Return `trees` with `p_mortality` from "fofem", "fofem-direct" or a result of `fit`."""
    from treecensus.fire.config import PredictConfig
    from treecensus.fire.prediction import predict_table

    return predict_table(trees, model, PredictConfig.from_settings(settings))


@isolate_call
def fit(trees: DataFrame, **settings: Any) -> Models:
    """Fit local models per species; the result's `notes` explain any that cannot be fitted."""
    from treecensus.fire.config import FitConfig
    from treecensus.fire.dataset import fit_table

    return fit_table(trees, FitConfig.from_settings(settings))


@isolate_call
def validate(
    trees: DataFrame, model: Models | None = None, **settings: Any
) -> CrossValidationResult:
    """Cross-validate FOFEM and local models, and score a fitted `model` as "saved"."""
    from treecensus.fire.config import CrossValidationConfig
    from treecensus.fire.validation import validate_table

    return validate_table(trees, model, CrossValidationConfig.from_settings(settings))


@isolate_call
def pattern(trees: DataFrame, model: Models | None = None, **settings: Any) -> PatternResult:
    """Compute pre- and post-fire clumps, K and g(r), with simulation envelopes."""
    from treecensus.fire.config import PatternConfig
    from treecensus.fire.simulation import analyse_table_patterns

    return analyse_table_patterns(trees, model, PatternConfig.from_settings(settings))


@isolate_call
def report(
    trees: DataFrame, model: Models | None = None, *, title: str = "", **settings: Any
) -> FireReport:
    """Run the paper's full analysis and render its tables and figures as one HTML page."""
    from treecensus.fire.config import PatternConfig
    from treecensus.fire.reporting import build_fire_report

    return build_fire_report(trees, model, title, PatternConfig.from_settings(settings))


def example(stems: int = 34_174, seed: int = 0) -> DataFrame:
    """Generate a synthetic burned stand of five species, by default of the paper's size."""
    from treecensus.fire.synthetic import generate_burned_stand

    return generate_burned_stand(stems, seed)
