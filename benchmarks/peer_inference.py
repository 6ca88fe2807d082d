"""Baseline command: the bundled dead-tree network, run by a third-party library."""

import argparse
import os
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks.baseline_networks import load_dead_trees_network, optimize_network


class DeadCrownModel(torch.nn.Module):
    """Per-pixel dead-crown probability; with `network` None, a zero-cost stub."""

    def __init__(self, network: torch.nn.Module | None) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        image = image.to(torch.uint8)
        return self.network(image)[:, :1].sigmoid() if self.network else image[:, :1] / 255


def run_geoai(model: DeadCrownModel, imagery: Path, output_path: Path, is_best: bool) -> None:
    from geoai.inference import predict_geotiff

    tuned_options = {
        "tile_size": 1024,
        "batch_size": 1,
        "postprocess_fn": lambda probability: probability > 0.5,
        "output_dtype": "uint8",
        "output_nodata": 255,
        "compress": "zstd",
    }
    settings = {"preprocess_fn": np.asarray, "device": "cpu", **(tuned_options if is_best else {})}
    predict_geotiff(model, str(imagery), str(output_path), **settings)


def run_geo_inference(
    model: DeadCrownModel, imagery: Path, output_path: Path, is_best: bool
) -> None:
    from geo_inference.geo_inference import GeoInference

    # geo-inference loads only TorchScript, which recent torch versions cannot write or read.
    with mock.patch("torch.jit.load", return_value=model, create=True):
        settings = {"device": "cpu", "num_classes": 1, "prediction_threshold": 0.5}
        peer = GeoInference(str(imagery), str(output_path.parent), **settings)
    cores = len(os.sched_getaffinity(0))
    if is_best:
        torch.set_num_threads(1)
    # geo-inference defaults to one worker fewer than the core count.
    name = peer(str(imagery), workers=cores if is_best else max(cores - 1, 1))
    (output_path.parent / name).replace(output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("geoai", "geo_inference"))
    for name in ("imagery", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--best",
        action="store_true",
        help="use treecensus's inference settings, and the peer library's fastest options",
    )
    parser.add_argument(
        "--no-network",
        action="store_true",
        help="skip the neural network, to measure the peer library's memory overhead",
    )
    arguments, network = parser.parse_args(), load_dead_trees_network()
    network = optimize_network(network) if arguments.best else network
    model = DeadCrownModel(None if arguments.no_network else network)
    run_peer = run_geoai if arguments.peer == "geoai" else run_geo_inference
    run_peer(model, arguments.imagery, arguments.out, arguments.best)


if __name__ == "__main__":
    main()
