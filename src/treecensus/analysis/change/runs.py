"""Opening, ordering and compatibility checks of the runs in a comparison."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treecensus.analysis.change.config import ChangeConfig
from treecensus.errors import InputError
from treecensus.io.raster.reader import RasterPool
from treecensus.pipeline.run_reader import RunOpener, RunReader

# The years that observed a location are stored as the bits of one int64.
MAX_YEARS = 62


class YearRun:
    """A summarized run."""

    def __init__(self, name: str, reader: RunReader) -> None:
        self.name, self.reader, self.plan = name, reader, reader.run.plan

    @property
    def thresholds(self) -> dict[str, Any]:
        method, card = self.plan.method, self.plan.card
        return {
            name: getattr(card, name) if method[name] is None else method[name]
            for name in self.reader.product.prediction.threshold_settings
        }


def open_years(
    stores: Sequence[str],
    names: Sequence[str],
    options: ChangeConfig,
    open_run: RunOpener,
    pool: RasterPool,
) -> list[YearRun]:
    """Open the runs sorted by imagery year, or in the given order if any year is unknown."""
    if not 2 <= len(names) <= MAX_YEARS:
        raise InputError(
            f"Expected 2 to {MAX_YEARS} runs to compare, got {len(names)}. Example: --name 2018 "
            "--name 2020."
        )
    if len(stores) not in (1, len(names)):
        raise InputError(
            f"Expected one store for all runs or one per run, got {len(stores)} stores for "
            f"{len(names)} runs."
        )
    if (most_common := Counter(names).most_common(1)[0])[1] > 1:
        raise InputError(f"Run names must be unique, but {most_common[0]} is given twice.")
    years = [
        YearRun(name, RunReader(*open_run(stores[index % len(stores)], name), pool))
        for index, name in enumerate(names)
    ]
    for year in years:
        _check_compatible(years[0], year, options)
        if options.crowns and not year.reader.crown_columns:
            raise InputError(
                f"The run {year.name} has no crowns to track. Rerun it with --crowns, which "
                "reuses its mosaics and inference."
            )
    if all(year.plan.year for year in years):
        years.sort(key=lambda year: year.plan.year or 0)
    return years


def _check_compatible(first: YearRun, other: YearRun, options: ChangeConfig) -> None:
    first_plan, other_plan = first.plan, other.plan
    prefix = f"The runs {first.name} and {other.name}"
    if first_plan.product != other_plan.product:
        raise InputError(
            f"{prefix} have different products: {first_plan.product} and {other_plan.product}."
        )
    differences = [
        f"{name} ({value} and {other.thresholds[name]})"
        for name, value in first.thresholds.items()
        if value != other.thresholds[name]
    ]
    if first_plan.model.checksum != other_plan.model.checksum:
        differences = [f"their model files ({first_plan.card.name} and {other_plan.card.name})"]
    if differences and not options.mixed_models:
        raise InputError(
            f"{prefix} differ in {', '.join(differences)}, which would be reported as real "
            "change. Rerun one with the other's settings, which reuses its mosaics. If each model "
            "was trained for its own year's imagery, pass --mixed-models."
        )
