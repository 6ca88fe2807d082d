"""The demo: the real pipelines run on synthetic landscapes that span a tile border."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely

from treecensus.api import runs
from treecensus.api.change import measure_change
from treecensus.api.report import write_report
from treecensus.api.validation import SAMPLE_LAYERS
from treecensus.cli.demo.ancillary import (
    DemoLayerWriter,
    write_farmland_layers,
    write_forest_layers,
)
from treecensus.cli.demo.figures import render_dead_trees_figure, render_tree_cover_figure
from treecensus.cli.demo.landscape import PIXEL_M, SyntheticLandscape, generate_landscape
from treecensus.cli.demo.validation import (
    LABELLED_PLOTS,
    LABELLED_POINTS,
    validate_dead_trees_demo,
    validate_tree_cover_demo,
)
from treecensus.geo.grid.lonlat import LONLAT, get_transformer
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.store.outputs import OutputWriter
from treecensus.io.vector.geoparquet import decode_geometries, read_table
from treecensus.pipeline.status import RunStatus

RUN_NAME, LATER_RUN_NAME, COVER_RUN_NAME = "demo", "demo-2022", "demo-cover"
REPORT_FILENAME, COVER_REPORT_FILENAME = "report.html", "tree-cover-report.html"
_DEAD_TREE_EXPORTS = {"crowns": "crowns.parquet", "count-100m": "count-100m.tif"}
_COVER_EXPORTS = {layer: f"{layer}.tif" for layer in ("tree-mask", "mosaic", "cover-pct-30m")}
_EXTENT = PixelWindow(0, 0, 1536, 1024)
# On the border of N37W120 and N37W119, in the Sierra Nevada.
_CENTRE_LONLAT, _CRS = (-119.0, 37.5), "EPSG:26911"
# Two overlapping scenes, as in NAIP.
_SCENE_WINDOWS = {"west": PixelWindow(0, 0, 1000, 1024), "east": PixelWindow(800, 0, 1536, 1024)}
# The later imagery is misregistered by 6 m, and its east scene is missing.
_LATER_OFFSET_PX, _LATER_SCENE_WINDOWS = (8, 6), {"west": PixelWindow(0, 0, 1280, 1024)}


def check_outputs(output_directory: str, *, overwrite: bool) -> None:
    """Check all output paths in advance, with the overwrite rules of the commands that write them.

    The synthetic imagery and layers are written only if they are missing.
    """
    directory = Path(output_directory)
    patterns = {
        "demo": [
            "demo.png",
            "tree-cover.png",
            f"forest-layers/{LABELLED_PLOTS}",
            f"farmland-layers/{LABELLED_POINTS}",
        ],
        "export": [*_DEAD_TREE_EXPORTS.values(), *_COVER_EXPORTS.values()],
        "change": [f"change/*.{suffix}" for suffix in ("csv", "gpkg", "json", "parquet", "tif")],
        "report": [
            pattern
            for page in (REPORT_FILENAME, COVER_REPORT_FILENAME)
            for pattern in (
                page,
                *(f"{Path(page).stem}-tables/*.{suffix}" for suffix in ("csv", "json", "parquet")),
            )
        ],
    }
    for command, command_patterns in patterns.items():
        paths = (path for pattern in command_patterns for path in directory.glob(pattern))
        _create_writer(overwrite, command).check(map(str, paths))


def _create_writer(overwrite: bool, command: str = "demo") -> OutputWriter:
    return OutputWriter(command, overwrite=overwrite, layers=SAMPLE_LAYERS)


def run_dead_trees_demo(
    output_directory: str, *, overwrite: bool = False, **callbacks: Any
) -> tuple[RunStatus, str]:
    """Run the dead-trees demo; return the run's status and a summary message."""
    directory, writer = Path(output_directory), _create_writer(overwrite)
    imagery_directory, store = directory / "imagery", directory / "store"
    landscape = generate_landscape(*_EXTENT.shape)
    grid = _write_centred_scenes(landscape, imagery_directory, _CENTRE_LONLAT)
    layers = DemoLayerWriter(directory / "forest-layers", landscape, grid)
    settings = write_forest_layers(layers) | callbacks
    status = runs.run(
        "dead-trees", imagery=imagery_directory, store=store, name=RUN_NAME, **settings
    )
    if status.state != "complete":
        return status, "The demo did not finish."
    for layer, name in _DEAD_TREE_EXPORTS.items():
        runs.export(layer, directory / name, store, RUN_NAME, overwrite=overwrite)
    crowns = read_table((directory / "crowns.parquet").read_bytes())
    outlines = grid.to_pixels(decode_geometries(crowns), _CRS)
    border = grid.to_pixels(
        shapely.LineString([(_CENTRE_LONLAT[0], 37.49), (_CENTRE_LONLAT[0], 37.51)]), LONLAT
    )
    png = render_dead_trees_figure(
        landscape.bands, outlines, crowns["stage"].to_numpy(), border, directory / "count-100m.tif"
    )
    writer.write_bytes(str(directory / "demo.png"), png)
    detected_trees = np.unique(
        shapely.STRtree(outlines).query(shapely.points(landscape.dead_px), "intersects")[0]
    )
    validate_dead_trees_demo(layers, store, RUN_NAME, writer)
    title = "Dead trees in a synthetic forest"
    change = _run_change_demo(directory, grid, overwrite)
    report_path = directory / REPORT_FILENAME
    report = write_report(
        report_path, store, RUN_NAME, change=change, title=title, overwrite=overwrite
    )
    return status, (
        f"The crowns cover {len(detected_trees)} of the {len(landscape.dead_px)} dead trees in "
        f"this synthetic landscape.\nFigure: {directory / 'demo.png'}\nReport: {report.page}"
    )


