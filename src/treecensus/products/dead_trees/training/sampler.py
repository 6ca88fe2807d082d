"""Random patches from the training plots. A batch depends only on the seed and its step."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treecensus.errors import InputError
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.io.raster.reader import RasterPool
from treecensus.products.dead_trees.training.augmentations import CrownAugmenter
from treecensus.products.dead_trees.training.config import CrownTrainingConfig
from treecensus.products.dead_trees.training.datasets import CrownPlot
from treecensus.products.dead_trees.training.losses import compute_edge_distance_px
from treecensus.training.augmentations import CROP_FACTOR, create_generators
from treecensus.training.datasets import map_plots, sample_label_pixels

# Plots are kept in memory, at about 10 bytes per pixel.
MAX_PIXELS = 10**9


class _CrownPlotArrays(NamedTuple):
    image: Tensor
    distance_px: Tensor
    label_mask: Tensor
    # (row, column) of a subsample of the labelled pixels, and of the crown centroids.
    label_pixels: NDArray[np.int64]
    crown_centres: NDArray[np.int64]


class CrownBatchSampler:
    def __init__(
        self, plots: list[CrownPlot], controls: list[CrownPlot], options: CrownTrainingConfig
    ) -> None:
        if (pixel_count := sum(plot.window.pixel_count for plot in plots + controls)) > MAX_PIXELS:
            raise InputError(
                f"The training plots contain {pixel_count:,} pixels; the limit is {MAX_PIXELS:,}."
            )
        self._options = options
        self._crop_radius_px = int(options.patch_px * CROP_FACTOR / 2)
        self._plot_arrays = map_plots(
            self._load_plot, plots + controls, options.compute.thread_count
        )
        share = options.control_share if controls else 0
        areas = [np.array([plot.area.area for plot in group]) for group in (plots, controls)]
        self._probabilities = np.concatenate(
            [(1 - share) * areas[0] / areas[0].sum(), share * areas[1] / areas[1].sum()]
        )

    def __call__(self, step: int) -> list[Tensor]:
        """Return the batch for `step`: uint8 images, distances to crown edges and label masks."""
        options = self._options
        rng, generator = create_generators(options.seed, step)
        augment = CrownAugmenter(
            generator, options.patch_px, options.brown_share, options.bleached_share
        )
        indices = rng.choice(len(self._plot_arrays), options.batch_size, p=self._probabilities)
        patches = [augment(*self._crop_patch(self._plot_arrays[index], rng)) for index in indices]
        image, distance_px, label_mask = map(torch.stack, zip(*patches, strict=True))
        return [image.mul_(255).round_().to(torch.uint8), distance_px, label_mask]

    def _load_plot(self, plot: CrownPlot, pool: RasterPool) -> _CrownPlotArrays:
        window = plot.window.pad(self._crop_radius_px)
        label_mask = rasterize_mask(plot.area, window)
        distance_px = compute_edge_distance_px(plot.crowns, window)
        centroids = (crown.centroid for crown in plot.crowns)
        crown_centres = np.array([(xy.y - window.top, xy.x - window.left) for xy in centroids], int)
        return _CrownPlotArrays(
            torch.from_numpy(plot.read(window, pool)),
            torch.from_numpy(distance_px).half(),
            torch.from_numpy(label_mask),
            sample_label_pixels(label_mask),
            crown_centres,
        )

    def _crop_patch(
        self, arrays: _CrownPlotArrays, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Crop a random patch, near a crown with p=0.5 because crowns are rare."""
        radius, jitter = self._crop_radius_px, self._options.patch_px * 3 // 8
        centre: Any = rng.choice(arrays.label_pixels)
        if len(arrays.crown_centres) and rng.random() < 0.5:
            centre = rng.choice(arrays.crown_centres) + rng.integers(-jitter, jitter, 2)
        shape = np.array(arrays.label_mask.shape)
        inset = np.minimum(radius + jitter, shape // 2)
        row, column = np.clip(centre, inset, shape - inset)
        rows, columns = slice(row - radius, row + radius), slice(column - radius, column + radius)
        return (
            arrays.image[:, rows, columns] / 255,
            arrays.distance_px[rows, columns].float(),
            arrays.label_mask[rows, columns].float(),
        )
