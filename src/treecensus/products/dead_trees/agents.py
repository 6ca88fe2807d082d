"""Attribution of mortality to damage agents (Eqs. 7 and 8 of Cheng et al. 2024).

An agent is formatted as name and code, "fir engraver (11050)"; several are joined by "; ".
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from treecensus.io.tables.names import normalize_name

NO_RECORD = "no record"
DROUGHT_CODE = 50003
FIRE, DROUGHT_PRONE = "fire (30000)", f"drought-prone forest type ({DROUGHT_CODE})"
LEVELS = ("level_1", "level_2", "level_3")
_SEPARATOR = "; "
IntArray = NDArray[np.integer]


def format_agent(name: str, code: int | None) -> str:
    name = name.replace(";", ",")
    return name if code is None else f"{name or 'agent'} ({code})"


def join_agents(agents: Iterable[str]) -> str:
    return _SEPARATOR.join(sorted(set(agents)))


def split_agents(agents: str) -> list[str]:
    return agents.split(_SEPARATOR)


def rank_surveys(years: IntArray, areas: NDArray[np.float64], agents: NDArray[Any]) -> IntArray:
    """Rank survey polygons so that the latest has the highest rank (Eq. 7).

    The paper does not define ties. Here the smaller polygon, the more precise record, wins.
    """
    return np.argsort(np.lexsort((agents, -areas, years)))


class AgentAttribution:
    """Integer encoding of agent combinations; `labels[code]` lists a code's agents."""

    def __init__(self, agents: Sequence[str], years: Sequence[int]) -> None:
        """Encode the `agents` and `years` of the survey polygons, whose IDs start at 1."""
        indices, unique_agents = pd.factorize(np.array(agents, object))
        self._polygon_codes, self._years = np.r_[0, indices + 2], np.r_[0, years]
        self.labels = [NO_RECORD, FIRE, DROUGHT_PRONE, FIRE]
        for label in unique_agents:
            self.labels += [label, join_agents([*split_agents(label), FIRE])]

    def assign_codes(
        self, polygon_id: IntArray, fire_year: IntArray, is_prone: NDArray[np.bool_]
    ) -> IntArray:
        """Return agent codes by Eq. 8; 0 in `polygon_id` or `fire_year` means no record.

        Fire is added to the survey's agents unless it predates the survey. Drought is assigned
        where `is_prone` is set and there is no survey record.
        """
        survey_codes = np.where((polygon_id == 0) & is_prone, 1, self._polygon_codes[polygon_id])
        is_burned = (fire_year > 0) & (fire_year >= self._years[polygon_id])
        codes: IntArray = 2 * survey_codes + is_burned
        return codes


class AgentHierarchy:
    """Agent groups at three LEVELS, from a table keyed by `code` or `agent`."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._groups: dict[int | str, tuple[str, ...]] = {}
        for code, name, *groups in table[["code", "agent", *LEVELS]].itertuples(index=False):
            for key in filter(None, (pd.notna(code) and int(code), normalize_name(name))):
                self._groups.setdefault(key, tuple(groups))

    def get_groups(self, agent: str) -> tuple[str, ...] | None:
        """Look up `agent` by code, then by name, then by code rounded down to a thousand."""
        match = re.fullmatch(r"(.*) \((\d+)\)", agent)
        name, code = (match[1], int(match[2])) if match else (agent, 0)
        keys = code, normalize_name(name), code // 1000 * 1000
        return next((self._groups[key] for key in keys if key in self._groups), None)

    def format_group_name(self, agents: str, level: int) -> str:
        """Join the groups of `agents` at `level`; level 4 and unlisted agents keep their names."""
        names = set()
        for agent in split_agents(agents):
            groups = self.get_groups(agent) if level <= len(LEVELS) else None
            names.add(groups[level - 1] if groups else agent)
        return " + ".join(sorted(names))


def find_drought_prone_types(
    forest_types: IntArray, min_pct: float, min_points: int
) -> pd.DataFrame:
    """Count drought survey points per forest type and flag the dominant types."""
    codes, point_counts = np.unique(forest_types, return_counts=True)
    share_pct = 100 * point_counts / max(float(point_counts[codes >= 0].sum()), 1)
    columns = {"forest_type": codes, "points": point_counts, "points_pct": share_pct}
    table = pd.DataFrame(columns).assign(
        is_prone=(codes >= 0) & (share_pct >= min_pct) & (point_counts >= min_points)
    )
    return table.assign(points_pct=table["points_pct"].where(codes >= 0))
