"""Generate `workflows/`: `python -m treecensus.runners.argo.generate DIRECTORY`."""

import sys
from pathlib import Path
from typing import Any

from treecensus.products.registry import PRODUCTS
from treecensus.runners.argo import templates
from treecensus.runners.argo.containers import to_yaml

_HEADER = "# Generated from src/treecensus/runners/argo/templates.py by `make workflows`.\n"
# Hera sorts keys alphabetically, which puts `name` in the middle of each mapping.
_LEADING_KEYS = (
    *("apiVersion", "kind", "name", "metadata", "description", "entrypoint", "onExit"),
    *("template", "depends", "when", "inputs", "arguments", "image", "command", "args"),
    *("container", "resource", "dag", "outputs"),
)
_TRAILING_KEYS = ("templates",)


def render_templates() -> dict[str, str]:
    """Return the YAML text of each WorkflowTemplate, keyed by filename."""
    workflows = [
        templates.build_cleanup_template(),
        templates.build_training_template(),
        templates.build_fire_template(),
    ]
    for product in PRODUCTS.values():
        workflows += [
            templates.build_product_template(product),
            templates.build_tiles_template(product),
        ]
    return {
        f"{workflow.name}.yaml": _HEADER + to_yaml(_sort_keys(workflow.to_dict()))
        for workflow in workflows
    }


def _sort_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_sort_keys(element) for element in value]
    if not isinstance(value, dict):
        return value
    leading_keys = [key for key in _LEADING_KEYS if key in value]
    other_keys = [key for key in value if key not in leading_keys]
    other_keys.sort(key=lambda key: key in _TRAILING_KEYS)
    return {key: _sort_keys(value[key]) for key in (*leading_keys, *other_keys)}


if __name__ == "__main__":
    for name, text in render_templates().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
