"""Training task for tree cover at 1 m, from outlines or canopy heights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from treecensus.errors import InputError
from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.mask_grid import to_fine_grid, to_fine_window
from treecensus.io.raster.reader import RasterPool, read_warped
from treecensus.models.architectures import BaseArchitecture, CoverArchitecture, CoverDesign
from treecensus.models.card import ModelCard, PixelEncoding
from treecensus.models.network import SegmentationNetwork
from treecensus.models.predictor import Predictor
from treecensus.models.registry import build_network, get_presets, parse_architecture
from treecensus.models.windows import plan_windows
from treecensus.products.tree_cover.metrics import (
    CoverHistogram,
    build_cover_histogram,
    find_unbiased_threshold,
    score_cover,
)
from treecensus.products.tree_cover.probability import stream_cover
from treecensus.products.tree_cover.training.config import (
    CoverEvaluationConfig,
    CoverTrainingConfig,
)
from treecensus.products.tree_cover.training.datasets import CoverPlot, load_cover_plots
from treecensus.products.tree_cover.training.losses import compute_cover_loss
from treecensus.products.tree_cover.training.sampler import CoverBatchSampler
from treecensus.sources.compositing import compute_footprint
from treecensus.sources.files.scenes import read_scenes
from treecensus.sources.headers import RasterHeader
from treecensus.sources.input_spec import InputSpec, normalize_band_name
from treecensus.sources.radiometry import check_value_encoding, detect_value_encoding
from treecensus.training.datasets import compute_band_statistics, load_scenes
from treecensus.training.figures import draw_examples
from treecensus.training.task import Scores, TrainingTask
from treecensus.typing import ByteArray

_VALUE_DESCRIPTIONS = {
    "bytes": "8-bit imagery",
    "reflectance": "satellite reflectance",
    "scaled": "imagery",
}
_MIN_PLOT_COUNT = 10
# Imagery up to this factor coarser than the default is resampled; PlanetScope is 3 to 4 m.
_MAX_RESAMPLING_RATIO = 1.4


class TreeCoverTask(TrainingTask[CoverTrainingConfig, CoverEvaluationConfig, CoverPlot, ByteArray]):
    checkpoint_metric = ("cover_rmse", "cover RMSE in points")
    iou_tolerance = 0.002

    def __init__(
        self, options: CoverTrainingConfig, input_spec: InputSpec, initial_card: ModelCard | None
    ) -> None:
        if initial_card and not isinstance(initial_card.architecture, CoverArchitecture):
            raise InputError("An ensemble cannot be fine-tuned. Fine-tune each of its two models.")
        if initial_card is None:
            band_names = options.use_bands or input_spec.bands
            bands = tuple(normalize_band_name(name) or name for name in band_names)
            pixel_m = options.pixel_m or _choose_pixel_size(options, bands, input_spec.pixel_m)
            input_spec = InputSpec(bands, pixel_m)
        self._options, self.input_spec, self.controls = options, input_spec, []
        self.plots = load_cover_plots(options, input_spec, _MIN_PLOT_COUNT)
        if not any((plot.truth == 0).any() for plot in self.plots):
            raise InputError(
                "All labelled pixels are tree. Training also requires non-tree pixels."
            )

    @classmethod
    def evaluate_model(
        cls,
        options: CoverEvaluationConfig,
        card: ModelCard,
        load_predictor: Callable[[], Predictor],
    ) -> Scores:
        plots = load_cover_plots(options, InputSpec(card.bands, card.pixel_m))
        if options.mask:
            predictions = _read_masks(options.mask, plots)
        else:
            check_value_encoding(card, _detect_pixel_encoding(plots))
            predictions = _predict_cover(load_predictor(), plots, options.compute.thread_count)
        scores = score_cover(_build_histograms(plots, predictions), card.threshold_pct)
        if not scores["plots"]:
            raise InputError(
                f"{options.mask or options.imagery} has no observed pixels in any plot."
            )
        return scores

    def build_model(self, plots: list[CoverPlot]) -> tuple[BaseArchitecture, SegmentationNetwork]:
        design = self._options.network or get_presets(CoverDesign)["subpixel"]
        upscale = round(self.input_spec.pixel_m)
        architecture = parse_architecture(
            dict(design, upscale=upscale, **compute_band_statistics(plots))
        )
        return architecture, build_network(architecture, len(self.input_spec.bands))

    def build_sampler(self, plots: list[CoverPlot]) -> CoverBatchSampler:
        return CoverBatchSampler(plots, self._options)

    def compute_loss(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return compute_cover_loss(logits, target, weight, self._options.tversky_alpha)

    def predict_plots(self, predictor: Predictor, plots: Sequence[CoverPlot]) -> list[ByteArray]:
        return _predict_cover(predictor, plots, self._options.compute.thread_count)

    def calibrate_threshold(
        self, plots: Sequence[CoverPlot], predictions: list[ByteArray], card: ModelCard
    ) -> ModelCard:
        threshold = find_unbiased_threshold(_build_histograms(plots, predictions)) / 100
        return card.model_copy(update={"min_confidence": threshold})

    def score_predictions(
        self, plots: Sequence[CoverPlot], predictions: list[ByteArray], card: ModelCard
    ) -> Scores:
        return score_cover(_build_histograms(plots, predictions), card.threshold_pct)

    def draw_predictions(
        self, plots: Sequence[CoverPlot], predictions: list[ByteArray], card: ModelCard
    ) -> bytes:
        masks = [
            (prediction >= card.threshold_pct) & (prediction != UNOBSERVED)
            for prediction in predictions
        ]
        return draw_examples(plots, [plot.truth == 1 for plot in plots], masks)

    def describe_data(self, plots: Sequence[CoverPlot]) -> str:
        options = self._options
        area_ha = sum(plot.labelled_m2 for plot in plots) / 1e4
        height_source = f"canopy heights of {options.min_height_m:g} m or more"
        return (
            f"{area_ha:,.0f} ha of {_VALUE_DESCRIPTIONS[_detect_pixel_encoding(plots)]} at "
            f"{self.input_spec.pixel_m:g} m in {len(plots)} plots, with trees taken from "
            f"{height_source if options.chm else 'outlines'}."
        )

    @property
    def card_fields(self) -> dict[str, Any]:
        """The pixel encoding, and empty `limits`: a fine-tuned model does not inherit them."""
        return {"values": _detect_pixel_encoding(self.plots), "limits": ""}


def _choose_pixel_size(
    options: CoverTrainingConfig, bands: tuple[str, ...], default_m: float
) -> float:
    """Return `default_m`, unless the median scene is `_MAX_RESAMPLING_RATIO` times coarser."""
    scenes = load_scenes(options, InputSpec(bands, np.nan))  # NaN disables the pixel size check
    sizes_m = [max(scene.lattice.measure_pixel_size_m(scene.extent)) for scene in scenes]
    size_m = float(np.median(sizes_m))
    return default_m if size_m < _MAX_RESAMPLING_RATIO * default_m else min(round(size_m), 10)


def _detect_pixel_encoding(plots: Sequence[CoverPlot]) -> PixelEncoding:
    return detect_value_encoding(scene for plot in plots for scene in plot.scenes)


def _build_histograms(
    plots: Sequence[CoverPlot], predictions: list[ByteArray]
) -> list[CoverHistogram]:
    truths = (plot.truth for plot in plots)
    return list(map(build_cover_histogram, truths, predictions, strict=True))


def _predict_cover(
    predictor: Predictor, plots: Sequence[CoverPlot], thread_count: int
) -> list[ByteArray]:
    """Predict the tree probability over each plot's window, with the same predictor as a run."""

    def predict_plot(plot: CoverPlot) -> ByteArray:
        read_bands, grid = partial(plot.read, pool=pool), plot.grid
        region = plot.window.pad(1).polygon & compute_footprint(plot.scenes, grid)
        windows = plan_windows(region & plot.window.polygon, predictor.card, 512)
        plot_window = to_fine_window(plot.window, grid)
        probability_pct = np.full_like(plot.truth, UNOBSERVED)
        stream = stream_cover(predictor, read_bands, grid, region, windows, thread_count)
        for window, values in stream:
            overlap = window.intersect(plot_window)
            probability_pct[overlap.to_slices(plot_window)] = values[overlap.to_slices(window)]
        return probability_pct

    with RasterPool() as pool:
        return [predict_plot(plot) for plot in plots]


def _read_masks(url: str, plots: Sequence[CoverPlot]) -> list[ByteArray]:
    def check_header(href: str, header: RasterHeader) -> dict[str, Any]:
        if len(header.color_interps) != 1 or not np.isin(header.sample, (0, 1, UNOBSERVED)).all():
            raise InputError(
                f"{href} is not a tree mask: expected one band with values 1, 0 and 255 "
                "(unobserved)."
            )
        return {"bands": {}}

    scenes, predictions = read_scenes(url, "tree mask", check_header), []
    with RasterPool() as pool:
        for plot in plots:
            probability_pct = np.full_like(plot.truth, UNOBSERVED)
            window = to_fine_window(plot.window, plot.grid)
            read_window = partial(read_warped, grid=to_fine_grid(plot.grid), window=window)
            for scene in scenes:
                values = pool.apply(scene.address._replace(georeferenced=True), read_window)
                probability_pct[values == 0], probability_pct[values == 1] = 0, 100
            predictions.append(probability_pct)
    return predictions
