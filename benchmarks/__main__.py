"""Run benchmarks and print the results table. Requires TREECENSUS_DATA."""

import argparse
import tempfile
import traceback
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.table import HEADER
from treecensus.runtime import configure_allocator

# Each value is a `module:function` in this package that takes an empty directory and yields
# `table.ResultRow`s.
DEFAULT_BENCHMARKS = {
    "tree-cover": "tree_cover:benchmark_default_size",
    "dead-trees": "dead_trees:benchmark_scenes",
    "peers": "peers:benchmark_speed",
    "inference": "inference:benchmark_throughput",
    "mosaic": "mosaic:benchmark_baselines",
    "crowns": "crowns:benchmark_crowns",
    "training": "training:benchmark_training",
}
# These are slow or need external programs, and run only when named or with --all.
SLOW_BENCHMARKS = {
    "intervals": "intervals:benchmark_intervals",
    "summary": "summary:benchmark_summary",
    "answers": "change:benchmark_scaling",
    "noise-floor": "change:benchmark_noise_floor",
    "tree-cover-sizes": "tree_cover:benchmark_other_sizes",
    "dead-trees-sizes": "dead_trees:benchmark_large_inputs",
    "ceiling": "inference:benchmark_overhead",
    "gigapixel": "peers:benchmark_gigapixel",
    "mosaic-tile": "mosaic:benchmark_full_tile",
    "cover-tile": "cover_tile:benchmark_cover_tile",
    "placement": "mosaic:benchmark_scene_selection",
    "limits": "limits:benchmark_limits",
    "planning": "continent:benchmark_planning",
    "fire": "fire:benchmark_report",
    "fire-spatstat": "fire:benchmark_simulations",
    "commands": "commands:benchmark_commands",
    "traffic": "commands:benchmark_traffic",
}


def main() -> None:
    benchmarks = DEFAULT_BENCHMARKS | SLOW_BENCHMARKS
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names_help = f"default: {', '.join(DEFAULT_BENCHMARKS)}; slow: {', '.join(SLOW_BENCHMARKS)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names_help)
    parser.add_argument("--all", action="store_true", help="also run the slow benchmarks")
    arguments, failed_names = parser.parse_args(), []
    if unknown_names := [name for name in arguments.names if name not in benchmarks]:
        parser.error(f"unknown benchmark {unknown_names[0]}; choose from {', '.join(benchmarks)}")
    configure_allocator()  # as the commands do, for the benchmarks that call the library
    print(HEADER, flush=True)
    for name in benchmarks if arguments.all else arguments.names or DEFAULT_BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            try:
                for row in resolve_name(f"benchmarks.{benchmarks[name]}")(Path(directory)):
                    print(row, flush=True)
            except Exception:
                traceback.print_exc()
                failed_names.append(name)
    if failed_names:
        raise SystemExit(f"Failed: {', '.join(failed_names)}")


main()
