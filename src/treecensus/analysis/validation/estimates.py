"""Per-zone estimates of area, count and accuracy, with intervals, from a labelled sample."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from treecensus.analysis.validation.adjustment import (
    AdjustedEstimate,
    EstimationDomain,
    adjust_area,
    adjust_total,
)
from treecensus.analysis.validation.config import EstimateConfig
from treecensus.analysis.validation.estimators import UNDEFINED_INTERVAL, StratifiedSample
from treecensus.analysis.validation.results import ResultTables, ValidationResult, read_result
from treecensus.analysis.validation.sample_labels import SampleLabels
from treecensus.analysis.validation.sampling import build_strata_table, compute_zones_key
from treecensus.analysis.validation.sampling_frame import SamplingFrame
from treecensus.analysis.validation.spec import SamplingSpec
from treecensus.analysis.validation.strata import SCHEMES
from treecensus.errors import InputError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry
from treecensus.geo.metrics import M2_PER_HA
from treecensus.geo.zonal.row_labels import ALL
from treecensus.pipeline.catalog.layout import SURVEY_COLLECTION, list_item_ids
from treecensus.pipeline.run_reader import RunReader
from treecensus.sources.ancillary.zones import Zones, read_zones
from treecensus.typing import FloatArray

log = logging.getLogger(__name__)
SAMPLE_KIND = "sample"
_STRATUM_KEYS = ["zone", "stratum"]
# With fewer labels, a zone's confidence interval falls below its nominal coverage.
_MIN_LABELLED_UNITS = 30
_AREA_QUANTITIES = ("area", "crown_area")


class _ZoneSample(NamedTuple):
    """A zone with its sample design, its part of the strata, and the mask of its units."""

    name: str
    design: StratifiedSample
    strata: pd.DataFrame
    units: pd.DataFrame
    is_inside: NDArray[np.bool_]


def find_samples(
    reader: RunReader, labels: SampleLabels, options: EstimateConfig
) -> list[ValidationResult]:
    run = reader.run
    stored_ids, samples = list_item_ids(run.store, run.paths, SURVEY_COLLECTION), []
    for key in labels.labels["sample"].unique():
        if f"{SAMPLE_KIND}-{key}" not in stored_ids:
            raise InputError(
                f"The sample {key} was not drawn from the run {run.plan.name} of this store."
            )
        samples.append(read_result(run, f"{SAMPLE_KIND}-{key}"))
    if len({(sample.map_version, sample.settings["zones_key"]) for sample in samples}) > 1:
        raise InputError(
            "The samples were drawn from different maps or zones and cannot be combined."
        )
    if samples[0].map_version != reader.map_version and (options.zones or not options.earlier_map):
        raise InputError(
            f"The map of {run.plan.name} has changed since the sample was drawn. Draw a new one, "
            "or add --earlier-map (without --zones) for the estimates of the map as it was."
        )
    return samples


def estimate_zones(
    reader: RunReader,
    spec: SamplingSpec,
    samples: list[ValidationResult],
    labels: SampleLabels,
    options: EstimateConfig,
) -> ResultTables:
    units = pd.concat([s.details.assign(sample=s.id.partition("-")[2]) for s in samples])
    units = units.merge(labels.labels, "outer", on=["sample", "unit"], indicator="source")
    units["id"] = units["sample"] + "-" + units["unit"]
    for unknown_id in units.loc[units["source"] == "right_only", "id"]:
        raise InputError(f"The sample has no unit with id {unknown_id}.")
    if units["answer"].isna().all():
        raise InputError("No sample unit is labelled yet. Check that the edits were saved.")
    zones, used_units = _resolve_zones(reader, samples, options), []
    rows: list[dict[str, object]] = []
    for name, scheme_units in units.groupby("units"):
        if scheme_units["answer"].notna().any():
            _check_blanks(scheme_units)
            strata = _get_shared_strata(samples, name)
            labelled_units = scheme_units.dropna(subset="answer")
            if SCHEMES[name].is_finite:
                # Two samples may have drawn the same plot.
                labelled_units = labelled_units.drop_duplicates(["column", "row"])
                labelled_units["outlined_m2"] = _compute_outlined_m2(reader, labelled_units, labels)
            design = _build_design(strata, labelled_units, scheme_units)
            all_inside = np.ones(len(labelled_units), bool)
            full_domain = _ZoneSample(ALL, design, strata, labelled_units, all_inside)
            for domain in _iter_domains(reader, spec, zones, full_domain):
                rows += _iter_estimate_rows(domain, options.precision_pct / 100)
            used_units.append(labelled_units)
    table = pd.DataFrame(rows)
    order = table["zone"].map({zone: index for index, zone in enumerate(table["zone"].unique())})
    table = table.iloc[np.argsort(order.to_numpy(), kind="stable")].reset_index(drop=True)
    undersampled_zones = table.loc[table["labelled"] < _MIN_LABELLED_UNITS, "zone"].unique()
    if len(undersampled_zones):
        log.warning(
            "Zones with fewer than %d labels have imprecise or no estimates: %.300s",
            _MIN_LABELLED_UNITS,
            ", ".join(undersampled_zones),
        )
    details = pd.concat(used_units).set_index("id").reset_index()
    return ResultTables(table, details.drop(columns=["sample", "unit", "source", "geometry"]))


def _resolve_zones(
    reader: RunReader, samples: list[ValidationResult], options: EstimateConfig
) -> Zones | None:
    """Return the zones for a sample drawn without any: `options.zones`, or else the run's."""
    zones = read_zones(options.zones, options.zone_field) if options.zones else None
    if sample_zones_key := samples[0].settings["zones_key"]:
        if zones and compute_zones_key(zones) != sample_zones_key:
            raise InputError(
                "The sample was stratified by different zones, which its estimates use. Omit "
                "--zones."
            )
        return None
    return zones or (
        reader.results.read_zones() if samples[0].map_version == reader.map_version else None
    )


