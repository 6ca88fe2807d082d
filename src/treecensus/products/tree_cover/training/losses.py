"""The tree-cover loss, and the gaps between crowns that it weights."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from treecensus.training.losses import compute_focal_tversky

_MAX_DILATION_PX = 4


def find_crown_gaps(tree_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the background pixels where two crowns would overlap if scaled by 1.5.

    Each crown is dilated by half its equivalent radius, up to `_MAX_DILATION_PX`; without that cap,
    whole fields between woods would count as gaps.
    """
    labels, count = ndimage.label(tree_mask)
    radii_px = np.sqrt(np.bincount(labels.ravel()) / np.pi)
    dilation_px = (radii_px / 2).round().clip(1, _MAX_DILATION_PX).astype(np.uint8)
    dilation_px = dilation_px[labels] * tree_mask
    # Dilate labels in ascending and descending order, to get each pixel's highest and lowest.
    label_pair = np.array([labels, (count + 1 - labels) * tree_mask])
    dilated_labels = np.zeros_like(label_pair)
    for remaining_px in range(_MAX_DILATION_PX, 0, -1):
        dilated_labels = np.maximum(dilated_labels, label_pair * (dilation_px == remaining_px))
        # Alternating cross and square structuring elements approximates a disc.
        structure = ndimage.generate_binary_structure(2, 2 - remaining_px % 2)
        dilated_labels = ndimage.maximum_filter(dilated_labels, footprint=structure[None])
    gap_mask: NDArray[np.bool_] = (dilated_labels.sum(axis=0) > count + 1) & ~tree_mask
    return gap_mask


def compute_cover_loss(logits: Tensor, target: Tensor, weight: Tensor, alpha: float) -> Tensor:
    """Return the focal Tversky loss plus cross-entropy, both weighted per pixel by `weight`."""
    tversky = compute_focal_tversky(logits.sigmoid(), target, alpha, 1 - alpha, weight=weight)
    cross_entropy = binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    return tversky[0] + cross_entropy / weight.sum().clamp(min=1)
