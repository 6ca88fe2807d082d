"""Runners that schedule a plan's tasks in-process, on Dask or on Argo."""

from collections.abc import Callable

# Called with the step name, the tile (None for the summary) and the task's completed fraction.
TaskListener = Callable[[str, str | None, float], None]
