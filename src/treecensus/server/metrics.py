"""Prometheus metrics of the runs, read from the store at each scrape."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from treecensus.pipeline.prices import PriceConfig
from treecensus.server.dashboard.monitor import StoreMonitor
from treecensus.server.dashboard.progress import build_overview, count_recent_outcomes

_RUN_GAUGES = {
    "cost_usd": ("cost_usd", "Estimated cost of the attempts so far."),
    "km2_per_hour": ("throughput_km2_per_hour", "Area mapped per hour of activity."),
    "left_s": ("time_left_seconds", "Estimated time until the tiles are done."),
}


class RunMetricsCollector(Collector):
    def __init__(self, monitor: StoreMonitor, prices: PriceConfig) -> None:
        self._monitor, self._prices = monitor, prices

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}

        def add_gauge(name: str, description: str, value: float, **labels: str) -> None:
            family = GaugeMetricFamily(f"treecensus_{name}", description, labels=list(labels))
            families.setdefault(name, family).add_metric(list(labels.values()), value)

        snapshots, errors = self._monitor.get_snapshots()
        add_gauge("unreadable_runs", "Runs whose files could not be read.", len(errors))
        for run, snapshot in snapshots.items():
            attempts_loaded = self._monitor.get_run(run).try_load_attempts(snapshot)
            overview = build_overview(snapshot, self._prices, attempts_loaded)
            labels = {"run": run, "product": overview["product"], "state": overview["state"]}
            add_gauge("run_info", "A run's product and state.", 1, **labels)
            for step, counts in overview["steps"].items():
                for state, count in counts.items():
                    add_gauge(
                        "tiles", "Tiles by step and state.", count, run=run, step=step, state=state
                    )
            tile_states = (
                {task.state for task in steps.values()} for steps in snapshot.tiles.values()
            )
            unfinished_count = sum(
                states != {"done"} and "failed" not in states for states in tile_states
            )
            description = "Tiles that are neither done nor failed."
            add_gauge("run_unfinished_tiles", description, unfinished_count, run=run)
            for field, (name, description) in _RUN_GAUGES.items():
                if overview[field] is not None:
                    add_gauge(f"run_{name}", description, overview[field], run=run)
            if last_activity := overview["last_activity"]:
                description = "The last heartbeat of any worker."
                timestamp = last_activity.timestamp()
                add_gauge("run_last_activity_timestamp_seconds", description, timestamp, run=run)
                outcomes = count_recent_outcomes(snapshot)
                for outcome in ("done", "failed", "stalled"):
                    description = "Attempts that ended in the last hour."
                    add_gauge(
                        "recent_attempts", description, outcomes[outcome], run=run, outcome=outcome
                    )
        yield from families.values()
