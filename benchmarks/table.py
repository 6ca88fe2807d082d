"""Rows of the results table that `python -m benchmarks` prints."""

from typing import NamedTuple

from benchmarks.timing import Measurement

HEADER = (
    "| workload | treecensus | baseline | default settings | best settings | goal | accuracy |\n"
    "|---|---|---|---|---|---|---|"
)


class ResultRow(NamedTuple):
    """One table row; `result` is a Measurement, or any other measurement as text.

    A numeric `goal` is the required speedup over `default`; `result` must then also beat `best`.
    """

    workload: str
    result: Measurement | str
    baseline: str = ""
    default: Measurement | None = None
    best: Measurement | None = None
    goal: float | str = ""
    accuracy: str = ""

    def __str__(self) -> str:
        baseline_cells = (
            f"{cost} (**{self._compute_speedup(cost):.3g}x**)" if cost else ""
            for cost in (self.default, self.best)
        )
        cells = (
            self.workload,
            self.result,
            self.baseline,
            *baseline_cells,
            self._goal_text,
            self.accuracy,
        )
        return f"| {' | '.join(map(str, cells))} |"

    def _compute_speedup(self, baseline_cost: Measurement) -> float:
        return baseline_cost.seconds / self.result.seconds

    @property
    def _goal_text(self) -> str:
        if isinstance(self.goal, str):
            return self.goal
        beats_best = not self.best or self._compute_speedup(self.best) > 1
        return format_goal(
            f"{self.goal:g}x", self._compute_speedup(self.default) >= self.goal and beats_best
        )


def format_goal(goal: str, is_met: bool) -> str:
    return f"{goal}: {'met' if is_met else '**missed**'}"
