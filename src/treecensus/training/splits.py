"""Spatial splitting of plots, so that scores measure generalisation to unseen areas."""

import math
import random
from collections import defaultdict
from typing import NamedTuple

from treecensus.errors import InputError
from treecensus.training.config import SplitConfig
from treecensus.training.datasets import BasePlot


class DatasetSplits[S: BasePlot](NamedTuple):
    train: list[S]
    validation: list[S]
    test: list[S]


def split_plots[S: BasePlot](plots: list[S], split: SplitConfig, seed: int) -> DatasetSplits[S]:
    """Split `plots` by block, halving `split.block_m` until there are enough blocks."""
    min_blocks = min(math.ceil(1 / split.validation), len(plots))
    block_m = split.block_m
    while len(blocks := _group_by_block(plots, block_m)) < min_blocks and block_m > 10:
        block_m /= 2
    random.Random(seed).shuffle(blocks)
    # Each split first gets one block with positives, which training and scoring require.
    positive_blocks = [block for block in blocks if any(plot.has_positives for plot in block)]
    if len(positive_blocks) < 2:
        raise InputError(
            "Training needs labelled crowns in at least two separate areas of the imagery, one "
            f"for training and one for validation; got {len(positive_blocks)}."
        )
    initial_blocks = positive_blocks[: 3 if split.test else 2]
    splits = DatasetSplits(
        *(list(initial_blocks[index]) if index < len(initial_blocks) else [] for index in range(3))
    )
    for block in blocks:
        if not any(block is initial_block for initial_block in initial_blocks):
            shares = ((splits.validation, split.validation), (splits.test, split.test))
            underfilled_splits = (
                subset
                for subset, share in shares
                if len(subset) + len(block) / 2 < share * len(plots)
            )
            next(underfilled_splits, splits.train).extend(block)
    return splits


def _group_by_block[S: BasePlot](plots: list[S], block_m: float) -> list[list[S]]:
    blocks = defaultdict(list)
    for plot in plots:
        centroid = plot.grid.to_map(plot.area.centroid)
        blocks[plot.grid.crs, centroid.x // block_m, centroid.y // block_m].append(plot)
    return [blocks[key] for key in sorted(blocks)]
