"""The dead-trees product. Heavy modules are imported lazily, when their step runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.input_entries import list_stored_inputs
from treecensus.pipeline.plan import Run
from treecensus.pipeline.step import PredictionSpec, StepResources, StepResults, TileStep
from treecensus.pipeline.steps.mosaic import MOSAIC_STEP
from treecensus.pipeline.steps.summary import SummaryParameters, create_summary_step
from treecensus.products.base import Product
from treecensus.products.dead_trees.ancillary import collect_layers
from treecensus.products.dead_trees.config import (
    TILE_LAYERS,
    DeadTreesConfig,
    DeadTreesPostprocessParameters,
)
from treecensus.products.dead_trees.inference import ENERGY_LAYER, INFER
from treecensus.products.dead_trees.training.config import (
    CrownEvaluationConfig,
    CrownTrainingConfig,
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
    parameters: DeadTreesPostprocessParameters, context: StepContext
) -> StepResults:
    from treecensus.products.dead_trees.postprocess import postprocess_tile

    return postprocess_tile(parameters, context)


def _summarize_run(parameters: SummaryParameters, context: StepContext) -> StepResults:
    from treecensus.products.dead_trees.summarize import summarize_run

    return summarize_run(parameters, context)


def _read_crown_rows(run: Run, summary: CatalogEntry, tiles: list[CatalogEntry]) -> TableStream:
    from treecensus.pipeline.crown_tables import read_crown_rows

    return read_crown_rows(run, summary, tiles)


def _load_task_class() -> type[AnyTrainingTask]:
    from treecensus.products.dead_trees.training.task import CrownSegmentationTask

    return CrownSegmentationTask


def _load_validators() -> Mapping[str, Validator]:
    from treecensus.products.dead_trees.validation.validators import VALIDATORS

    return VALIDATORS


def _load_sampling_spec() -> SamplingSpec:
    from treecensus.products.dead_trees.specs import SAMPLING_SPEC

    return SAMPLING_SPEC


def _load_change_spec() -> ChangeSpec:
    from treecensus.products.dead_trees.specs import CHANGE_SPEC

    return CHANGE_SPEC


def _load_report_spec() -> ReportLayout:
    from treecensus.products.dead_trees.report import REPORT_LAYOUT

    return REPORT_LAYOUT


def _load_dashboard_spec() -> DashboardSpec:
    from treecensus.products.dead_trees.dashboard import DASHBOARD_SPEC

    return DASHBOARD_SPEC


POSTPROCESS = TileStep(
    name="postprocess",
    version=2,
    upstream=(MOSAIC_STEP.name, INFER.name),
    resources=StepResources(cores=4, memory_gib=4, scratch_gib=8, timeout_hours=4),
    build_parameters=DeadTreesPostprocessParameters.from_plan,
    list_inputs=lambda plan, _: list_stored_inputs(plan, "labels", *TILE_LAYERS),
    function=_postprocess_tile,
)
SUMMARIZE = create_summary_step(
    _summarize_run,
    POSTPROCESS.name,
    StepResources(cores=2, memory_gib=8, scratch_gib=20, timeout_hours=6),
    version=2,
)
DEAD_TREES = Product(
    name="dead-trees",
    description="Map every standing dead tree in aerial imagery.",
    config_class=DeadTreesConfig,
    default_imagery="naip",
    input_spec=InputSpec(("red", "green", "blue", "nir"), 0.6),
    prediction=PredictionSpec(
        ENERGY_LAYER,
        confidence_layer=ENERGY_LAYER,
        map_settings=("min_confidence", "min_area_m2", None, None),
        threshold_settings=("min_confidence", "min_area_m2"),
    ),
    bundled_model=Path(__file__).with_name("model.safetensors"),
    train_config_class=CrownTrainingConfig,
    evaluate_config_class=CrownEvaluationConfig,
    load_training_task=_load_task_class,
    load_validators=_load_validators,
    load_sampling_spec=_load_sampling_spec,
    load_change_spec=_load_change_spec,
    load_report_spec=_load_report_spec,
    load_dashboard_spec=_load_dashboard_spec,
    collect_layers=collect_layers,
    tile_steps=(MOSAIC_STEP, INFER, POSTPROCESS),
    summary_step=SUMMARIZE,
    tables={"crowns": _read_crown_rows},
    optional_layers={
        "agents": "`analysis.surveys` or `analysis.fires`",
        "drought-types": "`analysis.survey_points`",
        "forest-types": "`analysis.forest_types`",
        "hansen": "`analysis.hansen`",
        **dict.fromkeys(
            ("mortality", "mortality-spread", "mortality-pct-240m"), "`analysis.live_trees`"
        ),
    },
)
