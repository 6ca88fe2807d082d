"""Scaling of planning with 10x the vertices, files or labels, on synthetic input."""

from collections.abc import Iterator
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import shapely
from rasterio.transform import Affine

from benchmarks.table import ResultRow
from benchmarks.timing import time_command

CRS, LEFT, TOP = "EPSG:26911", 367_200, 4_151_400


def write_coastline(directory: Path, vertex_count: int) -> list[object]:
    """Write an AOI of about 2,900 tiles with a fractal coast; islands have 10 % of vertices."""
    rng, count = np.random.default_rng(0), vertex_count * 9 // 10
    waves = np.arange(1, count // 2 + 1) ** -1.4 * np.exp(2j * np.pi * rng.random(count // 2))
    radii = 29 + np.fft.irfft(np.r_[0, waves], count) * count
    points = radii * np.exp(2j * np.pi * np.arange(count) / count)
    offshore = rng.choice(points, vertex_count // 1000) * rng.uniform(1, 1.02, vertex_count // 1000)
    islands = shapely.buffer(shapely.points(offshore.real + 20, offshore.imag), 0.004, quad_segs=25)
    shapes = [shapely.polygons(np.column_stack([points.real + 20, points.imag])), *islands]
    geopandas.GeoSeries(shapes, crs=4326).to_file(area := directory / "area.gpkg")
    source = "--imagery", "planet", "--dates", "2019-10-01/2019-11-15", "--landcover", "none"
    return ["tree-cover", *source, "--until", "mosaic", "--aoi", area]


def _write_scene(path: Path, side_px: int, left: float, top: float) -> Path:
    values = np.random.default_rng(0).integers(20, 200, (4, side_px, side_px), np.uint8)
    georef = {"crs": CRS, "transform": Affine(0.6, 0, left, 0, -0.6, top)}
    with rasterio.open(path, "w", "GTiff", side_px, side_px, 4, dtype="uint8", **georef) as dataset:
        dataset.write(values)
    return path


def write_scenes(directory: Path, count: int) -> list[object]:
    (imagery := directory / "in").mkdir()
    for index in range(count):
        row, column = divmod(index, 100)
        _write_scene(imagery / f"{index}.tif", 20, LEFT + 12 * column, TOP - 12 * row)
    return ["dead-trees", "--imagery", imagery]


def write_labels(directory: Path, count: int) -> list[object]:
    """Write `count` crowns of 17 vertices each, with 100 crowns per labelled area."""
    rows, columns = np.divmod(np.arange(count), 1000)
    trees = shapely.buffer(
        shapely.points(LEFT + 5 + 10 * columns, TOP - 5 - 10 * rows), 3, quad_segs=4
    )
    plots = shapely.buffer(trees[(rows % 10 == 5) & (columns % 10 == 5)], 40, quad_segs=1)
    for layer, shapes in {"trees": trees, "areas": plots}.items():
        geopandas.GeoSeries(shapes, crs=CRS).to_file(file := directory / "labels.gpkg", layer=layer)
    scene = _write_scene(directory / "a.tif", 500, LEFT, TOP)
    return ["dead-trees", "--imagery", scene, "--labels", file]


CASES = {
    "vertices": (write_coastline, 400_000),
    "files": (write_scenes, 1000),
    "labels": (write_labels, 50_000),
}


def benchmark_limits(directory: Path) -> Iterator[ResultRow]:
    for name, (write_input, size) in CASES.items():
        for count in (size, 10 * size):
            (case_directory := directory / f"{name}-{count}").mkdir()
            store_args = "--store", case_directory / "store", "--name", "run", "--no-estimate"
            cost = time_command(
                "treecensus", "plan", *write_input(case_directory, count), *store_args
            )
            yield ResultRow(f"`plan` with {count:,} {name}", cost)
