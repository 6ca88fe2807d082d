"""The part of the infer step that all products share."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from treecensus.errors import StorageError
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.store import Store, compute_multihash
from treecensus.models.windows import plan_windows
from treecensus.pipeline import input_entries
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Plan, TilePlan
from treecensus.pipeline.step import StepResources, StepResults, TileStep
from treecensus.pipeline.steps import mosaic
from treecensus.typing import ByteArray

if TYPE_CHECKING:
    from treecensus.models.predictor import Predictor

NAME = "infer"


class ModelParameters(BaseModel):
    model: str
    checksum: str
    precision: str


@lru_cache(maxsize=1)
def _load_predictor(
    store_url: str, path: str, checksum: str, device: str, precision: str
) -> Predictor:
    """Load the model, cached so that a worker does so once for all its tiles."""
    from treecensus.models.predictor import Predictor
    from treecensus.models.serialization import load_model

    content = Store(store_url).read_required(path)
    if compute_multihash(content) != checksum:
        raise StorageError(f"{store_url}/{path} does not match its checksum. Start the run again.")
    return Predictor(*load_model(content, path), device, precision)


def get_predictor(parameters: ModelParameters, context: StepContext) -> Predictor:
    model, device = (parameters.model, parameters.checksum), context.compute.device
    return _load_predictor(context.store.url, *model, device, parameters.precision)


def summarize_inference(predictor: Predictor, windows: Iterable[PixelWindow]) -> StepResults:
    return {
        "pixels": sum(window.pixel_count for window in windows),
        "device": predictor.device.type,
        "precision": str(predictor.dtype).removeprefix("torch."),
    }


def save_prediction(
    layer: str, raster_format: RasterFormat, parameters: ModelParameters, context: StepContext
) -> StepResults:
    """Run the model over the mosaic and save its output, unchanged, as `layer`."""
    source, compute = mosaic.MosaicReader(context), context.compute
    predictor = get_predictor(parameters, context)

    def predict_windows(pending_windows: list[PixelWindow]) -> Iterator[list[ByteArray]]:
        stream = predictor.stream(source.read_bands, pending_windows, compute.thread_count)
        return ([values] for _, values in context.track_progress(stream, len(pending_windows)))

    window_px = compute.window_px or predictor.default_window_px
    windows = plan_windows(source.region, predictor.card, window_px)
    context.save_rasters(
        {layer: raster_format}, source.grid, windows, predict_windows, resumable=True
    )
    return summarize_inference(predictor, windows)


def create_parameters(plan: Plan, _: TilePlan) -> ModelParameters:
    return ModelParameters(
        model=plan.model.path, checksum=str(plan.model.checksum), precision=plan.precision
    )


def create_infer_step(
    function: Callable[[Any, StepContext], StepResults],
    parameters: Callable[[Plan, TilePlan], ModelParameters] = create_parameters,
    version: int = 1,
) -> TileStep[ModelParameters]:
    """Create a product's infer step, which runs `function` on a GPU worker after the mosaic."""
    return TileStep(
        name=NAME,
        version=version,
        upstream=(mosaic.NAME,),
        # Enough cores to feed an H100, and memory for each one's window: docs/performance.md.
        resources=StepResources(
            cores=12, memory_gib=16, scratch_gib=2, timeout_hours=6, uses_gpu=True
        ),
        build_parameters=parameters,
        list_inputs=lambda plan, _: [
            (input_entries.MODEL, input_entries.get_asset_item_id(input_entries.MODEL, plan.model))
        ],
        function=function,
    )
