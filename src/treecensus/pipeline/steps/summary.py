"""Parameters, grids, tables and totals shared by the summary steps of all products."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from treecensus.io.raster.cog import RasterFormat
from treecensus.pipeline.ancillary import AOI
from treecensus.pipeline.catalog.entries import CatalogEntry
from treecensus.pipeline.context import StepContext
from treecensus.pipeline.plan import Plan
from treecensus.pipeline.step import RunStep, StepResources, StepResults
from treecensus.runtime import prefetch_map

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

NODATA = -9999
Sums = Mapping[str, float]
# Four decimals resolve hectares to 1 m². Coordinates and probabilities need more.
_DECIMALS, _COLUMN_DECIMALS = 4, {"longitude": 7, "latitude": 7, "probability": 12}


class SummaryParameters(BaseModel):
    equal_area_crs: str
    missing_tiles: list[str]
    layers: dict[str, str]
    rules: dict[str, Any]

    @classmethod
    def from_plan(cls, plan: Plan, missing_tiles: list[str]) -> Self:
        return cls(
            equal_area_crs=plan.equal_area_crs,
            missing_tiles=missing_tiles,
            layers=plan.get_layer_paths(*sorted(plan.layers.keys() - {AOI})),
            rules=plan.rules,
        )


def create_summary_step(
    function: Callable[[SummaryParameters, StepContext], StepResults],
    upstream: str,
    resources: StepResources,
    version: int = 1,
) -> RunStep[SummaryParameters]:
    """Create a product's summarize step, which runs `function` on the outputs of `upstream`.

    `function` must call `save_totals`, with `observed_ha` among the totals.
    """
    return RunStep(
        name="summarize",
        version=version,
        upstream=(upstream,),
        resources=resources,
        build_parameters=SummaryParameters.from_plan,
        function=function,
    )


def make_grid_format(name: str) -> RasterFormat:
    return RasterFormat((name,), "float32", NODATA, "AVERAGE")


def get_tile_name(tile: CatalogEntry) -> str:
    return str(tile.properties["treecensus:tile"])


def save_totals(
    context: StepContext,
    parameters: SummaryParameters,
    sums: Mapping[str, Sums],
    compute_statistics: Callable[[Sums], StepResults],
) -> StepResults:
    """Save a totals row for the run and for each tile, and return the run's totals."""
    import pyarrow as pa

    run_sums: Counter[str] = Counter()
    for tile_sums in sums.values():
        run_sums.update(tile_sums)
    state = "partial" if parameters.missing_tiles else "complete"
    totals = {"state": state} | compute_statistics(run_sums) | context.provenance
    rows = [{"tile": "all"} | totals]
    rows += [
        {"tile": name, "state": "complete"} | compute_statistics(tile_sums) | context.provenance
        for name, tile_sums in sums.items()
    ]
    rows += [{"tile": name, "state": "missing"} for name in parameters.missing_tiles]
    table = pa.Table.from_pylist(rows)
    save_table(context, "totals", table, None, "Totals of the run and its tiles")
    return totals


def save_table(
    context: StepContext, name: str, table: pa.Table, crs: str | None, title: str
) -> None:
    with context.open_table_writer(name, table.schema, crs, title) as writer:
        writer.write(table)


def save_dataframe(context: StepContext, name: str, frame: pd.DataFrame, title: str) -> None:
    import pyarrow as pa

    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    save_table(context, name, table, None, title)


def save_statistics(context: StepContext, name: str, frame: pd.DataFrame, title: str) -> None:
    """Save `frame` with its float columns rounded for display."""
    decimals = dict.fromkeys(frame.select_dtypes(float), _DECIMALS) | _COLUMN_DECIMALS
    save_dataframe(context, name, frame.round(decimals), title)


def read_tile_dataframes(context: StepContext, name: str) -> Iterator[pd.DataFrame]:
    """Yield the table `name` of each upstream tile that has one."""
    from treecensus.io.vector.geoparquet import read_table

    paths = [tile.assets[name].path for tile in context.upstream if name in tile.assets]
    for content in prefetch_map(context.store.read_required, paths, 4):
        yield read_table(content).to_pandas()
