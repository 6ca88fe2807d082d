"""Cost of `change` and `report` at two input sizes, and the noise floor of `change`."""

from collections.abc import Iterator
from pathlib import Path

import geopandas
import numpy as np
import rasterio

import treecensus
from benchmarks.inputs import get_data_path, write_dead_trees_scene
from benchmarks.synthetic_years import (
    EAST_M,
    NORTH_M,
    DeadTreeInpainter,
    simulate_reacquisition,
    write_year,
)
from benchmarks.table import ResultRow, format_goal
from benchmarks.timing import time_command
from treecensus.api.change import measure_change

_SIDES_PX = 2048, 6476
_YEARS = "2016", "2018", "2020"


def benchmark_scaling(directory: Path) -> Iterator[ResultRow]:
    """Time full commands on two years of real imagery offset by 6 m, at 1x and 10x the area."""
    for side_px in _SIDES_PX:
        case_directory = directory / str(side_px)
        scenes, store = [write_dead_trees_scene(case_directory, side_px)], case_directory / "store"
        for year in (2018, 2020):
            imagery = write_year(scenes, case_directory / str(year), year, shifted=year == 2018)
            totals = treecensus.run("dead-trees", imagery=imagery, store=store, name=year).totals
        change_directory = case_directory / "change"
        change_command = "change", change_directory, "--store", store, "--name=2018", "--name=2020"
        report_command = "report", case_directory / "report.html", "--store", store, "--name=2020"
        size_label = f"{side_px**2 / 1e6:.0f} Mpx per year, {totals['dead_trees']:,} crowns"
        yield ResultRow(f"`change`, {size_label}", time_command("treecensus", *change_command))
        yield ResultRow(
            f"`change --crowns`, {size_label}",
            time_command("treecensus", *change_command, "--crowns"),
        )
        cost = time_command("treecensus", *report_command, "--change", change_directory)
        megabytes = (case_directory / "report.html").stat().st_size / 1e6
        yield ResultRow(f"`report --change`, {size_label}", f"{cost}; {megabytes:.1f} MB of HTML")


def benchmark_noise_floor(directory: Path) -> Iterator[ResultRow]:
    yield from _compare_real_years(directory / "urban")
    yield from _compare_known_change(directory / "known")


def _compare_real_years(directory: Path) -> Iterator[ResultRow]:
    names = sorted(file.name for file in get_data_path("naip-urban/2016").glob("*.tif"))
    scenes = {
        year: [get_data_path("naip-urban") / year / name.replace("2016", year) for name in names]
        for year in _YEARS
    }
    imagery = {year: write_year(files, directory / year, year) for year, files in scenes.items()}
    imagery["shifted"] = write_year(scenes["2020"], directory / "shifted", 2020, shifted=True)
    for product, settings in (("dead-trees", {}), ("tree-cover", {"crowns": True})):
        store, output_directory = directory / product, directory / "change"
        for name, files in imagery.items():
            treecensus.run(product, imagery=files, store=store, name=name, **settings)
        changes = measure_change(output_directory, store, _YEARS, crowns=True).changes
        cover_changes = _read_bands(output_directory / "cover-pct-change.tif")
        compared_masks = _read_bands(output_directory / "compared-ha.tif") > 0.5
        for row, cover_change, is_compared in zip(
            changes, cover_changes, compared_masks, strict=True
        ):
            rms = np.sqrt((cover_change[is_compared] ** 2).mean())
            rms_label = f"cover per hectare differs by {rms:.2f} points RMS"
            yield ResultRow(
                f"{product}, naip-urban, {row['from_run']} to {row['to_run']}",
                f"{_format_changes(row)}; {rms_label}",
            )
        chained_shifts = _read_shifts(output_directory)[:, 2]
        measure_change(output_directory, store, _YEARS[::2], co_register=True)
        yield ResultRow(
            f"{product}, 2016 to 2020, direct against chained through 2018",
            _format_shift_error(_read_shifts(output_directory)[:, 0] - chained_shifts),
        )
        (row,) = measure_change(output_directory, store, ["2016", "shifted"], crowns=True).changes
        yield ResultRow(f"{product}, naip-urban, 2016 to 2020 shifted by 6 m", _format_changes(row))
        yield _measure_shift_error(
            f"{product}, naip-urban", output_directory, store, ["shifted", "2020"], product
        )


