"""Baseline command: training the tree-cover network in a plain DataLoader loop.

Plots, augmentation, network, loss and schedule are treecensus's, so only the loop differs.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from treecensus.config import load_config
from treecensus.models.devices import select_precision
from treecensus.models.predictor import Predictor
from treecensus.models.serialization import dump_model
from treecensus.products.tree_cover.training.config import CoverTrainingConfig
from treecensus.products.tree_cover.training.sampler import CoverBatchSampler
from treecensus.products.tree_cover.training.task import TreeCoverTask
from treecensus.runtime import configure_allocator
from treecensus.sources.input_spec import InputSpec
from treecensus.training.loop import build_untrained_model
from treecensus.training.splits import split_plots


class PatchDataset(Dataset):
    def __init__(self, plots: list, options: CoverTrainingConfig) -> None:
        self._count = options.steps * options.batch_size
        self._sampler = CoverBatchSampler(plots, options.model_copy(update={"batch_size": 1}))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        return [part[0] for part in self._sampler(index)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("config", "out"):
        parser.add_argument(name)
    parser.add_argument("--best", action="store_true", help="half precision and channels-last")
    arguments = parser.parse_args()
    options = load_config(CoverTrainingConfig, arguments.config, {"out": arguments.out})
    task = TreeCoverTask(options, InputSpec(("red", "green", "blue", "nir"), 3.0), None)
    splits = split_plots(task.plots, options.split, options.seed)
    torch.manual_seed(options.seed)
    card, network = build_untrained_model("tree-cover", task, splits)
    dtype = select_precision("auto" if arguments.best else "fp32", torch.device("cpu"))
    if arguments.best:
        configure_allocator()
        network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(
        network.parameters(), options.peak_learning_rate, weight_decay=options.weight_decay
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, options.peak_learning_rate, options.steps, pct_start=0.03, cycle_momentum=False
    )
    for image, *targets in DataLoader(PatchDataset(splits.train, options), options.batch_size):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            inputs = network.scaling(image)
            layout = torch.channels_last if arguments.best else torch.contiguous_format
            logits = network.compute_logits(inputs.contiguous(memory_format=layout))
        optimizer.zero_grad()
        task.compute_loss(logits, *targets).backward()
        optimizer.step()
        schedule.step()
    plots = splits.train + splits.validation
    predictions = task.predict_plots(Predictor(card, network, "cpu", "fp32"), plots)
    Path(arguments.out).write_bytes(
        dump_model(task.calibrate_threshold(plots, predictions, card), network)
    )


if __name__ == "__main__":
    main()
