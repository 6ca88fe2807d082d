"""Training task for crown segmentation from outlines."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from treecensus.errors import InputError, StorageError, format_error
from treecensus.geo.crowns.delineation import CrownArrays
from treecensus.io.vector.labels import read_crowns
from treecensus.models.architectures import UNetArchitecture
from treecensus.models.card import ModelCard
from treecensus.models.network import SegmentationNetwork
from treecensus.models.predictor import Predictor
from treecensus.models.registry import UNET_PRESETS, build_network
from treecensus.products.dead_trees.training.config import (
    CrownEvaluationConfig,
    CrownTrainingConfig,
)
from treecensus.products.dead_trees.training.datasets import (
    CrownPlot,
    load_control_plots,
    load_labelled_plots,
)
from treecensus.products.dead_trees.training.evaluation import (
    calibrate_confidence,
    filter_outlines,
    predict_crowns,
    score_plots,
)
from treecensus.products.dead_trees.training.losses import compute_energy_loss
from treecensus.products.dead_trees.training.sampler import CrownBatchSampler
from treecensus.sources.input_spec import InputSpec
from treecensus.training.datasets import ShapeIndex
from treecensus.training.figures import draw_examples
from treecensus.training.task import Scores, TrainingTask


class CrownSegmentationTask(
    TrainingTask[CrownTrainingConfig, CrownEvaluationConfig, CrownPlot, CrownArrays]
):
    checkpoint_metric = ("mae_per_ha", "count MAE per ha")
    iou_tolerance = 0.01

    def __init__(
        self, options: CrownTrainingConfig, input_spec: InputSpec, initial_card: ModelCard | None
    ) -> None:
        if initial_card and options.network not in (None, initial_card.architecture):
            raise InputError(
                "A fine-tuned model keeps its network: set `init` or `network`, not both."
            )
        self._options, self.input_spec = options, input_spec
        self.plots = load_labelled_plots(options, input_spec)
        self.controls = [
            plot for control in options.controls for plot in load_control_plots(control, input_spec)
        ]

    @classmethod
    def evaluate_model(
        cls,
        options: CrownEvaluationConfig,
        card: ModelCard,
        load_predictor: Callable[[], Predictor],
    ) -> Scores:
        plots = load_labelled_plots(options, InputSpec(card.bands, card.pixel_m))
        if options.crowns:
            index = ShapeIndex(read_crowns(options.crowns))
            outlines = [index.query_shapes(plot.area, plot.grid) for plot in plots]
        else:
            predictions = predict_crowns(load_predictor(), plots, options.compute.thread_count)
            outlines = filter_outlines(predictions, card)
        return score_plots(plots, outlines, options.merge_touching, options.match_iou)

    def build_model(self, plots: list[CrownPlot]) -> tuple[UNetArchitecture, SegmentationNetwork]:
        architecture = self._options.network or UNET_PRESETS["resnet-s"]
        try:
            band_count, pretrained = len(self.input_spec.bands), self._options.pretrained
            return architecture, build_network(architecture, band_count, pretrained=pretrained)
        except RuntimeError as error:
            raise InputError(f"Cannot build the encoder {architecture.encoder}: {error}") from None
        except OSError as error:
            raise StorageError(
                f"Cannot download the weights of {architecture.encoder} ({format_error(error)}). "
                "Offline, fine-tune with `--init bundled` or set `pretrained: false`."
            ) from None

    def build_sampler(self, plots: list[CrownPlot]) -> CrownBatchSampler:
        return CrownBatchSampler(plots, self.controls, self._options)

    def compute_loss(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return compute_energy_loss(logits, target, weight)

    def predict_plots(self, predictor: Predictor, plots: Sequence[CrownPlot]) -> list[CrownArrays]:
        return predict_crowns(predictor, plots, self._options.compute.thread_count)

    def calibrate_threshold(
        self, plots: Sequence[CrownPlot], predictions: list[CrownArrays], card: ModelCard
    ) -> ModelCard:
        return calibrate_confidence(plots, predictions, card, self._options.merge_touching)

    def score_predictions(
        self, plots: Sequence[CrownPlot], predictions: list[CrownArrays], card: ModelCard
    ) -> Scores:
        return score_plots(plots, filter_outlines(predictions, card), self._options.merge_touching)

    def draw_predictions(
        self, plots: Sequence[CrownPlot], predictions: list[CrownArrays], card: ModelCard
    ) -> bytes:
        outlines = filter_outlines(predictions, card)
        return draw_examples(plots, [plot.crowns for plot in plots], outlines)

    def describe_data(self, plots: Sequence[CrownPlot]) -> str:
        crown_count = sum(len(plot.crowns) for plot in plots)
        return (
            f"{crown_count} outlines in {len(plots)} plots, and {len(self.controls)} control plots."
        )

    @property
    def card_fields(self) -> dict[str, Any]:
        return {"min_area_m2": self._options.min_area_m2}
