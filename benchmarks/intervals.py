"""Coverage of the 95 % intervals of `estimate`, on synthetic maps with known errors.

The strata, allocation and estimators are the production ones.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.table import ResultRow, format_goal
from testkit.intervals import SCENARIOS, simulate_coverage
from treecensus.analysis.validation.strata import PLOTS, POINTS


def benchmark_intervals(_: Path) -> Iterator[ResultRow]:
    """Yield rows whose values are for the total and then for the three zones."""
    for title, scenario in SCENARIOS.items():
        for scheme, default_size in ((POINTS, 500), (PLOTS, 150)):
            for sample_size, post_hoc_zones in (
                (default_size, False),
                (default_size // 5, False),
                (default_size, True),
            ):
                table = simulate_coverage(scenario, scheme, sample_size, 4000, post_hoc_zones)
                coverage, wald_coverage, half_width = (
                    ", ".join(f"{value:.1f}" for value in table[column]) for column in table
                )
                scope = "in total, post hoc zones" if post_hoc_zones else "per zone"
                yield ResultRow(
                    f"Intervals, synthetic {title}: {sample_size} {scheme.units} {scope}",
                    f"{coverage} % coverage",
                    f"±1.96 standard errors: {wald_coverage} %",
                    goal=format_goal("93 to 97 %", table["covered"].between(93, 97).all()),
                    accuracy=f"± {half_width} %",
                )