def _get_shared_strata(samples: list[ValidationResult], units: str) -> pd.DataFrame:
    samples = [sample for sample in samples if (sample.table["units"] == units).any()]
    tables = [sample.table[sample.table["units"] == units] for sample in samples]
    if len({sample.settings["seed"] for sample in samples}) < len(samples):
        raise InputError(
            f"Samples with the same --seed have duplicate {units} and cannot be combined."
        )
    if pd.concat(tables)["cell_m"].nunique() > 1:
        raise InputError("The samples have plots of different sizes and cannot be combined.")
    return tables[0].reset_index(drop=True)


def _check_blanks(units: pd.DataFrame) -> None:
    """Raise if blank labels appear to mean zero; omitting them would inflate every total."""
    blank_units = units[units["answer"].isna() & (units["source"] == "both")]
    if (blank_units["mapped_m2"] == 0).any() and not (units["answer"] == 0).any():
        raise InputError(
            f"None of the {units['units'].iloc[0]} is labelled as empty, and {len(blank_units)} "
            "are blank. A blank means unlabelled: enter `no` or 0 for empty units."
        )


def _build_design(
    strata: pd.DataFrame, labelled_units: pd.DataFrame, all_units: pd.DataFrame
) -> StratifiedSample:
    name, stratum_index = strata["units"].iloc[0], pd.MultiIndex.from_frame(strata[_STRATUM_KEYS])
    unit_strata = stratum_index.get_indexer(pd.MultiIndex.from_frame(labelled_units[_STRATUM_KEYS]))
    design = StratifiedSample(strata["size"].to_numpy(), unit_strata, SCHEMES[name].is_finite)
    log.info("%d of %d %s are labelled", len(labelled_units), len(all_units), name)
    if design.missing_counts.any():
        blank_ids = all_units[all_units["answer"].isna()].groupby(_STRATUM_KEYS)["id"].agg(list)
        required_ids = [
            unit_id
            for stratum, n in zip(stratum_index, design.missing_counts, strict=True)
            if n
            for unit_id in blank_ids.get(stratum, [])[:n]
        ]
        log.warning(
            "Estimates need two labels in each stratum. Label %d more %s: %.1000s",
            len(required_ids), name, ", ".join(sorted(required_ids)),
        )  # fmt: skip
    return design


