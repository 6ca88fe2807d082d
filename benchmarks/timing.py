"""Measurement of the time and peak memory of a command or a call."""

import os
import subprocess
import sys
from collections.abc import Callable
from time import perf_counter, process_time
from typing import NamedTuple

# A child inherits its parent's peak RSS, so commands start from a small intermediate process.
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(exit_code)
"""
_RSS_BYTES = 1 if sys.platform == "darwin" else 1024
# On a busy machine, pin the benchmark to one core and measure CPU time.
_IS_CPU_TIME = os.environ.get("TREECENSUS_CLOCK") == "cpu"


class Measurement(NamedTuple):
    seconds: float
    # 0 if not measured.
    peak_gb: float = 0

    def __str__(self) -> str:
        time = f"{self.seconds:.3g} s" if self.seconds < 100 else f"{self.seconds:,.0f} s"
        return f"{time}, {self.peak_gb:.2f} GB" if self.peak_gb else time

    def combine_with(self, other: Measurement) -> Measurement:
        return Measurement(self.seconds + other.seconds, max(self.peak_gb, other.peak_gb))


def time_command(*arguments: object, python: str = sys.executable) -> Measurement:
    """Measure `python -m` with `arguments` in a new process."""
    command = [python, "-m", *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-Sc", _MEASURE_SCRIPT, *command], capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{process.stderr}")
    wall_s, cpu_s, rss = map(float, process.stdout.split())
    return Measurement(cpu_s if _IS_CPU_TIME else wall_s, rss * _RSS_BYTES / 1e9)


def time_call(function: Callable[[], object]) -> Measurement:
    """Measure a call of `function` in this process."""
    clock = process_time if _IS_CPU_TIME else perf_counter
    start_time = clock()
    function()
    return Measurement(clock() - start_time)
