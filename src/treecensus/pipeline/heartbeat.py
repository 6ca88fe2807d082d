"""Task attempts, each recorded in a file that its worker rewrites as a heartbeat."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from treecensus.errors import TreecensusError, format_error
from treecensus.pipeline.context import ProgressCallback
from treecensus.pipeline.plan import Run
from treecensus.pipeline.prices import PriceConfig
from treecensus.runtime import log_context

log = logging.getLogger(__name__)
HEARTBEAT_INTERVAL_S = 30.0
# Several heartbeat intervals, to tolerate slow writes and clock skew.
STALL_TIMEOUT = timedelta(seconds=150)
RUN_SCOPE = "run"


class AttemptName(NamedTuple):
    """The fields of an attempt's file name, so that a listing identifies tasks and their keys."""

    scope: str
    step: str
    key: str
    started_us: str

    @classmethod
    def from_stem(cls, stem: str) -> Self:
        scope, _, remainder = stem.partition("-")
        return cls(scope, *remainder.rsplit("-", 2))


class Attempt(BaseModel):
    started: datetime
    beat: datetime
    outcome: Literal["running", "done", "failed", "interrupted"] = "running"
    progress: float = 0
    error: str | None = None
    worker: str
    argo_node: str | None = None
    cores: int
    gpus: int = 0

    @property
    def duration_s(self) -> float:
        return (self.beat - self.started).total_seconds()

    def compute_cost(self, prices: PriceConfig) -> float:
        cost_per_hour = self.cores * (prices.cpu_hour or 0) + self.gpus * (prices.gpu_hour or 0)
        return cost_per_hour * self.duration_s / 3600

    def get_state(self, now: datetime) -> str:
        is_stalled = self.outcome == "running" and now - self.beat > STALL_TIMEOUT
        return "stalled" if is_stalled else self.outcome


def get_attempts_prefix(run: Run) -> str:
    return f"{run.plan_directory}/attempts"


class Heartbeat:
    def __init__(self, run: Run, tile: str | None, step: str, key: str, uses_gpu: bool) -> None:
        now = datetime.now(UTC)
        name = AttemptName(tile or RUN_SCOPE, step, key, f"{now.timestamp() * 1e6:.0f}")
        self._store, self._path = run.store, f"{get_attempts_prefix(run)}/{'-'.join(name)}.json"
        self._log_context = {"run": run.plan.name, "tile": tile, "step": step}
        self.attempt = Attempt(
            started=now,
            beat=now,
            worker=socket.gethostname(),
            argo_node=os.environ.get("ARGO_NODE_ID"),
            cores=run.compute.thread_count,
            gpus=int(uses_gpu and run.compute.device.startswith("cuda")),
        )

    @contextmanager
    def track_attempt(self, on_progress: ProgressCallback) -> Iterator[ProgressCallback]:
        """Write heartbeats, and yield a callback that wraps `on_progress` to record progress."""
        attempt, stop_event = self.attempt, threading.Event()

        def record_progress(done_count: int, total: int) -> None:
            attempt.progress = done_count / max(total, 1)
            on_progress(done_count, total)

        def send_heartbeats() -> None:
            while not stop_event.wait(HEARTBEAT_INTERVAL_S):
                self._write_attempt()

        token = log_context.set(self._log_context)
        log.debug("started")
        self._write_attempt()
        (thread := threading.Thread(target=send_heartbeats, daemon=True)).start()
        try:
            yield record_progress
            attempt.outcome, attempt.progress = "done", 1
        except Exception as error:
            attempt.outcome, attempt.error = "failed", format_error(error)
            raise
        except BaseException:
            attempt.outcome = "interrupted"
            raise
        finally:
            stop_event.set()
            thread.join()
            self._write_attempt()
            log_fields = {"seconds": attempt.duration_s, "error": attempt.error}
            log.debug(attempt.outcome, extra={"facts": log_fields})
            log_context.reset(token)

    def _write_attempt(self) -> None:
        self.attempt.beat = datetime.now(UTC)
        try:
            self._store.overwrite(self._path, self.attempt.model_dump_json().encode())
        except (TreecensusError, OSError) as error:
            # Only the dashboard reads heartbeats, so a failed write must not fail the task.
            log.debug("Could not write a heartbeat: %s", format_error(error))
