"""Workflow parameters: run settings under their config names, plus scheduling settings."""

import json

from pydantic import Field

from treecensus.config import BaseConfig


class SchedulingConfig(BaseConfig):
    group_gpx: float = Field(60, gt=0, description="The gigapixels of imagery per inference pod")
    plan: str | None = Field(
        None, description="The URL of a stored plan to run unchanged; `--runner argo` sets it"
    )


def parse_parameters(text: str) -> dict[str, str]:
    """Parse Argo's `workflow.parameters.json`, omitting parameters with empty values."""
    values = {entry["name"]: entry.get("value", "").strip() for entry in json.loads(text)}
    return {name: value for name, value in values.items() if value}
