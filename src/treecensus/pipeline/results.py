"""The results of a summarized run: its tables, grids, crowns and zones."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from treecensus.errors import NotReadyError
from treecensus.io.raster.reader import RasterPool
from treecensus.pipeline.ancillary import ZONES
from treecensus.pipeline.completeness import Completeness
from treecensus.pipeline.export_rasters import RasterLayer
from treecensus.pipeline.plan import Run
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import TileTasks, build_summary_task, load_tile_tasks

if TYPE_CHECKING:
    import pyarrow as pa

    from treecensus.sources.ancillary.zones import Zones


def make_not_ready_error(run: Run) -> NotReadyError:
    hint = ", without --until" if run.plan.until else ""
    return NotReadyError(
        f"The run {run.plan.name} has no results yet. Finish it with `treecensus run`{hint}."
    )


class RunResults:
    """A run's results; `tiles` holds the summary's inputs, which omit any `missing_tiles`."""

    def __init__(
        self, product: ProductPipeline, run: Run, loaded_tiles: Sequence[TileTasks] = ()
    ) -> None:
        all_tiles = list(loaded_tiles) or load_tile_tasks(product, run)
        task = build_summary_task(product, run, all_tiles)
        if task is None or (summary := task.read_committed_output()) is None:
            raise make_not_ready_error(run)
        self.run, self.summary, self.tiles = run, summary, task.upstream
        self.missing_tiles = [tile.name for tile in all_tiles if not tile.is_ready(task.step)]

    @property
    def completeness(self) -> Completeness:
        observed_ha = self.summary.properties["treecensus:results"]["observed_ha"]
        missing = self.missing_tiles
        return Completeness(self.run.plan.name, bool(missing), missing, observed_ha)

    @property
    def table_names(self) -> list[str]:
        from treecensus.pipeline.crown_tables import BORDER_CHANGES

        assets = self.summary.assets
        return [name for name in assets if not assets[name].part and name != BORDER_CHANGES]

    @property
    def grid_names(self) -> list[str]:
        return sorted({asset.part.layer for asset in self.summary.assets.values() if asset.part})

    def read_table(self, name: str) -> pa.Table:
        return self._read_parquet(self.summary.assets[name].path)

    def open_grid(self, name: str, pool: RasterPool) -> RasterLayer | None:
        return RasterLayer.from_entry(self.summary, name, self.run.store, pool)

    def read_crowns(self, columns: list[str]) -> Iterator[tuple[pa.Table, str]]:
        """Yield batches of crowns with their CRS; nothing if the run delineated no crowns."""
        from treecensus.pipeline.crown_tables import BORDER_CHANGES, read_reconciled_crowns

        if BORDER_CHANGES in self.summary.assets:
            changes = self.read_table(BORDER_CHANGES)
            for tile in self.tiles:
                yield from read_reconciled_crowns(self.run.store, tile, changes, columns)

    def read_zones(self) -> Zones | None:
        if (asset := self.run.plan.layers.get(ZONES)) is None:
            return None
        from treecensus.sources.ancillary.zones import Zones

        return Zones(self._read_parquet(asset.path))

    def _read_parquet(self, path: str) -> pa.Table:
        from treecensus.io.vector.geoparquet import read_table

        return read_table(self.run.store.read_required(path))
