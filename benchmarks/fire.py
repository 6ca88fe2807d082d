"""Time the paper's full analysis on a synthetic stand, and g(r) simulations against spatstat.

The simulations need Rscript with spatstat (Debian's r-cran-spatstat).
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import process_time

import numpy as np
import pandas as pd

from benchmarks.table import ResultRow
from benchmarks.timing import Measurement, time_command
from treecensus import fire
from treecensus.fire.point_statistics import NeighbourPairs, compute_stoyan_half_width_m
from treecensus.fire.stemmap import PlotWindow
from treecensus.fire.synthetic import PAPER_STEMS

PAPER_MODELS = "fofem,cvs,cvs_mono,cvs_dbh,cvs_gt10,dbh"


def benchmark_report(directory: Path) -> Iterator[ResultRow]:
    """Measure the wall time of a new process, from the CSV to the report and its tables."""
    paper_flags = ["--models", PAPER_MODELS]
    cases = [
        (1, "the paper's six models", paper_flags, 3),
        (1, "with the spline", [], 3),
        (10, "the paper's six models", paper_flags, 1),
    ]
    for scale, label, flags, repeats in cases:
        trees, output_directory = directory / f"stand-{scale}.csv", directory / "report"
        time_command("treecensus", "fire", "example", trees, "--stems", scale * PAPER_STEMS)
        command = "treecensus", "fire", "report", trees, "--out", output_directory, *flags
        # The median discards the first run, in which numba compiles.
        costs = [time_command(*command) for _ in range(repeats)]
        assert len(pd.read_csv(output_directory / "table_2.csv")) == (5 + 1) * (6 if flags else 7)
        cost = Measurement(*map(median, zip(*costs, strict=True)))
        yield ResultRow(f"`fire report` on {scale * PAPER_STEMS:,} synthetic stems, {label}", cost)


def benchmark_simulations(directory: Path) -> Iterator[ResultRow]:
    """Measure CPU time for the same 99 thinnings, kernel and distances, excluding thinning."""
    stand, window = fire.example(), PlotWindow(0, 0, 800, 320)
    probabilities = fire.validate(stand, models="cvs_mono").predictions["p_cvs_mono"].to_numpy()
    survivors = np.random.default_rng(0).random((len(probabilities), 99)) >= probabilities[:, None]
    stand[["x", "y"]].join(pd.DataFrame(survivors.astype(int))).to_csv(
        directory / "thinnings.csv", index=False
    )
    x, y, r_m = stand["x"].to_numpy(), stand["y"].to_numpy(), np.linspace(0, 10, 513)[1:]
    width_m = compute_stoyan_half_width_m(survivors.sum() / 99, window)
    for correction, r_correction in (("translation", "translate"), ("isotropic", "isotropic")):
        seconds = []
        for _ in range(5):
            start_time = process_time()
            pairs = NeighbourPairs(x, y, 10 + width_m)
            g = pairs.compute_curves(survivors, window, r_m, width_m, correction).g
            seconds.append(process_time() - start_time)
        script, bandwidth = Path(__file__).with_suffix(".R"), str(width_m / 5**0.5)
        r_command = "Rscript", script, directory, r_correction, bandwidth
        default_s, best_s, spline_s = map(float, subprocess.check_output(r_command).split())
        max_error = np.abs(g.T / pd.read_csv(directory / "g.csv").to_numpy() - 1).max()
        yield ResultRow(
            f"99 simulations of g(r) on {survivors.sum() / 99:,.0f} stems, {correction}, CPU time",
            Measurement(median(seconds)),
            f"spatstat's `pcf`; best is without `deparse`. `pcf(Kest)` takes {spline_s:.1f} s",
            Measurement(default_s),
            Measurement(best_s),
            accuracy=f"The curves agree to {100 * max_error:.2f} %",
        )
