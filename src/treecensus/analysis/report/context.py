"""The input data of a report."""

from functools import cache, cached_property
from typing import Any

import pandas as pd

from treecensus.analysis.report.closeups import ImageryOverlay
from treecensus.analysis.report.maps import MapRenderer
from treecensus.analysis.report.overviews import Overview, OverviewSource, read_overview
from treecensus.analysis.validation.results import read_results
from treecensus.geo.zonal.row_labels import ALL, OUTSIDE
from treecensus.pipeline.run_reader import RunReader
from treecensus.sources.ancillary.zones import Zones

OBSERVED_LAYER = "observed-area-100m"
# In a wider map, 30 m cells would be smaller than a pixel.
MAX_FINE_MAP_M = 30_000


class ReportSource:
    """A run's tables, grids and validations. Every table in `tables` is saved with the page."""

    def __init__(self, reader: RunReader, overlay: ImageryOverlay | None = None) -> None:
        self.overlay = overlay or ImageryOverlay(lambda *_: None, {})
        self.reader, self.results, self.plan = reader, reader.results, reader.run.plan
        self.footprint = reader.outline
        self.totals: dict[str, Any] = self.results.summary.properties["treecensus:results"]
        self.tables: dict[str, pd.DataFrame] = {
            name: self.results.read_table(name).to_pandas() for name in self.results.table_names
        }
        # The partial runs that the report shows: its own, and those of a comparison.
        self.partial_runs = [self.results.completeness] if self.results.missing_tiles else []
        self.validations = read_results(reader.run, reader.map_version)
        self.get_overview = cache(self._read_overview)

    def has_layer(self, name: str) -> bool:
        return name in self.tables or name in self.results.grid_names

    @cached_property
    def zones(self) -> Zones | None:
        return self.results.read_zones()

    @cached_property
    def renderer(self) -> MapRenderer:
        return MapRenderer(
            self.plan.equal_area_crs,
            self.get_overview(OBSERVED_LAYER).hull,
            self.zones,
            self.footprint,
        )

    @property
    def side_m(self) -> float:
        """The longer side of the observed area's bounding box."""
        left, bottom, right, top = self.get_overview(OBSERVED_LAYER).bounds
        return max(right - left, top - bottom)

    def get_total_rows(self, name: str) -> pd.DataFrame:
        """Return the rows of table `name` for the whole run."""
        table = self.tables[name]
        return table[table["zone"] == ALL].drop(columns="zone")

    def get_zone_rows(self, name: str) -> pd.DataFrame:
        """Return the rows of table `name` for the named zones with observed area."""
        table = self.tables[name]
        return table[~table["zone"].isin([ALL, OUTSIDE]) & (table["observed_ha"] > 0)]

    def _read_overview(self, layer: str, *, is_categorical: bool = False) -> Overview:
        store, parts = self.reader.run.store, self.results.summary.get_parts(layer)
        sources = [
            OverviewSource(part.box, store.get_href(asset.path), part.box[:2])
            for part, asset in parts
        ]
        first_part = parts[0][0]
        return read_overview(
            sources, first_part.lattice, first_part.form, self.reader.pool, is_categorical
        )
