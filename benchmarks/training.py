"""End-to-end training, against a plain DataLoader loop with the same step count."""

import json
from collections.abc import Iterator
from pathlib import Path

import treecensus
from benchmarks.inputs import get_dataset_settings
from benchmarks.table import ResultRow, format_goal
from benchmarks.timing import time_command

_STEPS, _TARGET_SPEEDUP, _IOU_TOLERANCE = 600, 2, 0.01


def benchmark_training(directory: Path) -> Iterator[ResultRow]:
    """Time training at the default validation interval; `val` only scores the final models."""
    settings = {"steps": _STEPS, "validations": 2, "split": {"block_m": 500, "test": 0}}
    config = directory / "config.yaml"
    config.write_text(json.dumps(settings | get_dataset_settings("naip-canopy/train"), default=str))
    models = [directory / f"{name}.safetensors" for name in ("treecensus", "baseline", "best")]
    flags = "--config", config, "--out", models[0], "--device", "cpu"
    cost = time_command("treecensus", "train", "tree-cover", *flags)
    baseline_cost = time_command("benchmarks.baseline_training", config, models[1])
    tuned_cost = time_command("benchmarks.baseline_training", config, models[2], "--best")
    val = get_dataset_settings("naip-canopy/val")
    ious = [treecensus.evaluate("tree-cover", model=model, **val)["iou"] for model in models]
    goal = (
        _TARGET_SPEEDUP
        if ious[0] >= ious[1] - _IOU_TOLERANCE
        else format_goal("the same IoU", False)
    )
    accuracy = "IoU {:.3f}; baseline {:.3f} and {:.3f}".format(*ious)
    workload = f"Training tree cover, {_STEPS} steps"
    yield ResultRow(workload, cost, "a DataLoader loop", baseline_cost, tuned_cost, goal, accuracy)
