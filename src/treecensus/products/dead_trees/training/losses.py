"""The loss over ordinal energy levels, and its targets."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.windows import PixelWindow
from treecensus.training.losses import compute_focal_tversky


def compute_edge_distance_px(
    crowns: NDArray[np.object_], window: PixelWindow
) -> NDArray[np.float32]:
    """Return each pixel's distance to the edge of its crown; the maximum where crowns overlap."""
    distance = np.zeros(window.shape, np.float32)
    for crown in crowns:
        crown_window = PixelWindow.from_bounds(crown.bounds).pad(1).intersect(window.pad(32))
        if (overlap := crown_window.intersect(window)).pixel_count:
            crown_mask = np.pad(rasterize_mask(crown, crown_window), 1)
            crown_distance = ndimage.distance_transform_edt(crown_mask)
            target = distance[overlap.to_slices(window)]
            np.maximum(target, crown_distance[overlap.to_slices(crown_window.pad(1))], out=target)
    return distance


def build_ordinal_targets(distance_px: Tensor, level_count: int) -> Tensor:
    """Return targets whose channel k is 1 where the level, ceil(`distance_px`), exceeds k."""
    # A resampled distance falls from 1 to 0 across the crown edge, so the edge is at 0.5.
    thresholds = torch.arange(level_count, device=distance_px.device).float().clamp(min=0.5)
    return (distance_px[:, None] > thresholds[:, None, None]).float()


def compute_energy_loss(logits: Tensor, distance_px: Tensor, label_mask: Tensor) -> Tensor:
    """Return the focal Tversky loss on labelled pixels, half on the outline, half on all levels.

    A cross-entropy term is added to the paper's loss: Tversky alone has no gradient in a batch
    without crowns, and pushes every confidence to 0 or 1.
    """
    target = build_ordinal_targets(distance_px, logits.shape[1])
    weight = (label_mask > 0.5).float()[:, None]
    level_losses = compute_focal_tversky(logits.sigmoid(), target, weight=weight)
    cross_entropy = binary_cross_entropy_with_logits(logits, target, weight)
    return (level_losses[0] + level_losses.mean()) / 2 + 4 * cross_entropy
