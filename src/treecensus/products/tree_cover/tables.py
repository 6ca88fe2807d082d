"""The tables of Reiner et al. 2023 that are sums over 30 m cells."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.cells import CELL_FIELDS, Records
from treecensus.geo.zonal.class_sums import (
    NO_CLASS,
    ZoneList,
    compute_percent,
    compute_share_pct,
    format_ranges,
    label_classes,
    label_codes,
    sum_by_keys,
    sum_by_zone,
    sum_by_zone_and_keys,
    to_class_codes,
)
from treecensus.geo.zonal.row_labels import ALL, NOT_COVERED
from treecensus.products.tree_cover.classification import (
    FAO_FOREST,
    FAO_OTHER,
    FAO_WOODED,
    FOREST,
    SPARSE,
)

# The intersection of a cell with one zone and land-cover class, with the cell's rainfall class and
# Hansen cover. One intersection may span several records.
CELL_FRAGMENT_DTYPE = np.dtype(
    [
        *CELL_FIELDS,
        *(("zone", "i4"), ("land", "i4"), ("rain", "i4"), ("hansen_pct", "f4")),
        *(("observed_m2", "f8"), ("tree_m2", "f8")),
    ]
)
KEY_COLUMNS = ("zone", "land", "rain", "cover", "fao", "has_hansen")
SUM_COLUMNS = ("observed_m2", "tree_m2", "hansen_m2")


def aggregate_fragments(fragments: Records, cover: NDArray[Any], fao: NDArray[Any]) -> pd.DataFrame:
    """Sum `fragments` by class; `cover` and `fao` classify each fragment's whole cell."""
    keys = {name: fragments[name] for name in ("zone", "land", "rain")}
    keys |= {"cover": cover, "fao": fao, "has_hansen": ~np.isnan(fragments["hansen_pct"])}
    hansen_m2 = np.nan_to_num(fragments["hansen_pct"]) * fragments["observed_m2"] / 100
    sums = {"observed_m2": fragments["observed_m2"], "tree_m2": fragments["tree_m2"]}
    return sum_by_keys(keys, sums | {"hansen_m2": hansen_m2})


