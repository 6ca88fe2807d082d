"""Baseline command: the tree-cover method of Reiner et al. 2023.

Bilinear x3 upsampling, per-patch z-scores, the attention UNet in fp32, and the maximum over
overlaps. The paper's weights are unpublished and do not affect timing, so it is untrained.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import torch
from rasterio.enums import Resampling

from benchmarks.baseline_networks import compute_logits, optimize_network
from treecensus.models.architectures import CoverArchitecture, CoverDesign
from treecensus.models.attention_unet import AttentionUNet
from treecensus.models.registry import get_presets

# The smallest overlap in any version of the authors' code, and therefore the fastest.
_OVERLAP_PX = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("imagery", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--best",
        action="store_true",
        help="use treecensus's inference settings, and larger patches",
    )
    arguments = parser.parse_args()
    design = get_presets(CoverDesign)["attention-unet"].model_dump()
    architecture = CoverArchitecture(**design, upscale=1, means=(0,) * 3, deviations=(1,) * 3)
    network, patch_px, batch_size = AttentionUNet(architecture).eval(), 256, 4
    with rasterio.open(arguments.imagery) as dataset:
        side_px = 3 * dataset.width
        image = dataset.read(out_shape=(4, side_px, side_px), resampling=Resampling.bilinear)
        profile = dataset.profile | {"transform": dataset.transform * rasterio.Affine.scale(1 / 3)}
    if arguments.best:
        network, patch_px, batch_size = optimize_network(network), 512 + _OVERLAP_PX, 1
    starts = sorted({*range(0, side_px - patch_px, patch_px - _OVERLAP_PX), side_px - patch_px})
    windows = [np.s_[y : y + patch_px, x : x + patch_px] for y, x in product(starts, repeat=2)]
    probability = np.zeros((side_px, side_px), np.float32)
    for start in range(0, len(windows), batch_size):
        batch_windows = windows[start : start + batch_size]
        batch = torch.from_numpy(np.stack([image[:, *window] for window in batch_windows])).float()
        batch = (batch - batch.mean((2, 3), True)) / (batch.std((2, 3), keepdim=True) + 1e-8)
        with torch.inference_mode():
            predictions = compute_logits(network, batch).sigmoid()[:, 0].numpy()
        for window, patch in zip(batch_windows, predictions, strict=True):
            np.maximum(probability[window], patch, out=probability[window])
    profile |= {"width": side_px, "height": side_px, "count": 1}
    with rasterio.open(arguments.out, "w", **profile) as dataset:
        dataset.write((probability > 0.5).astype(np.uint8), 1)


if __name__ == "__main__":
    main()
