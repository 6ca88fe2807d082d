"""Console output: results go to stdout, and progress, logs and errors to stderr."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeRemainingColumn
from rich.table import Table

from treecensus.errors import redact_secrets

if TYPE_CHECKING:
    from treecensus.models.card import ModelCard
    from treecensus.pipeline.cost import CostEstimate
    from treecensus.pipeline.status import RunStatus

# Markup is disabled so that names and errors print literally; soft wrapping keeps paths intact.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_COST_LABELS = {
    "cpu_hour": "Cost of CPU",
    "gpu_hour": "Cost of GPU",
    "gb_month": "Cost of a month's storage",
    "planet_km2": "Cost of imagery",
}


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        stderr.print(
            prefix + redact_secrets(record.getMessage()), style="yellow" if prefix else None
        )


def configure_logging() -> None:
    """Log to stderr with secrets redacted, also from libraries that have no handler."""
    logging.lastResort = _ConsoleHandler(logging.WARNING)
    logger = logging.getLogger("treecensus")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("stamina").disabled = True


def create_progress() -> Progress:
    columns = (
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    return Progress(*columns, console=stderr, disable=not stderr.is_terminal)


@contextmanager
def track_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Show one progress bar, and yield its callback of the completed and total counts."""
    with create_progress() as progress:
        task_id = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task_id, completed=done, total=total)


class RunProgress:
    """Run progress: one bar per step on a terminal, otherwise one line per finished task."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._lock = progress, threading.Lock()
        self._task_ids: dict[str, TaskID] = {}
        self._fractions: dict[tuple[str, str | None], float] = {}

    def add_steps(self, steps: list[str], tiles: list[str]) -> None:
        self._task_ids = {step: self._progress.add_task(step, total=len(tiles)) for step in steps}

    def update_step(self, step: str, tile: str | None, fraction: float) -> None:
        with self._lock:
            if step not in self._task_ids:
                self._task_ids[step] = self._progress.add_task(step, total=1)
            previous = self._fractions.get((step, tile), 0)
            self._fractions[step, tile] = fraction
            self._progress.advance(self._task_ids[step], fraction - previous + 1e-12)
        if self._progress.disable and previous < fraction == 1:
            stderr.print(f"{step} {tile or 'run'}: 100%")


def print_statistics(statistics: Mapping[str, Any]) -> None:
    table = Table(box=None, show_header=False)
    for name, value in statistics.items():
        text = f"{value:,.3f}" if isinstance(value, float) else str(value)
        table.add_row(name, "undefined" if value is None else text)
    stdout.print(table)


def print_scores(card: ModelCard) -> None:
    for split, scores in card.scores.items():
        stdout.print(f"Scores on the {split} plots:")
        print_statistics(scores)


def print_estimate(estimate: CostEstimate) -> None:
    sample = "the imagery" if estimate.sample == "imagery" else "synthetic imagery"
    stdout.print(f"Estimate for the whole plan, from a sample of {sample} timed on this machine:")
    gpu_hours = estimate.gpu_hours
    rows = {
        "Tiles": f"{estimate.tiles:,}",
        "Scenes": f"{estimate.scenes:,}",
        "Planet km²": f"{estimate.planet_km2:,.1f}",
        "Downloaded": decimal(estimate.download_bytes),
        "Stored": decimal(estimate.stored_bytes),
        "CPU hours": f"{estimate.cpu_hours:,.3f}",
        "GPU hours": "none: timed without a GPU" if gpu_hours is None else f"{gpu_hours:,.3f}",
    }
    for name, cost in estimate.costs.items():
        rows[_COST_LABELS[name]] = (
            f"no price: set --price {name}=…" if cost is None else f"{cost:,.2f}"
        )
    if estimate.total_cost is not None:
        label = "Total of those priced" if None in estimate.costs.values() else "Total cost"
        rows[label] = f"{estimate.total_cost:,.2f}"
    print_statistics(rows)


def print_status(status: RunStatus, *, show_tiles: bool) -> None:
    stdout.print(
        f"{status.name} ({status.product}) is {status.state}: {len(status.tiles)} tiles, "
        f"{status.scenes} scenes, {status.imagery_km2:,.2f} km² of imagery"
    )
    if show_tiles:
        table = Table("tile", *next(iter(status.tiles.values())).steps, box=None)
        for name, tile in status.tiles.items():
            table.add_row(name, *tile.steps.values())
        stdout.print(table)
    if status.tiles_without_imagery:
        stdout.print(f"Without imagery: {', '.join(status.tiles_without_imagery)}")
    if status.totals:
        print_statistics({name: value for name, value in status.totals.items() if name != "state"})
    for name, failure in status.failures.items():
        stdout.print(f"{name} failed: {failure.message}")
    stdout.print(f"Catalog: {status.store}/catalog.json")