def classify_rainfall(
    rainfall_mm: NDArray[Any], step_mm: int, edges_mm: Sequence[int]
) -> NDArray[np.int32]:
    """Floor `rainfall_mm` to the nearest bin or zone edge, which determines both bin and zone."""
    edges = np.array([0, *edges_mm])
    zone_edge_mm = edges[edges.searchsorted(rainfall_mm, "right") - 1]
    return to_class_codes(np.maximum(rainfall_mm // step_mm * step_mm, zone_edge_mm))


def build_rainfall_columns(lower_mm: pd.Series, step_mm: int) -> dict[str, pd.Series]:
    from_mm = lower_mm.where(lower_mm != NO_CLASS).astype("Int64")
    return {"rainfall_from_mm": from_mm, "rainfall_to_mm": from_mm + step_mm}


@dataclass
class CoverTableBuilder:
    """Builds the cover tables; `heights_m` and `rainfall_mm` are class edges, empty if unmapped."""

    sums: pd.DataFrame
    zones: ZoneList | None
    sparse_pct: float
    forest_pct: float
    heights_m: Sequence[float]
    rainfall_mm: Sequence[int]

    def build_zone_table(self) -> pd.DataFrame:
        """Tabulate cover and trees outside forests per zone (Fig. 2c)."""
        rows = self._sum_forest_by_zone(self.sums["cover"] >= FOREST)
        table = self._compute_statistics(rows, ["zone", "zone_ha"]).drop(columns="share_pct")
        table["forest_ha"] = rows["forest_m2"] / M2_PER_HA
        table["outside_forest_cover_ha"] = rows["outside_m2"] / M2_PER_HA
        table["outside_forest_pct"] = compute_percent(rows["outside_m2"], rows["tree_m2"])
        return self._mask_unobserved(table)

    def build_fao_table(self, reported_areas: pd.DataFrame | None) -> pd.DataFrame:
        """Tabulate FAO classes (Fig. 3d and e), joined with `reported_areas` on `zone`."""
        fao_class, areas = self.sums["fao"], self.sums["observed_m2"]
        extra_sums = {
            "wooded_m2": areas * (fao_class == FAO_WOODED),
            "other_m2": areas * (fao_class == FAO_OTHER),
        }
        rows = self._sum_forest_by_zone(fao_class == FAO_FOREST, **extra_sums)
        table = rows[["zone", "zone_ha"]].assign(
            observed_ha=rows["observed_m2"] / M2_PER_HA,
            forest_ha=rows["forest_m2"] / M2_PER_HA,
            other_wooded_ha=rows["wooded_m2"] / M2_PER_HA,
            other_land_ha=rows["other_m2"] / M2_PER_HA,
            outside_forest_pct=compute_percent(rows["outside_m2"], rows["tree_m2"]),
        )
        table = self._mask_unobserved(table)
        return table if reported_areas is None else table.merge(reported_areas, "left", "zone")

    def build_class_table(self) -> pd.DataFrame:
        rows = self._add_class_names(sum_by_zone_and_keys(self.sums, ["cover"], self.zones))
        return self._compute_statistics(rows, ["zone", "cover_class", "height_class"])

    def build_rainfall_zone_table(self) -> pd.DataFrame:
        rows = self._sum_by_rainfall_zone(self.sums.assign(rainfall_zone=self._rainfall_zone), [])
        return self._compute_statistics(rows, ["zone", "rainfall_zone"])

    def build_rainfall_table(self, step_mm: int, has_hansen: bool) -> pd.DataFrame:
        """Tabulate cover per rainfall bin of `step_mm` (Fig. 2a)."""
        rainfall = self.sums["rain"]
        sums = self.sums.assign(
            rain=rainfall.where(rainfall == NO_CLASS, rainfall // step_mm * step_mm)
        )
        if has_hansen:
            sums["hansen_map_m2"] = sums["observed_m2"] * sums["has_hansen"]
        rows = self._add_class_names(sum_by_zone_and_keys(sums, ["rain", "cover"]))
        bin_columns = build_rainfall_columns(rows["rain"], step_mm)
        table = self._compute_statistics(
            rows.assign(**bin_columns), [*bin_columns, "cover_class", "height_class"]
        )
        if has_hansen:
            table["hansen_cover_ha"] = (
                rows["hansen_m2"].where(rows["hansen_map_m2"] > 0) / M2_PER_HA
            )
        return table

    def build_land_cover_table(self, names: Mapping[int, str]) -> pd.DataFrame:
        """Tabulate cover per land-cover class (Fig. 3a)."""
        rows = self._sum_by_rainfall_zone(self._stack_rainfall_zones(self.sums), ["land"])
        rows["land_cover"] = label_codes(rows["land"], names)
        return self._compute_statistics(rows, ["zone", "rainfall_zone", "land_cover"], 2)

    def build_hansen_table(self) -> pd.DataFrame:
        cover_class = self.sums["cover"].clip(upper=FOREST) - SPARSE
        sums = self.sums.assign(cover=cover_class.where(self.sums["has_hansen"] > 0, NO_CLASS))
        rows = self._sum_by_rainfall_zone(self._stack_rainfall_zones(sums), ["cover"])
        hansen_m2 = rows["hansen_m2"].where(rows["cover"] != NO_CLASS)
        rows["cover_class"] = label_classes(rows["cover"], self._class_names)
        return self._compute_statistics(rows, ["zone", "rainfall_zone", "cover_class"], 2).assign(
            hansen_cover_ha=hansen_m2 / M2_PER_HA,
            hansen_cover_pct=compute_percent(hansen_m2, rows["observed_m2"]),
        )

    @property
    def _class_names(self) -> list[str]:
        return [*format_ranges([self.sparse_pct, self.forest_pct], "%")[:2], "forest"]

    def _add_class_names(self, rows: pd.DataFrame) -> pd.DataFrame:
        heights = [NOT_COVERED, *format_ranges(self.heights_m, "m")] if self.heights_m else [None]
        return rows.assign(
            cover_class=label_classes(rows["cover"].clip(upper=FOREST) - SPARSE, self._class_names),
            height_class=label_classes(rows["cover"] - SPARSE, [None, None, *heights]),
        )

    @property
    def _rainfall_zone(self) -> NDArray[Any]:
        """Rainfall zone of each row, from 1; 0 is reserved for the total."""
        rainfall = self.sums["rain"]
        return np.where(
            rainfall == NO_CLASS, NO_CLASS, 1 + np.searchsorted(self.rainfall_mm, rainfall, "right")
        )

    def _stack_rainfall_zones(self, sums: pd.DataFrame) -> pd.DataFrame:
        zones = [0, self._rainfall_zone] if self.rainfall_mm else [0]
        return pd.concat([sums.assign(rainfall_zone=zone) for zone in zones], ignore_index=True)

    def _sum_by_rainfall_zone(self, sums: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
        rows = sum_by_zone_and_keys(sums, ["rainfall_zone", *keys], self.zones)
        names = [ALL, *(format_ranges(self.rainfall_mm, "mm") if self.rainfall_mm else ())]
        return rows.assign(rainfall_zone=label_classes(rows["rainfall_zone"], names))

    def _sum_forest_by_zone(self, is_forest: pd.Series, **extra_sums: pd.Series) -> pd.DataFrame:
        sums = self.sums
        forest_m2, outside_m2 = sums["observed_m2"] * is_forest, sums["tree_m2"] * ~is_forest
        return sum_by_zone(
            sums.assign(forest_m2=forest_m2, outside_m2=outside_m2, **extra_sums), self.zones
        )

    @staticmethod
    def _mask_unobserved(table: pd.DataFrame) -> pd.DataFrame:
        """Set the statistics of unobserved zones to NaN rather than 0."""
        table.loc[table["observed_ha"] == 0, table.columns[3:]] = np.nan
        return table

    @staticmethod
    def _compute_statistics(
        rows: pd.DataFrame, key_columns: list[str], group_depth: int = 1
    ) -> pd.DataFrame:
        """Compute cover columns; shares are per zone, and rainfall zone if `group_depth` is 2."""
        return rows[key_columns].assign(
            observed_ha=rows["observed_m2"] / M2_PER_HA,
            tree_cover_ha=rows["tree_m2"] / M2_PER_HA,
            tree_cover_pct=compute_percent(rows["tree_m2"], rows["observed_m2"]),
            share_pct=compute_share_pct(rows, "tree_m2", ["zone", "rainfall_zone"][:group_depth]),
        )