def _run_change_demo(directory: Path, grid: PixelGrid, overwrite: bool) -> Path:
    """Map the forest two years later, measure the change, and return its output directory."""
    imagery_directory, store = directory / "imagery-2022", directory / "store"
    shifted_grid = PixelGrid.from_origin(_CRS, PIXEL_M, *grid.to_xy(*_LATER_OFFSET_PX))
    landscape = generate_landscape(*_EXTENT.shape, years_later=2)
    _write_scenes(landscape, imagery_directory, shifted_grid, _LATER_SCENE_WINDOWS, 2022)
    runs.run("dead-trees", imagery=imagery_directory, store=store, name=LATER_RUN_NAME)
    measure_change(
        directory / "change", store, [RUN_NAME, LATER_RUN_NAME], crowns=True, overwrite=overwrite
    )
    return directory / "change"


def run_tree_cover_demo(
    output_directory: str, *, overwrite: bool = False, **callbacks: Any
) -> tuple[RunStatus, str]:
    """Run the tree-cover demo; return the run's status and a summary message."""
    directory, writer = Path(output_directory), _create_writer(overwrite)
    imagery_directory, store = directory / "farmland", directory / "store"
    landscape = generate_landscape(*_EXTENT.shape, seed=1, is_open=True)
    grid = _write_centred_scenes(landscape, imagery_directory, (_CENTRE_LONLAT[0], 37.4))
    layers = DemoLayerWriter(directory / "farmland-layers", landscape, grid)
    settings = write_farmland_layers(layers) | callbacks
    status = runs.run(
        "tree-cover",
        imagery=imagery_directory,
        store=store,
        name=COVER_RUN_NAME,
        crowns=True,
        **settings,
    )
    if status.state != "complete":
        return status, "The demo did not finish."
    for layer, name in _COVER_EXPORTS.items():
        runs.export(layer, directory / name, store, COVER_RUN_NAME, overwrite=overwrite)
    with (
        rasterio.open(directory / "mosaic.tif") as mosaic_dataset,
        rasterio.open(directory / "tree-mask.tif") as mask_dataset,
    ):
        bands = mosaic_dataset.read()
        window = PixelWindow(0, 0, mosaic_dataset.width, mosaic_dataset.height)
        mask_window = mask_dataset.window(*mosaic_dataset.bounds)
        mask = mask_dataset.read(1, window=mask_window, boundless=True) == 1
    figure_path = directory / "tree-cover.png"
    png = render_tree_cover_figure(bands, mask, window, directory / "cover-pct-30m.tif")
    writer.write_bytes(str(figure_path), png)
    validate_tree_cover_demo(layers, store, COVER_RUN_NAME, writer)
    title = "Tree cover on synthetic farmland"
    report = write_report(
        directory / COVER_REPORT_FILENAME, store, COVER_RUN_NAME, title=title, overwrite=overwrite
    )
    return status, (
        f"Crowns cover {landscape.canopy.mean():.0%} of this synthetic landscape. The model also "
        "includes their shadows and small gaps, as its training labels do.\nFigure: "
        f"{figure_path}\nOpen the reports in a browser: {directory.resolve() / REPORT_FILENAME} "
        f"and {report.page}"
    )


def _write_centred_scenes(
    landscape: SyntheticLandscape, imagery_directory: Path, centre_lonlat: tuple[float, float]
) -> PixelGrid:
    """Write `landscape` as scenes around `centre_lonlat`, and return its pixel grid."""
    x, y = (
        round(value / PIXEL_M) for value in get_transformer(LONLAT, _CRS).transform(*centre_lonlat)
    )
    corner = (x - _EXTENT.right // 2) * PIXEL_M, (y + _EXTENT.bottom // 2) * PIXEL_M
    grid = PixelGrid.from_origin(_CRS, PIXEL_M, *corner)
    _write_scenes(landscape, imagery_directory, grid, _SCENE_WINDOWS, 2020)
    return grid


def _write_scenes(
    landscape: SyntheticLandscape,
    imagery_directory: Path,
    grid: PixelGrid,
    windows: dict[str, PixelWindow],
    year: int,
) -> None:
    imagery_directory.mkdir(parents=True, exist_ok=True)
    for name, window in windows.items():
        if not (path := imagery_directory / f"synthetic_{name}_{year}0715.tif").exists():
            landscape.write(path, grid, window)
