"""Store maintenance commands: verify, prune and history."""

from typing import Annotated

from rich.filesize import decimal
from typer import Exit, Option

from treecensus.cli import display, options

Store = Annotated[str, Option(help="The directory or bucket of the runs.")]
Name = Annotated[str | None, Option(help="One run. Default: all.")]


def verify(
    store: Store,
    name: Name = None,
    quick: Annotated[
        bool, Option("--quick", help="Compare file sizes only, without reading outputs.")
    ] = False,
    repair: Annotated[
        bool, Option("--repair", help="Remove corrupt outputs, so that a rerun recomputes them.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check checksums, COGs, STAC validity and completeness. Exits 0 only if all pass."""
    from treecensus.api import maintenance

    with display.track_progress("verify") as on_progress:
        result = maintenance.verify(
            store, name, quick=quick, repair=repair, on_progress=on_progress
        )
    if as_json:
        display.stdout.print(result.model_dump_json(indent=1))
        raise Exit(int(bool(result.problems)))
    for path in result.removed:
        display.stdout.print(f"Removed {path}")
    for problem in result.problems:
        display.stdout.print(f"{problem.path}: {problem.message}")
    display.stdout.print(
        f"Checked {len(result.runs):,} runs, {result.documents:,} STAC documents and "
        f"{'the sizes of ' if quick else ''}{result.files:,} files ({decimal(result.size_bytes)}). "
        f"Problems: {len(result.problems) or 'none'}."
    )
    if result.problems:
        is_damaged = not repair and any(problem.kind != "incomplete" for problem in result.problems)
        repair_hint = "Remove the corrupt outputs with `treecensus verify --repair`, then repeat"
        display.stdout.print(
            f"{repair_hint if is_damaged else 'Repeat'} the command that created each run: it "
            "recomputes only the affected outputs."
        )
        raise Exit(1)


def prune(
    store: Store,
    name: Name = None,
    delete: Annotated[
        bool, Option("--delete", help="Delete the listed files. This cannot be undone.")
    ] = False,
    grace_hours: Annotated[
        float, Option(help="The minimum age at which a file that no item references is removed.")
    ] = 24,
    as_json: options.Json = False,
) -> None:
    """List the superseded outputs that no run uses, and with --delete remove them."""
    from treecensus.api import maintenance

    with display.track_progress("prune") as on_progress:
        result = maintenance.prune(
            store, name, delete=delete, grace_hours=grace_hours, on_progress=on_progress
        )
    if as_json:
        display.stdout.print(result.model_dump_json(indent=1))
        return
    for path in result.files:
        display.stdout.print(path)
    for run, reason in result.kept.items():
        display.stdout.print(f"All files of {run} are kept: {reason}.")
    amount = f"{len(result.files):,} files ({decimal(result.size_bytes)})"
    if not result.files:
        display.stdout.print("There is nothing to prune.")
    else:
        display.stdout.print(f"Deleted {amount}." if delete else f"--delete would remove {amount}.")


def history(
    store: options.Store,
    name: options.Name,
    restore: Annotated[
        str | None, Option(help="Restore the plan with this key, and its results.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the plans of a run with their settings, or restore an earlier plan's results."""
    from pydantic_core import to_json

    from treecensus.api import maintenance

    if restore:
        maintenance.restore(store, name, restore)
    plans = maintenance.history(store, name)
    if as_json:
        display.stdout.print(to_json(plans, indent=1).decode())
        return
    for plan in plans:
        timestamp = f"{plan.first_planned:%Y-%m-%d %H:%M} UTC"
        display.stdout.print(
            f"{plan.key}  {timestamp}  {plan.state}{'  (current)' * plan.is_current}"
        )
        # Print only the values that differ between plans.
        values, *all_values = ((entry.totals or {}) | entry.settings for entry in (plan, *plans))
        values.pop("state", None)
        display.print_statistics(
            {k: v for k, v in values.items() if any(other.get(k) != v for other in all_values)}
        )
