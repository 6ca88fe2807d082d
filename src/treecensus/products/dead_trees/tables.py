"""The tables of Cheng et al. 2024, from a run's sums by zone, agents, forest type and loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.class_sums import (
    NO_CLASS,
    ZoneList,
    compute_percent,
    compute_percentiles,
    compute_share_pct,
    label_classes,
    label_codes,
    sum_by_zone,
    sum_by_zone_and_keys,
)
from treecensus.geo.zonal.row_labels import ALL
from treecensus.products.dead_trees.agents import LEVELS, NO_RECORD, AgentHierarchy

# The key columns, each with its default for a run without that layer, then the sum columns.
KEY_DEFAULTS = {
    "zone": 0,
    "agents": NO_RECORD,
    "forest_type": NO_CLASS,
    "loss": NO_CLASS,
    "live": NO_CLASS,
}
SUM_COLUMNS = ("observed_m2", "live_trees", "dead_trees", "brown", "dead_m2")
# Histogram of 240 m cells by forest type and mortality in thousandths of a percent.
DISTRIBUTION_DEFAULTS = {
    "forest_type": NO_CLASS,
    "millipercent": 0,
    "cells": 0.0,
    "observed_m2": 0.0,
}
_PERCENTILES = (2, 25, 50, 75, 98)


@dataclass
class MortalityTableBuilder:
    sums: pd.DataFrame
    zones: ZoneList | None
    error_per_ha: float | None
    has_live_map: bool

    def __post_init__(self) -> None:
        is_covered = self.sums["live"] != NO_CLASS
        self.sums = self.sums.assign(
            live_m2=self.sums["observed_m2"] * is_covered,
            dead_on_map=self.sums["dead_trees"] * is_covered,
        )

    def build_zone_table(self) -> pd.DataFrame:
        rows = sum_by_zone(self.sums, self.zones)
        table = self._compute_statistics(rows, ["zone", "zone_ha"])
        # The counts of an unobserved zone are null rather than 0.
        is_unobserved = (rows["observed_m2"] == 0) & (rows["dead_trees"] == 0)
        table["share_pct"] = compute_percent(rows["dead_trees"], rows["dead_trees"].iloc[0])
        table.loc[is_unobserved, table.columns[3:]] = None
        return table

    def build_forest_type_table(self, names: Mapping[int, str]) -> pd.DataFrame:
        rows = sum_by_zone_and_keys(self.sums, ["forest_type"], self.zones)
        rows["forest_type"] = label_codes(rows["forest_type"], names)
        return self._compute_statistics(rows, ["zone", "forest_type"])

    def build_loss_table(self) -> pd.DataFrame:
        rows = sum_by_zone_and_keys(self.sums, ["loss"], self.zones)
        rows["loss"] = label_classes(rows["loss"], ["no loss", "loss"])
        return self._compute_statistics(rows, ["zone", "loss"])

    def build_mortality_table(self) -> pd.DataFrame:
        rows = sum_by_zone_and_keys(self.sums, ["live"], self.zones)
        rows["live_map"] = label_classes(rows["live"], ["covered"])
        return self._compute_statistics(rows, ["zone", "live_map"])

    def build_agent_table(self, hierarchy: AgentHierarchy) -> pd.DataFrame:
        """Tabulate by agent; at each level a tree counts once, under its combination of agents."""
        indices, unique_agents = pd.factorize(self.sums["agents"])
        names: list[str] = []
        frames = []
        for level in range(1, len(LEVELS) + 2):
            groups = [hierarchy.format_group_name(agents, level) for agents in unique_agents]
            level_names = sorted(set(groups), key=lambda name: (name == NO_RECORD, name))
            code_by_name = {name: len(names) + index for index, name in enumerate(level_names)}
            codes = np.array([code_by_name[name] for name in groups], int)
            frames.append(self.sums.assign(level=level, agent=codes[indices]))
            names += level_names
        rows = sum_by_zone_and_keys(
            pd.concat(frames, ignore_index=True), ["level", "agent"], self.zones
        )
        rows["agent"] = label_classes(rows["agent"], names)
        return self._compute_statistics(rows, ["zone", "level", "agent"], ["zone", "level"])

    def build_drought_type_table(
        self, points: pd.DataFrame, names: Mapping[int, str]
    ) -> pd.DataFrame:
        observed_ha = self.sums.groupby("forest_type")["observed_m2"].sum() / M2_PER_HA
        return points.assign(
            observed_ha=observed_ha.reindex(points["forest_type"], fill_value=0.0).to_numpy(),
            forest_type=label_codes(points["forest_type"], names),
        )

    def _compute_statistics(
        self, rows: pd.DataFrame, key_columns: list[str], group_by: Sequence[str] = ("zone",)
    ) -> pd.DataFrame:
        dead_count, observed_ha = rows["dead_trees"], rows["observed_m2"] / M2_PER_HA
        columns = {
            "observed_ha": observed_ha,
            "dead_trees": dead_count.astype("Int64"),
            "dead_trees_per_ha": compute_percent(dead_count, observed_ha) / 100,
            "share_pct": compute_share_pct(rows, "dead_trees", group_by),
            "brown_stage": rows["brown"].astype("Int64"),
            "brown_pct": compute_percent(rows["brown"], dead_count),
            "dead_canopy_ha": rows["dead_m2"] / M2_PER_HA,
        }
        if self.error_per_ha is not None:
            columns["dead_trees_corrected"] = dead_count + self.error_per_ha * observed_ha
        if self.has_live_map:
            live_ha, live_count = rows["live_m2"] / M2_PER_HA, rows["live_trees"]
            columns["live_map_ha"], columns["live_trees"] = live_ha, live_count.where(live_ha > 0)
            columns["mortality_pct"] = compute_percent(rows["dead_on_map"], live_count)
            if self.error_per_ha is not None:
                corrected_count = rows["dead_on_map"] + self.error_per_ha * live_ha
                columns["mortality_corrected_pct"] = compute_percent(corrected_count, live_count)
        return rows[key_columns].assign(**columns)


def build_group_size_table(sums: pd.DataFrame, has_loss_map: bool) -> pd.DataFrame:
    """Tabulate dead trees by group size (Fig. 2d and e), uncorrected as in the paper."""
    rows = sums.groupby("trees_per_cell", as_index=False).sum()
    rows["dead_trees"] = rows["trees_per_cell"] * rows["cells"]
    columns = {
        "cells": rows["cells"].astype(int),
        "observed_ha": rows["observed_m2"] / M2_PER_HA,
        "dead_trees": rows["dead_trees"].astype(int),
        "share_pct": compute_share_pct(rows, "dead_trees", ()),
        "cumulative_pct": compute_share_pct(rows, "dead_trees", ()).cumsum(),
        "dead_canopy_ha": rows["dead_m2"] / M2_PER_HA,
    }
    if has_loss_map:
        columns |= {
            "missed_dead_trees": rows["missed_trees"].astype(int),
            "missed_share_pct": compute_share_pct(rows, "missed_trees", ()),
            "missed_canopy_ha": rows["missed_m2"] / M2_PER_HA,
            "missed_canopy_share_pct": compute_share_pct(rows, "missed_m2", ()),
        }
    return rows[["trees_per_cell"]].assign(**columns)


def build_distribution_table(cells: pd.DataFrame, names: Mapping[int, str] | None) -> pd.DataFrame:
    """Tabulate mortality percentiles (Fig. 1c), also per forest type unless `names` is None."""
    groups = [(ALL, cells)]
    if names is not None:
        unique_codes = set(cells["forest_type"])
        codes = pd.Series(sorted(unique_codes, key=lambda code: (code == NO_CLASS, code)))
        type_groups = (cells[cells["forest_type"] == code] for code in codes)
        groups += zip(label_codes(codes, names), type_groups, strict=True)
    rows = []
    for name, group in groups:
        valid_rows = group[group["millipercent"] != NO_CLASS]
        quantile_values = compute_percentiles(
            valid_rows["millipercent"] / 1000, valid_rows["cells"], _PERCENTILES
        )
        areas = (frame["observed_m2"].sum() / M2_PER_HA for frame in (group, valid_rows))
        rows.append([name, int(valid_rows["cells"].sum()), *areas, *quantile_values])
    percentile_columns = (f"p{pct:02}_pct" for pct in _PERCENTILES)
    return pd.DataFrame(
        rows, None, ["forest_type", "cells", "observed_ha", "cells_ha", *percentile_columns]
    )
