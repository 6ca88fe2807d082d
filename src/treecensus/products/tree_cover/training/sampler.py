"""Random patches of tree-cover plots. A batch depends only on the seed and its step."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from treecensus.geo.codes import UNOBSERVED
from treecensus.geo.grid.mask_grid import to_fine_grid, to_fine_window
from treecensus.io.raster.reader import RasterPool
from treecensus.products.tree_cover.training.config import CoverTrainingConfig
from treecensus.products.tree_cover.training.datasets import CoverPlot
from treecensus.products.tree_cover.training.losses import find_crown_gaps
from treecensus.sources.compositing import build_composite
from treecensus.training.augmentations import CROP_FACTOR, RandomTransform, create_generators
from treecensus.training.datasets import map_plots, sample_label_pixels


class _CoverPlotArrays(NamedTuple):
    """`layers` at 1 m: the bands, the observed mask, the tree mask and the loss weight."""

    layers: Tensor
    # (row, column) of a subsample of the labelled pixels, at imagery resolution.
    label_pixels: NDArray[np.int64]
    # Crop offsets must be multiples of this many metres to stay aligned with source pixels.
    stride_m: int


class CoverBatchSampler:
    """Transforms patches at 1 m before downsampling, so fine imagery yields new coarse pixels."""

    def __init__(self, plots: list[CoverPlot], options: CoverTrainingConfig) -> None:
        self._options, self._upscale = options, round(plots[0].grid.pixel_m)
        self._crop_radius_px = int(options.patch_px * CROP_FACTOR / 2)
        self._plot_arrays = map_plots(self._load_plot, plots, options.compute.thread_count)
        areas = np.array([plot.labelled_m2 for plot in plots])
        self._probabilities = areas / areas.sum()

    def __call__(self, step: int) -> list[Tensor]:
        """Return the batch for `step`: uint8 images, and tree fractions and loss weights at 1 m."""
        options, upscale = self._options, self._upscale
        rng, generator = create_generators(options.seed, step)
        transform = RandomTransform(generator, options.patch_px * upscale)
        plot_indices = rng.choice(len(self._plot_arrays), options.batch_size, p=self._probabilities)
        layers = torch.empty(
            len(plot_indices), len(self._plot_arrays[0].layers), *[transform.size_px] * 2
        )
        for patch, index in zip(layers, plot_indices, strict=True):
            crop = self._crop_patch(self._plot_arrays[index], rng)
            patch.copy_(transform.apply_geometric(crop, rng.random() < options.upright_share)[0])
        coarse_layers = avg_pool2d(layers[:, :-2], upscale)
        image = coarse_layers[:, :-1] / coarse_layers[:, -1:].clamp(min=1e-3)
        is_observed = coarse_layers[:, -1:] >= 0.5
        image = torch.stack([_jitter_colours(patch, transform) for patch in image])
        # Labels extend to the edge of the imagery, which may fall in an unobserved coarse pixel.
        near_observed = interpolate(max_pool2d(is_observed.float(), 3, 1, 1), scale_factor=upscale)
        tree_fraction, weight = layers[:, -2:-1], layers[:, -1:]
        gap_factor = 1 + (options.gap_weight - 1) * (weight - 1).clamp(min=0)
        weight = gap_factor * (weight > 0.9) * near_observed
        return [(image.round().clamp(1, 255) * is_observed).to(torch.uint8), tree_fraction, weight]

    def _load_plot(self, plot: CoverPlot, pool: RasterPool) -> _CoverPlotArrays:
        upscale, window = self._upscale, plot.window.pad(self._crop_radius_px + 1)
        is_fine = all(
            max(scene.lattice.measure_pixel_size_m(scene.extent)) < 1.01 for scene in plot.scenes
        )
        if is_fine:
            source = build_composite(plot.scenes, to_fine_grid(plot.grid), pool)
            bands = source.read(to_fine_window(window, plot.grid)).bands
        else:
            bands = plot.read(window, pool).repeat(upscale, 1).repeat(upscale, 2)
        truth = np.pad(plot.truth, (self._crop_radius_px + 1) * upscale, constant_values=UNOBSERVED)
        weight = (truth != UNOBSERVED) * (1 + find_crown_gaps(truth == 1))
        label_layers = np.array([bands[0] > 0, truth == 1, weight], np.uint8)
        label_pixels = sample_label_pixels(weight) // upscale
        layers = torch.from_numpy(np.concatenate([bands, label_layers]))
        return _CoverPlotArrays(layers, label_pixels, 1 if is_fine else upscale)

    def _crop_patch(self, arrays: _CoverPlotArrays, rng: np.random.Generator) -> Tensor:
        """Crop around a labelled pixel, shifted to keep most of the patch inside the plot."""
        radius, upscale = self._crop_radius_px, self._upscale
        shape = np.array(arrays.layers.shape[1:]) // upscale
        inset = np.minimum(radius + 1 + self._options.patch_px // 3, shape // 2)
        centre = rng.choice(arrays.label_pixels)
        corner = (np.clip(centre, inset, shape - inset) - radius) * upscale
        top, left = corner + rng.choice(range(0, upscale, arrays.stride_m), 2)
        size = 2 * radius * upscale
        return arrays.layers[:, top : top + size, left : left + size]


def _jitter_colours(image: Tensor, transform: RandomTransform) -> Tensor:
    """Simulate different illumination, haze, sensor sharpness and noise."""
    band_count = len(image)
    mean = image.sum((1, 2), keepdim=True) / (image[0] > 0).sum().clamp(min=1)
    if transform.draw_bool(0.4):
        valid_fraction = avg_pool2d((image[:1] > 0).float(), 3, 1, 1).clamp(min=1e-3)
        blurred = avg_pool2d(image, 3, 1, 1) / valid_fraction
        image = image.lerp(blurred, transform.draw_float(-0.6, 0.6))
    if transform.draw_bool(0.8):
        draw = transform.draw_uniform
        contrast = (draw(-0.3, 0.3) + draw(-0.08, 0.08, band_count)).exp()
        gain = (draw(-0.2, 0.2) + draw(-0.07, 0.07, band_count)).exp()
        image = ((image - mean) * contrast + mean) * gain
    if transform.draw_bool(0.2):
        noise = torch.randn(image.shape, generator=transform.generator)
        image = image + noise * transform.draw_float(0, 1.5)
    return image
