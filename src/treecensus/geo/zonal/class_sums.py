"""Sums by class, computed per tile and merged by the summary, and helpers to tabulate them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from treecensus.geo.zonal.row_labels import ALL, NOT_COVERED

# Class code outside a layer's coverage. All other codes are non-negative.
NO_CLASS = -1


class ZoneList(Protocol):
    """Zone names and areas by index; index 0 is the area outside all zones."""

    names: list[str]

    @property
    def areas_ha(self) -> NDArray[np.float64]: ...


def sum_by_keys(keys: Mapping[str, NDArray[Any]], sums: Mapping[str, NDArray[Any]]) -> pd.DataFrame:
    """Sum `sums` per combination of integer `keys`, several times faster than `groupby`."""
    combined_key = np.zeros(len(next(iter(sums.values()))), np.int64)
    for values in keys.values() if len(combined_key) else ():
        combined_key *= int(values.max()) - int(values.min()) + 1
        combined_key += values
    group_index, unique_keys = pd.factorize(combined_key)
    row_index = np.empty(len(unique_keys), np.intp)
    row_index[group_index] = np.arange(len(group_index))
    return pd.DataFrame(
        {name: values[row_index].astype(np.int64) for name, values in keys.items()}
        | {name: np.bincount(group_index, values).astype(float) for name, values in sums.items()}
    )


def to_class_codes(values: NDArray[np.floating]) -> NDArray[np.int32]:
    return np.where(np.isnan(values), NO_CLASS, values).astype(np.int32)


def concat_with_defaults(
    frames: Iterable[pd.DataFrame], defaults: Mapping[str, Any]
) -> pd.DataFrame:
    """Concatenate `frames`, filling in missing columns from `defaults`."""
    filled_frames = (
        frame.assign(**{name: value for name, value in defaults.items() if name not in frame})
        for frame in frames
    )
    return pd.concat([pd.DataFrame([defaults])[:0], *filled_frames], ignore_index=True)


def sum_frames(frames: Sequence[pd.DataFrame], keys: Sequence[str]) -> pd.DataFrame:
    return pd.concat(frames).groupby(list(keys), as_index=False, sort=False).sum()


def sum_by_zone_and_keys(
    sums: pd.DataFrame, keys: Sequence[str], zones: ZoneList | None = None
) -> pd.DataFrame:
    """Sum the float columns by integer `keys`, for the whole area and then per zone."""
    sum_columns = list(sums.select_dtypes(float))
    frames = [sums.assign(zone=0)]
    if zones:
        frames.append(sums.assign(zone=sums["zone"].where(sums["zone"] > 0, len(zones.names))))
    rows = sum_frames([frame[["zone", *keys, *sum_columns]] for frame in frames], ["zone", *keys])
    # The unsigned cast sorts NO_CLASS last.
    rows = rows.iloc[np.lexsort(rows[["zone", *keys]].to_numpy(int).astype(np.uint32).T[::-1])]
    names = [ALL, *zones.names[1:], zones.names[0]] if zones else [ALL]
    return rows.assign(zone=label_classes(rows["zone"], names)).reset_index(drop=True)


def sum_by_zone(sums: pd.DataFrame, zones: ZoneList | None) -> pd.DataFrame:
    """Return one row for the whole area and one per zone, including unobserved zones."""
    names = [ALL, *zones.names[1:], zones.names[0]] if zones else [ALL]
    rows = sum_by_zone_and_keys(sums, [], zones).set_index("zone").reindex(names, fill_value=0.0)
    areas_ha = [np.nan, *zones.areas_ha[1:], np.nan] if zones else np.nan
    return rows.rename_axis("zone").reset_index().assign(zone_ha=areas_ha)


def label_classes(classes: ArrayLike, names: Sequence[str | None]) -> Any:
    return pd.array(np.array([*names, NOT_COVERED], object)[np.asarray(classes, int)], "string")


def label_codes(codes: pd.Series, names: Mapping[int, str]) -> Any:
    """Map `codes` to `names`, falling back to the code as a string."""
    labels = [NOT_COVERED if code == NO_CLASS else names.get(code, str(code)) for code in codes]
    return pd.array(labels, "string")


def format_ranges(edges: Sequence[float], unit: str) -> list[str]:
    """Return the labels of the bins between `edges`; lower edges are inclusive."""
    inner_labels = (f"{low:g} to {high:g} {unit}" for low, high in pairwise(edges))
    return [f"under {edges[0]:g} {unit}", *inner_labels, f"{edges[-1]:g} {unit} and over"]


def compute_percent(numerator: pd.Series, denominator: pd.Series | float) -> pd.Series:
    return (100 * numerator / denominator).replace([np.inf, -np.inf], np.nan)


def compute_share_pct(
    rows: pd.DataFrame, column: str, group_by: Sequence[str] = ("zone",)
) -> pd.Series:
    total = (
        rows.groupby(list(group_by))[column].transform("sum") if group_by else rows[column].sum()
    )
    return compute_percent(rows[column], total)


def compute_percentiles(
    values: ArrayLike, counts: ArrayLike, percentiles: Sequence[float]
) -> NDArray[np.float64]:
    """Compute `np.percentile` of `values` repeated `counts` times; NaN if empty."""
    order = np.argsort(values)
    sorted_values = np.asarray(values, float)[order]
    cumulative_counts = np.cumsum(np.asarray(counts)[order])
    if not len(cumulative_counts):
        return np.full(len(percentiles), np.nan)
    ranks = np.asarray(percentiles) / 100 * (cumulative_counts[-1] - 1)
    low, high = (
        sorted_values[cumulative_counts.searchsorted(rounding(ranks), "right")]
        for rounding in (np.floor, np.ceil)
    )
    result: NDArray[np.float64] = low + (high - low) * (ranks % 1)
    return result
