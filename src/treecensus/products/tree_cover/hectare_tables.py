"""The per-hectare analyses of Reiner et al. 2023: Fig. 2b, and Fig. 3b and c."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.cells import CELL_FIELDS, Records
from treecensus.geo.zonal.class_sums import (
    NO_CLASS,
    compute_share_pct,
    label_classes,
    sum_by_keys,
    sum_frames,
    to_class_codes,
)
from treecensus.geo.zonal.row_labels import ALL, NOT_COVERED
from treecensus.products.tree_cover.classification import HECTARE_M
from treecensus.products.tree_cover.tables import build_rainfall_columns

_SUM_COLUMNS = ("observed_m2", "tree_m2", "crop_m2", "crop_tree_m2", "crop_trees")
CELL_ATTRIBUTES = ("rainfall_mm", "height_m", "other_cover_pct")
# The intersection of a hectare cell with one region. It may span several records.
HECTARE_FRAGMENT_DTYPE = np.dtype(
    [
        *CELL_FIELDS,
        ("region", "i4"),
        *((n, "f8") for n in _SUM_COLUMNS),
        *((n, "f4") for n in CELL_ATTRIBUTES),
    ]
)
COVER_STEP_PCT = 2
_PRODUCTS = ("this run", "other")
_KEY_COLUMNS = {"cropland": ["region", "rain"], "density": ["product", "rain", "cover"]}
# Key of the total over all regions, or over all rainfall bins.
_TOTAL_KEY = -2


class HectareAggregator:
    """Aggregates complete hectare cells into `frames`, which can be merged across tiles."""

    def __init__(self, step_mm: int, sample_size: int) -> None:
        self._step_mm, self._sample_size = step_mm, sample_size
        self.frames = self._aggregate_fragments(np.empty(0, HECTARE_FRAGMENT_DTYPE))

    def add_fragments(self, fragments: Records) -> None:
        """Add `fragments`, which must include every fragment of each cell."""
        self.merge_frames(self._aggregate_fragments(fragments))

    def merge_frames(self, frames: Mapping[str, pd.DataFrame]) -> None:
        for name, keys in _KEY_COLUMNS.items():
            self.frames[name] = sum_frames([self.frames[name], frames[name]], keys)
        samples = pd.concat([self.frames["sample"], frames["sample"]], ignore_index=True)
        self.frames["sample"] = samples.nsmallest(self._sample_size, "lot")

    def _aggregate_fragments(self, fragments: Records) -> dict[str, pd.DataFrame]:
        aggregations = dict.fromkeys(_SUM_COLUMNS, "sum") | dict.fromkeys(CELL_ATTRIBUTES, "first")
        groups = pd.DataFrame(fragments).groupby(["row", "column", "region"], as_index=False)
        region_cells = groups.agg(aggregations)
        cells = region_cells.groupby(["row", "column"], as_index=False).agg(aggregations)
        # The sort key `lot` hashes the cell coordinates, so the sample is independent of tiling.
        sample_key = pd.util.hash_array(
            (cells["row"].to_numpy(np.int64) << 32) + cells["column"].to_numpy()
        )
        sample = cells.assign(lot=sample_key)[cells["observed_m2"] >= M2_PER_HA / 2]
        cells_with_total = pd.concat([cells.assign(region=_TOTAL_KEY), region_cells])
        return {
            "cropland": self._sum_moments(cells_with_total),
            "density": self._build_histogram(cells),
            "sample": sample.drop(columns=list(_SUM_COLUMNS[2:])),
        }

    def _bin_rainfall(self, cells: pd.DataFrame) -> Any:
        return to_class_codes(cells["rainfall_mm"].to_numpy() // self._step_mm * self._step_mm)

    def _sum_moments(self, cells: pd.DataFrame) -> pd.DataFrame:
        cells = cells[cells["crop_m2"] > 0]
        area_ha = cells["crop_m2"].to_numpy() / M2_PER_HA
        sums = {"cells": np.ones(len(area_ha)), "ha": area_ha, "ha_ha": area_ha**2}
        for name, column in (("trees", "crop_trees"), ("cover", "crop_tree_m2")):
            values = cells[column].to_numpy()
            sums |= {name: values, f"{name}_ha": values * area_ha, f"{name}_{name}": values**2}
            sums[f"{name}_spread"] = values**2 / area_ha
        keys = {"region": cells["region"].to_numpy(), "rain": self._bin_rainfall(cells)}
        return sum_by_keys(keys, sums)

    def _build_histogram(self, cells: pd.DataFrame) -> pd.DataFrame:
        run_cover_pct = (100 * cells["tree_m2"] / cells["observed_m2"]).round(2)
        cover = np.concatenate([run_cover_pct, cells["other_cover_pct"]])
        cover = cover.clip(max=100 - COVER_STEP_PCT)
        keys = {
            "product": np.arange(len(_PRODUCTS)).repeat(len(cells)),
            "rain": np.tile(self._bin_rainfall(cells), 2),
            "cover": to_class_codes(cover // COVER_STEP_PCT * COVER_STEP_PCT),
        }
        return sum_by_keys(keys, {"observed_m2": np.tile(cells["observed_m2"], 2)})

    def build_sample_table(self, crs: str) -> pd.DataFrame:
        cells = self.frames["sample"].sort_values("lot", ignore_index=True)
        x, y = PixelGrid.from_origin(crs, HECTARE_M).to_xy(
            *(cells[name].to_numpy() + 0.5 for name, _ in CELL_FIELDS)
        )
        longitude, latitude = get_transformer(crs, LONLAT).transform(x, y)
        columns = {
            "longitude": longitude,
            "latitude": latitude,
            "observed_ha": cells["observed_m2"] / M2_PER_HA,
            "tree_cover_pct": 100 * cells["tree_m2"] / cells["observed_m2"],
        }
        return pd.DataFrame(columns | {name: cells[name].astype(float) for name in CELL_ATTRIBUTES})

    def build_density_table(self, has_other: bool) -> pd.DataFrame:
        """Tabulate cover by rainfall; `probability` sums to 1 per product where both are known."""
        rows = self.frames["density"].sort_values(_KEY_COLUMNS["density"], ignore_index=True)
        rows = rows if has_other else rows[rows["product"] == 0]
        is_known = (rows["rain"] != NO_CLASS) & (rows["cover"] != NO_CLASS)
        rows = rows.assign(known_m2=rows["observed_m2"].where(is_known))
        cover = rows["cover"].where(rows["cover"] != NO_CLASS).astype("Int64")
        return rows[["product"]].assign(
            product=label_classes(rows["product"], _PRODUCTS),
            **build_rainfall_columns(rows["rain"], self._step_mm),
            cover_from_pct=cover,
            cover_to_pct=cover + COVER_STEP_PCT,
            observed_ha=rows["observed_m2"] / M2_PER_HA,
            probability=compute_share_pct(rows, "known_m2", ["product"]) / 100,
        )

    def build_cropland_table(
        self, regions: Sequence[str], has_rainfall: bool, unknown_ha: float = 0
    ) -> pd.DataFrame:
        """Tabulate trees on cropland by region and rainfall.

        `regions` has the names by index and is empty for a run without zones. `unknown_ha` is the
        area without land-cover data, which may also be cropland.
        """
        sums = self.frames["cropland"]
        sums = sums if regions else sums[sums["region"] == _TOTAL_KEY]
        keys = _KEY_COLUMNS["cropland"]
        zero_row = pd.DataFrame([dict.fromkeys(sums, 0.0) | dict.fromkeys(keys, _TOTAL_KEY)])
        frames = [zero_row, sums.assign(rain=_TOTAL_KEY), *([sums] if has_rainfall else [])]
        rows = sum_frames(frames, keys).sort_values(keys, ignore_index=True)
        bin_columns = build_rainfall_columns(rows["rain"].clip(lower=NO_CLASS), self._step_mm)
        labels = {_TOTAL_KEY: ALL, NO_CLASS: NOT_COVERED}
        zones = [labels.get(mm, f"{mm} to {mm + self._step_mm} mm") for mm in rows["rain"]]
        table = pd.DataFrame(
            {
                "region": label_classes((rows["region"] + 1).clip(lower=0), [ALL, *regions]),
                "rainfall_zone": pd.array(zones, "string"),
                **bin_columns,
                "cells": rows["cells"].astype("Int64"),
                "observed_ha": rows["ha"],
                "trees": rows["trees"],
                **_estimate_mean_per_ha(rows, "trees", "trees_per_ha", 1, np.inf),
                "tree_cover_ha": rows["cover"] / M2_PER_HA,
                **_estimate_mean_per_ha(rows, "cover", "tree_cover_pct", 100 / M2_PER_HA, 100),
            }
        )
        if unknown_ha:
            table = table.reindex(range(len(table) + 1))
            columns = ["region", "rainfall_zone", "observed_ha"]
            table.loc[len(rows), columns] = NOT_COVERED, ALL, unknown_ha
        return table


def _estimate_mean_per_ha(
    sums: pd.DataFrame, name: str, column: str, scale: float, upper_bound: float
) -> dict[str, pd.Series]:
    """Estimate the ratio of a total to cropland area, with its 95 % CI (Cochran 1977, 6.4).

    For complete hectares this is the usual mean, standard deviation and Student's t interval.
    """
    mean, dof = sums[name] / sums["ha"], (sums["cells"] - 1).where(sums["cells"] > 1)
    residual_squares = (
        sums[f"{name}_{name}"] - 2 * mean * sums[f"{name}_ha"] + mean**2 * sums["ha_ha"]
    )
    standard_error = np.sqrt(residual_squares.clip(lower=0) * sums["cells"] / dof) / sums["ha"]
    variance = (sums[f"{name}_spread"] / sums["ha"] - mean**2).clip(lower=0) * sums["cells"] / dof
    margin = stdtrit(dof, 0.975) * standard_error
    return {
        column: scale * mean,
        f"{column}_sd": scale * np.sqrt(variance),
        f"{column}_low": (scale * (mean - margin)).clip(lower=0),
        f"{column}_high": (scale * (mean + margin)).clip(upper=upper_bound),
    }