def _compare_known_change(directory: Path) -> Iterator[ResultRow]:
    scenes = sorted(get_data_path("naip-dead-trees/val/images").glob("*.tif"))
    inpainter = DeadTreeInpainter(get_data_path("naip-dead-trees/val/labels.gpkg"))
    store, output_directory = directory / "store", directory / "change"
    variants = {
        "shifted": None,
        "reacquired": simulate_reacquisition,
        "inpainted": lambda bands, dataset: simulate_reacquisition(
            inpainter(bands, dataset), dataset
        ),
    }
    treecensus.run(
        "dead-trees",
        imagery=write_year(scenes, directory / "latest", 2020),
        store=store,
        name="latest",
    )
    for name, augment in variants.items():
        imagery = write_year(scenes, directory / name, 2018, augment, shifted=True)
        treecensus.run("dead-trees", imagery=imagery, store=store, name=name)
    yield _measure_shift_error(
        "dead-trees, naip-dead-trees/val",
        output_directory,
        store,
        ["shifted", "latest"],
        "dead-trees",
    )
    for name in ("reacquired", "inpainted"):
        (row,) = measure_change(output_directory, store, [name, "latest"], crowns=True).changes
        yield ResultRow(
            f"dead-trees, naip-dead-trees/val, shifted by 6 m and {name}", _format_changes(row)
        )
    crowns = geopandas.read_parquet(output_directory / "crowns.parquet").to_crs(
        inpainter.inpainted_crowns.crs
    )
    crowns = crowns[crowns["id_after"].notna()]
    inpainted_indexes = np.unique(
        inpainter.inpainted_crowns.sindex.query(crowns.centroid, "intersects")[0]
    )
    newly_dead = crowns[crowns["fate"] == "newly_dead"]
    matched_indexes = np.unique(
        inpainter.inpainted_crowns.buffer(1.5).sindex.query(newly_dead.geometry, "intersects")[0]
    )
    status_counts = crowns["fate"].iloc[inpainted_indexes].value_counts().to_dict()
    yield ResultRow(
        "track status of the crowns on inpainted trees",
        f"{status_counts}; {len(matched_indexes)} of {len(newly_dead)} newly dead intersect one",
    )


def _measure_shift_error(
    workload: str, output_directory: Path, store: Path, names: list[str], product: str
) -> ResultRow:
    (row,) = measure_change(output_directory, store, names, crowns=True).changes
    error_m = _read_shifts(output_directory)[:, 0] + np.array([EAST_M, NORTH_M])[:, None, None]
    changed_count = row.get("newly_dead", 0) + row.get("new", 0) + row["gone"]
    is_met = np.hypot(*error_m).max() < treecensus.model_card(product).pixel_m and not changed_count
    goal = format_goal("within a pixel, and no crown new or gone", is_met)
    return ResultRow(
        f"{workload}, the same pixels shifted by 6 m",
        _format_changes(row),
        goal=goal,
        accuracy=_format_shift_error(error_m),
    )


def _read_bands(path: Path) -> np.ma.MaskedArray:
    with rasterio.open(path) as raster:
        return raster.read(masked=True)


def _read_shifts(output_directory: Path) -> np.ma.MaskedArray:
    return np.ma.array(
        [_read_bands(output_directory / f"shift-{axis}-m.tif") for axis in ("east", "north")]
    )


def _format_shift_error(shifts_m: np.ma.MaskedArray) -> str:
    lengths = np.ma.hypot(*shifts_m).compressed()
    median, p95, maximum = np.percentile(lengths, (50, 95, 100))
    return f"shift error {median:.2f} m (median), {p95:.2f} m (95 %), {maximum:.2f} m (maximum)"


def _format_changes(row: dict) -> str:
    excluded_prefixes = (
        "from_",
        "to_",
        "not_observed_",
        "dead_canopy",
        "shift_east",
        "shift_north",
    )
    names = (
        name
        for name in row
        if not (name.startswith(excluded_prefixes) or "_ha_" in name or name.endswith("_change"))
    )
    return ", ".join(f"{name} {row[name]:.4g}" for name in names)
