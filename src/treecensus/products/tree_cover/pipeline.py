"""The tree-cover product. Heavy modules are imported lazily, when their step runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from treecensus.errors import InputError
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.input_entries import list_stored_inputs
from treecensus.pipeline.plan import Run
from treecensus.pipeline.step import PredictionSpec, StepResources, StepResults, TileStep
from treecensus.pipeline.steps.infer import create_infer_step
from treecensus.pipeline.steps.mosaic import MOSAIC_STEP
from treecensus.pipeline.steps.summary import SummaryParameters, create_summary_step
from treecensus.products.base import Product
from treecensus.products.tree_cover.ancillary import collect_layers
from treecensus.products.tree_cover.config import (
    TILE_LAYERS,
    TreeCoverConfig,
    TreeCoverInferParameters,
    TreeCoverPostprocessParameters,
)
from treecensus.products.tree_cover.inference import CONFIDENCE_LAYER, predict_tile
from treecensus.products.tree_cover.training.config import (
    CoverEvaluationConfig,
    CoverTrainingConfig,
)
from treecensus.sources.input_spec import InputSpec

if TYPE_CHECKING:
    from treecensus.analysis.change.spec import ChangeSpec
    from treecensus.analysis.dashboard import DashboardSpec
    from treecensus.analysis.report.sections import ReportLayout
    from treecensus.analysis.validation.spec import SamplingSpec, Validator
    from treecensus.io.vector.export import TableStream
    from treecensus.training.task import AnyTrainingTask


def _postprocess_tile(
    parameters: TreeCoverPostprocessParameters, context: StepContext
) -> StepResults:
    from treecensus.products.tree_cover.postprocess import postprocess_tile

    return postprocess_tile(parameters, context)


def _summarize_run(parameters: SummaryParameters, context: StepContext) -> StepResults:
    from treecensus.products.tree_cover.summarize import summarize_run

    return summarize_run(parameters, context)


def _read_crown_rows(run: Run, summary: CatalogEntry, tiles: list[CatalogEntry]) -> TableStream:
    from treecensus.pipeline.crown_tables import BORDER_CHANGES, read_crown_rows

    if BORDER_CHANGES not in summary.assets:
        raise InputError(
            f"The run {run.plan.name} has no crowns. Rerun it with --crowns, which reuses its "
            "mosaics and inference."
        )
    return read_crown_rows(run, summary, tiles)


def _load_task_class() -> type[AnyTrainingTask]:
    from treecensus.products.tree_cover.training.task import TreeCoverTask

    return TreeCoverTask


def _load_validators() -> Mapping[str, Validator]:
    from treecensus.products.tree_cover.validation import VALIDATORS

    return VALIDATORS


def _load_sampling_spec() -> SamplingSpec:
    from treecensus.products.tree_cover.specs import SAMPLING_SPEC

    return SAMPLING_SPEC


def _load_change_spec() -> ChangeSpec:
    from treecensus.products.tree_cover.specs import CHANGE_SPEC

    return CHANGE_SPEC


def _load_report_spec() -> ReportLayout:
    from treecensus.products.tree_cover.report import REPORT_LAYOUT

    return REPORT_LAYOUT


def _load_dashboard_spec() -> DashboardSpec:
    from treecensus.products.tree_cover.dashboard import DASHBOARD_SPEC

    return DASHBOARD_SPEC


INFER = create_infer_step(predict_tile, TreeCoverInferParameters.from_plan, version=2)
POSTPROCESS = TileStep(
    name="postprocess",
    version=2,
    upstream=(MOSAIC_STEP.name, INFER.name),
    resources=StepResources(cores=4, memory_gib=4, scratch_gib=4, timeout_hours=4),
    build_parameters=TreeCoverPostprocessParameters.from_plan,
    list_inputs=lambda plan, _: list_stored_inputs(plan, *TILE_LAYERS),
    function=_postprocess_tile,
)
SUMMARIZE = create_summary_step(
    _summarize_run,
    POSTPROCESS.name,
    StepResources(cores=4, memory_gib=8, scratch_gib=20, timeout_hours=12),
    version=2,
)
TREE_COVER = Product(
    name="tree-cover",
    description="Map tree cover at 1 m in satellite or aerial imagery.",
    config_class=TreeCoverConfig,
    default_imagery="planet",
    input_spec=InputSpec(("red", "green", "blue", "nir"), 3.0),
    prediction=PredictionSpec(
        "tree-mask",
        is_mask=True,
        confidence_layer=CONFIDENCE_LAYER,
        map_settings=("min_confidence", None, "crowns", "max_crown_m2"),
        threshold_settings=("min_confidence", "max_crown_m2"),
    ),
    bundled_model=Path(__file__).with_name("model.safetensors"),
    bundled_model_imagery="8-bit NAIP aerial imagery",
    reflectance_guide="docs/own-model.md",
    train_config_class=CoverTrainingConfig,
    evaluate_config_class=CoverEvaluationConfig,
    load_training_task=_load_task_class,
    bias_quantity="cover",
    load_validators=_load_validators,
    load_sampling_spec=_load_sampling_spec,
    load_change_spec=_load_change_spec,
    load_report_spec=_load_report_spec,
    load_dashboard_spec=_load_dashboard_spec,
    collect_layers=collect_layers,
    tile_steps=(MOSAIC_STEP, INFER, POSTPROCESS),
    summary_step=SUMMARIZE,
    tables={"crowns": _read_crown_rows},
    tile_rasters={"tree-mask": POSTPROCESS.name},
    optional_layers={
        **dict.fromkeys(
            ("rainfall", "rainfall-zones", "cover-sample", "cover-density"), "`analysis.rainfall`"
        ),
        **dict.fromkeys(("land-cover", "cropland"), "`analysis.landcover`"),
        "hansen": "`analysis.hansen`",
    },
)
