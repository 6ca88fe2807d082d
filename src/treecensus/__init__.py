"""Map individual trees, live or dead, at state or continental scale."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treecensus import fire
from treecensus.errors import InputError, PartialRunWarning, TreecensusError

if TYPE_CHECKING:
    from treecensus.api.change import measure_change
    from treecensus.api.maintenance import history, prune, restore, verify
    from treecensus.api.report import write_report
    from treecensus.api.runs import export, plan, run, status, step
    from treecensus.api.training import evaluate, model_card, train
    from treecensus.api.validation import estimate, findings, sample, suggest, validate

__all__ = [
    "InputError",
    "PartialRunWarning",
    "TreecensusError",
    "estimate",
    "evaluate",
    "export",
    "findings",
    "fire",
    "history",
    "measure_change",
    "model_card",
    "plan",
    "prune",
    "restore",
    "run",
    "sample",
    "status",
    "step",
    "suggest",
    "train",
    "validate",
    "verify",
    "write_report",
]
# The module of `treecensus.api` that defines each function, if it is not `runs`.
_MODULES = {
    **dict.fromkeys(("estimate", "findings", "sample", "suggest", "validate"), "validation"),
    **dict.fromkeys(("history", "prune", "restore", "verify"), "maintenance"),
    **dict.fromkeys(("evaluate", "model_card", "train"), "training"),
    "measure_change": "change",
    "write_report": "report",
}


def __getattr__(name: str) -> Any:
    """Import a public function lazily, so that `import treecensus` loads neither GDAL nor torch."""
    if name not in __all__:
        raise AttributeError(f"module 'treecensus' has no attribute {name!r}")
    return getattr(import_module(f"treecensus.api.{_MODULES.get(name, 'runs')}"), name)