def _compute_outlined_m2(
    reader: RunReader, plots: pd.DataFrame, labels: SampleLabels
) -> FloatArray | float:
    """Sum the outlined crown area per plot; NaN unless outlines and counts are consistent.

    A plot with a count but no outlines would otherwise be treated as empty.
    """
    if not len(labels.outlines):
        return np.nan
    crs, shapes = reader.run.plan.equal_area_crs, shapely.from_wkb(plots["geometry"].to_numpy())
    outlines = reproject_geometry(
        shapely.from_wkb(pd.unique(shapely.to_wkb(labels.outlines))), LONLAT, crs
    )
    index = shapely.STRtree(shapely.centroid(outlines))
    plot_index, outline_index = index.query(reproject_geometry(shapes, LONLAT, crs), "intersects")
    outline_m2 = shapely.area(outlines[outline_index])
    area_m2 = np.bincount(plot_index, outline_m2, len(plots)).astype(float)
    if len(inconsistent_ids := plots.loc[(area_m2 > 0) != (plots["answer"] > 0), "id"]):
        log.warning(
            "Crown area is not estimated: %d plots have a count and no outlines, or the reverse: "
            "%.300s",
            len(inconsistent_ids), ", ".join(inconsistent_ids),
        )  # fmt: skip
        return np.nan
    return area_m2


def _iter_estimate_rows(domain: _ZoneSample, precision: float) -> Iterator[dict[str, object]]:
    labelled_count = int(domain.is_inside.sum())
    # A few units, each also weighted by much land outside the zone, give no usable zone estimate.
    is_undersampled = labelled_count < min(_MIN_LABELLED_UNITS, len(domain.units))
    for quantity, estimate in _compute_estimates(domain, precision).items():
        divisor = M2_PER_HA if quantity in _AREA_QUANTITIES else 1
        mapped_total, interval, required_size = (
            AdjustedEstimate(estimate.mapped_total, UNDEFINED_INTERVAL)
            if is_undersampled
            else estimate
        )
        yield {
            "zone": domain.name,
            "quantity": f"{quantity}_ha" if quantity in _AREA_QUANTITIES else quantity,
            "mapped": mapped_total / divisor,
            **{field: value / divisor for field, value in interval._asdict().items()},
            "labelled": labelled_count,
            "needed": required_size,
        }


def _iter_domains(
    reader: RunReader, spec: SamplingSpec, zones: Zones | None, full_domain: _ZoneSample
) -> Iterator[_ZoneSample]:
    yield full_domain
    _, design, strata, units, _ = full_domain
    if zones is None:
        for name, zone_strata in strata[strata["zone"] != ALL].groupby("zone", sort=False):
            in_zone = (units["zone"] == name).to_numpy()
            unit_strata = design.strata[in_zone] - zone_strata.index[0]
            zone_design = StratifiedSample(
                zone_strata["size"].to_numpy(), unit_strata, design.is_finite
            )
            yield _ZoneSample(name, zone_design, zone_strata, units[in_zone], in_zone[in_zone])
        return
    frame = SamplingFrame(
        reader, spec, SCHEMES[strata["units"][0]], int(strata["cell_m"][0]), zones
    )
    table = build_strata_table(frame, frame.compute_totals(), zones.names)
    table = table[table["stratum"].isin(strata["stratum"])]
    zone_indices = frame.find_zones(*(units[axis].to_numpy(int) for axis in ("column", "row")))
    for index, (name, zone_strata) in enumerate(table.groupby("zone", sort=False)):
        if zone_strata["size"].any():
            yield _ZoneSample(name, design, zone_strata, units, zone_indices == index)


def _compute_estimates(domain: _ZoneSample, precision: float) -> dict[str, AdjustedEstimate]:
    _, design, strata, units, is_inside = domain
    sizes, mapped_m2, mapped_count = strata[["size", "mapped_m2", "mapped_count"]].to_numpy().T
    area_totals = EstimationDomain(is_inside, sizes, mapped_m2)
    count_totals = EstimationDomain(is_inside, sizes, mapped_count)
    labels = units["answer"].to_numpy()
    if not design.is_finite:
        return adjust_area(design, area_totals, labels, precision)
    errors = labels - units["mapped_count"].to_numpy()
    estimates = {"count": adjust_total(design, count_totals, errors, 1, precision)}
    if (outlined_m2 := units["outlined_m2"]).notna().any():
        crown_count = max(labels.sum() + mapped_count.sum(), 1)
        crown_m2 = (outlined_m2.sum() + mapped_m2.sum()) / crown_count
        errors = (outlined_m2 - units["mapped_m2"]).to_numpy()
        estimates["crown_area"] = adjust_total(design, area_totals, errors, crown_m2, precision)
    return estimates
