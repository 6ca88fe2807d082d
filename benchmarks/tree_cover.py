"""End-to-end tree-cover runs, from a 3 m file to a 1 m mask, against the paper's method."""

from collections.abc import Iterator
from pathlib import Path

import treecensus
from benchmarks.inputs import get_dataset_settings, write_cover_scene
from benchmarks.runs import run_and_export
from benchmarks.table import ResultRow
from benchmarks.timing import time_command


def benchmark_default_size(directory: Path) -> Iterator[ResultRow]:
    val = get_dataset_settings("naip-canopy/val")
    iou, fp32_iou = (
        treecensus.evaluate("tree-cover", compute={"precision": precision}, **val)["iou"]
        for precision in ("auto", "fp32")
    )
    accuracy = f"IoU {iou:.3f} on the source scenes; {fp32_iou:.3f} in fp32"
    yield _compare_with_paper(directory, 1536)._replace(accuracy=accuracy)


def benchmark_other_sizes(directory: Path) -> Iterator[ResultRow]:
    yield _compare_with_paper(directory, 1024)
    yield _time_treecensus(directory, 4096)


def _time_treecensus(directory: Path, side_px: int) -> ResultRow:
    scene = write_cover_scene(directory / f"in-{side_px}", side_px)
    cost = run_and_export("tree-cover", scene, "tree-mask", directory / f"{side_px}.tif")
    return ResultRow(f"Tree cover, {9e-6 * side_px**2:.0f} Mpx at 1 m", cost)


def _compare_with_paper(directory: Path, side_px: int) -> ResultRow:
    _time_treecensus(directory, 128)  # compiles numba
    row = _time_treecensus(directory, side_px)
    command = (
        "benchmarks.paper_tree_cover",
        directory / f"in-{side_px}/a.tif",
        directory / "baseline.tif",
    )
    return ResultRow(
        *row[:2], "the paper's method", time_command(*command), time_command(*command, "--best"), 30
    )
