"""The product-specific part of training: data, loss and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from treecensus.models.architectures import BaseArchitecture
from treecensus.models.card import ModelCard
from treecensus.models.network import SegmentationNetwork
from treecensus.models.predictor import Predictor
from treecensus.sources.input_spec import InputSpec
from treecensus.training.config import EvaluationConfig, TrainingConfig
from treecensus.training.datasets import BasePlot

Scores = dict[str, float | None]


class TrainingTask[T: TrainingConfig, E: EvaluationConfig, S: BasePlot, F](ABC):
    """Data, loss and metrics of one training run; `initial_card` is the model to fine-tune.

    `F` is the model's prediction for one plot, before thresholding.
    """

    # Name and title of the metric that checkpoint selection minimises.
    checkpoint_metric: ClassVar[tuple[str, str]]
    # Errors can cancel in a total, so a checkpoint must also be within this of the best IoU.
    # None for a task whose scores have no `iou`.
    iou_tolerance: ClassVar[float | None] = None
    plots: list[S]
    # Plots without labelled objects, used for training only.
    controls: list[S]
    input_spec: InputSpec

    @abstractmethod
    def __init__(
        self, options: T, input_spec: InputSpec, initial_card: ModelCard | None
    ) -> None: ...

    @classmethod
    @abstractmethod
    def evaluate_model(
        cls, options: E, card: ModelCard, load_predictor: Callable[[], Predictor]
    ) -> Scores:
        """Score a model against labels, without training."""

    @abstractmethod
    def build_model(self, plots: list[S]) -> tuple[BaseArchitecture, SegmentationNetwork]:
        """Return the architecture and an untrained network for `plots`."""

    @abstractmethod
    def build_sampler(self, plots: list[S]) -> Callable[[int], list[Tensor]]:
        """Return a function from step to batch: uint8 images, then the `compute_loss` targets."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def predict_plots(self, predictor: Predictor, plots: Sequence[S]) -> list[F]: ...

    def calibrate_threshold(
        self, plots: Sequence[S], predictions: list[F], card: ModelCard
    ) -> ModelCard:
        """Return `card` with the threshold at which the predicted total matches the labels."""
        return card

    @abstractmethod
    def score_predictions(
        self, plots: Sequence[S], predictions: list[F], card: ModelCard
    ) -> Scores: ...

    @abstractmethod
    def draw_predictions(self, plots: Sequence[S], predictions: list[F], card: ModelCard) -> bytes:
        """Return a PNG of `predictions` overlaid with the labels."""

    @abstractmethod
    def describe_data(self, plots: Sequence[S]) -> str:
        """Return a one-sentence default for the model card's `training_data`."""

    @property
    def score_titles(self) -> dict[str, str]:
        """The titles of the scores that select the checkpoint, by score name."""
        name, title = self.checkpoint_metric
        return {name: title} if self.iou_tolerance is None else {"iou": "IoU", name: title}

    @property
    def card_fields(self) -> dict[str, Any]:
        """Task-specific fields to set on the model card."""
        return {}


AnyTrainingTask = TrainingTask[Any, Any, Any, Any]
