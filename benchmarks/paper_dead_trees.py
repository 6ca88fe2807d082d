"""Baseline command: the dead-tree method of Cheng et al. 2024.

An EfficientNetV2-S UNet runs in fp32 on 256 px patches at stride 236, and scikit-image extracts the
crowns of each whole image. The paper's weights are unpublished and do not affect timing, so the
network is untrained. Its output would give the watershed an unrealistic workload, so the watershed
uses saved energy levels of the same image instead.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
import torch

from benchmarks.baseline_crowns import find_crowns
from benchmarks.baseline_networks import compute_logits, optimize_network
from treecensus.models.registry import UNET_PRESETS
from treecensus.models.unet import UNet

_EDGE_PX, _BATCH_PIXELS = 10, 8 * 256**2


def predict_levels(
    network: Callable, image: np.ndarray, patch_shape: tuple[int, int] = (256, 256)
) -> np.ndarray:
    """Predict the energy levels of `image`, with a `network` that takes uint8 batches."""
    (height, width), (stride_y, stride_x) = image.shape[1:], np.subtract(patch_shape, 2 * _EDGE_PX)
    padded = np.pad(image, ((0, 0), (_EDGE_PX, patch_shape[0]), (_EDGE_PX, patch_shape[1])))
    levels = np.zeros(padded.shape[1:], np.uint8)
    corners = list(product(range(0, height, stride_y), range(0, width, stride_x)))
    batch_size = max(_BATCH_PIXELS // np.prod(patch_shape), 1)
    for start in range(0, len(corners), batch_size):
        batch_corners = corners[start : start + batch_size]
        batch = np.stack(
            [padded[:, y : y + patch_shape[0], x : x + patch_shape[1]] for y, x in batch_corners]
        )
        with torch.inference_mode():
            predictions = (
                (network(torch.from_numpy(batch)) > 0).cumprod(1, dtype=torch.uint8).sum(1)
            )
        for (y, x), prediction in zip(batch_corners, predictions.numpy(), strict=True):
            levels[y : y + stride_y, x : x + stride_x] = prediction[
                _EDGE_PX:-_EDGE_PX, _EDGE_PX:-_EDGE_PX
            ]
    return levels[:height, :width]


def _fit_patch_size(side_px: int) -> int:
    """Return the patch size, at most 768 px, that minimizes padding for `side_px`."""
    count = -(-side_px // (768 - 2 * _EDGE_PX))
    return -(-(-(-side_px // count) + 2 * _EDGE_PX) // 32) * 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("imagery", "levels", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--best",
        action="store_true",
        help="use treecensus's inference settings, and patches sized to the image",
    )
    arguments = parser.parse_args()
    network = UNet(UNET_PRESETS["efficientunet-v2s"], 4).eval()
    forward = partial(compute_logits, optimize_network(network) if arguments.best else network)
    tables = []
    for path in sorted(arguments.imagery.iterdir()):
        with rasterio.open(path) as dataset:
            image, georef = dataset.read(), (dataset.transform, dataset.crs)
        patch = tuple(map(_fit_patch_size, image.shape[1:])) if arguments.best else (256, 256)
        predict_levels(lambda batch: forward(batch / 255), image, patch)
        tables.append(find_crowns(np.load(arguments.levels / f"{path.stem}.npy"), image, *georef))
    pd.concat(tables).to_file(arguments.out)


if __name__ == "__main__":
    main()
