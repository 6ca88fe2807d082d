"""Benchmarks of mosaicking synthetic PlanetScope scenes, and of scene selection."""

import datetime as dt
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from time import perf_counter

import numpy as np
import rasterio
import shapely
from rasterio.features import geometry_mask
from rasterio.transform import Affine
from scipy import ndimage
from shapely.affinity import rotate

from benchmarks.inputs import build_cover_image
from benchmarks.runs import read_step_output
from benchmarks.table import ResultRow
from benchmarks.timing import Measurement, time_command
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.histogram_matching import decode_reflectance
from treecensus.geo.mosaic.scene_selection import SceneSelector
from treecensus.geo.mosaic.scoring import SceneQuality
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.sources.candidates import SceneCandidate, SceneSearchCache, select_candidates

TILE = Tile(1, 15)
GRID = PixelGrid.from_origin(TILE.utm_crs, 3)
# The landscape is periodic with this period, so that all scenes can share one pixel array.
PERIOD_PX = 1000
SCENE_PX, STEP_PX = (5600, 8400), (4000, 7000)


def build_true_reflectance() -> np.ndarray:
    """Build one period of reflectance x 10,000: NAIP at 3 m, blurred to Dove sharpness."""
    bands = build_cover_image(PERIOD_PX)[[2, 1, 0, 3]] * np.array([8.0, 8, 8, 16])[:, None, None]
    return ndimage.gaussian_filter(bands, (0, 1, 1), mode="wrap")


def write_raster(path: Path, bands: np.ndarray, transform: Affine, **options: object) -> None:
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    creation_options = {
        "dtype": bands.dtype,
        "tiled": True,
        "compress": "lzw",
        "interleave": "band",
    }
    with rasterio.open(
        path, "w", crs=GRID.crs, transform=transform, **shape, **creation_options | options
    ) as dataset:
        dataset.write(bands)


def write_planet_scenes(directory: Path, rows: int, columns: int, noise: float) -> None:
    """Write rotated, overlapping scenes with small clouds, and a matching Landsat reference.

    With `noise` 0 they are compressed with zstd, so that a full tile fits on a small disk.
    """
    reflectance, rng = build_true_reflectance(), np.random.default_rng(1)
    height, width = SCENE_PX
    swath = rotate(shapely.box(250, 450, width - 250, height - 450), 6)
    in_swath = ~geometry_mask([swath], SCENE_PX, Affine.translation(0.5, 0.5))
    clouds = [shapely.Point(rng.uniform(0, (width, height))).buffer(90) for _ in range(12)]
    cloud = in_swath & ~geometry_mask(clouds, SCENE_PX, Affine.translation(0.5, 0.5))
    values = np.zeros((4, *SCENE_PX), np.uint16)
    for band, period in zip(values, reflectance.astype(np.float32), strict=True):
        pixels = np.tile(period * 0.9 + 200, (6, 9))[:height, :width]
        pixels += noise * rng.standard_normal(SCENE_PX, np.float32)
        band[:] = np.where(cloud, 6000, pixels) * in_swath
    mask = np.zeros((8, *SCENE_PX), np.uint8)
    mask[0], mask[5], mask[6], mask[7] = in_swath & ~cloud, cloud, 95 * in_swath, ~in_swath
    compression = {} if noise else {"compress": "zstd", "predictor": 2, "zstd_level": 1}
    left, top = (
        PERIOD_PX * (int(edge) // PERIOD_PX - 1)
        for edge in GRID.from_lonlat(TILE.polygon).bounds[:2]
    )
    (scenes := directory / "scenes").mkdir(parents=True)
    write_raster(sr := directory / "sr.tif", values, Affine.scale(3), nodata=0, **compression)
    write_raster(udm2 := directory / "udm2.tif", mask, Affine.scale(3), **compression)
    if not noise:  # A full tile starts outside the tile; a partial one inside.
        left, top = left - 2 * PERIOD_PX, top - 2 * PERIOD_PX
    left, top = left + 2 * PERIOD_PX, top + 2 * PERIOD_PX
    for row, column in product(range(rows), range(columns)):
        x, y = GRID.to_xy(left + column * STEP_PX[1], top + row * STEP_PX[0])
        for source, suffix in ((sr, "AnalyticMS_SR"), (udm2, "udm2")):
            name = f"201910{10 + column}_0900{row:02}_10_2400_3B_{suffix}.tif"
            with rasterio.open(shutil.copy(source, scenes / name), "r+") as dataset:
                dataset.transform = Affine(3, 0, x, 0, -3, y)
    sr.unlink()
    cells = reflectance.reshape(4, PERIOD_PX // 10, 10, PERIOD_PX // 10, 10).mean((2, 4))
    landsat = np.tile(((cells + 2000) / 0.275).astype(np.uint16), (4 * rows + 2, 7 * columns + 2))
    layers = {f"SR_B{index}": band for index, band in enumerate(landsat, start=2)}
    (reference := directory / "landsat").mkdir()
    x, y = GRID.to_xy(left, top)
    for suffix, band in (layers | {"QA_PIXEL": np.full_like(landsat[0], 21824)}).items():
        name = f"LC08_L2SP_185059_20191012_20200825_02_T1_{suffix}.TIF"
        write_raster(reference / name, band[None], Affine(30, 0, x, 0, -30, y), compress="deflate")


def build_mosaic_command(directory: Path, store: str, *flags: object) -> list[object]:
    inputs = "--imagery", directory / "scenes", "--reference", directory / "landsat"
    outputs = "--store", directory / store, "--name", "benchmark", "--until", "mosaic"
    return ["treecensus", "run", "tree-cover", *inputs, *outputs, *flags]


def format_rmse(path: Path) -> str:
    """Return the formatted reflectance RMSE along a strip that crosses every row of scenes."""
    with rasterio.open(path) as dataset:
        values = dataset.read(window=((0, dataset.height), (7000, 7000 + PERIOD_PX)))
        left, top = map(round, GRID.to_column_row(*dataset.bounds[::3]))
        if values.dtype == np.uint8:
            values = 1e4 * decode_reflectance(values[[2, 1, 0, 3]])
    truth = np.roll(build_true_reflectance(), -left, 2)[
        :, (top + np.arange(values.shape[1])) % PERIOD_PX
    ]
    return f"{np.sqrt(np.mean((values - truth)[:, values[0] > 0] ** 2)) / 1e4:.4f}"


def benchmark_baselines(directory: Path) -> Iterator[ResultRow]:
    write_planet_scenes(directory, 3, 2, noise=20)
    # A small run first, so that numba compilation is not timed.
    time_command(*build_mosaic_command(directory, "warm", "--aoi", "15.1,1.9,15.11,1.91"))
    cost = time_command(*build_mosaic_command(directory, "store"))
    scenes, output_path = directory / "scenes", directory / "baseline.tif"
    ((part, asset),) = read_step_output(directory / "store", "mosaic").get_parts("imagery")
    workload = f"Mosaic of six scenes, {part.box.pixel_count / 1e6:.0f} Mpx"
    rmse = format_rmse(directory / "store" / asset.path)
    for name, goal, *command in (
        (
            "warp and `match_histograms`",
            4,
            "benchmarks.baseline_mosaic",
            scenes,
            directory / "landsat",
        ),
        ("odc-stac, unmatched", 2, "benchmarks.odc_mosaic", scenes),
    ):
        baseline_costs = (
            time_command(*command, output_path),
            time_command(*command, output_path, "--best"),
        )
        accuracy = f"RMSE of reflectance {rmse}; baseline {format_rmse(output_path)}"
        yield ResultRow(workload, cost, name, *baseline_costs, goal, accuracy)


def benchmark_full_tile(directory: Path) -> Iterator[ResultRow]:
    write_planet_scenes(directory, 10, 6, noise=0)
    cost = time_command(
        *build_mosaic_command(directory, "store", "--aoi", ",".join(map(str, TILE.polygon.bounds)))
    )
    ((part, _),) = read_step_output(directory / "store", "mosaic").get_parts("imagery")
    yield ResultRow(
        f"Mosaic of 60 scenes, a full tile of {part.box.pixel_count / 1e6:,.0f} Mpx", cost
    )


def benchmark_scene_selection(_: Path, count: int = 5000) -> Iterator[ResultRow]:
    rng = np.random.default_rng(0)
    window = DateWindow(dt.date(2019, 10, 1), dt.date(2019, 11, 15))
    candidates = []
    for index in range(count):
        x, y = rng.uniform(-0.1, 1.1, 2) + TILE[::-1]
        outline = rotate(shapely.box(x - 0.11, y - 0.07, x + 0.11, y + 0.07), -11)
        quality = SceneQuality(cloud=min(rng.exponential(0.1), 0.3), confidence=rng.uniform(0.7, 1))
        day = window.first + dt.timedelta(int(rng.integers(window.day_count)))
        candidates.append(SceneCandidate(str(index), day, outline, quality))
    for minimum_km2 in (0.01, 100):
        start_time = perf_counter()
        coverage = CoverageGrid(GRID, footprint := GRID.from_lonlat(TILE.polygon), 128)
        selector = SceneSelector(coverage, coverage.gap_mask, minimum_km2)
        selections = select_candidates(
            selector,
            SceneSearchCache(lambda _: candidates, coverage, 30).get_candidates(window),
            window,
            0.5,
        )
        charged_km2 = sum(selection.charge_km2 for _, selection in selections)
        yield ResultRow(
            f"Scene selection from {count:,} scenes, with clips of {minimum_km2:g} km² or more",
            Measurement(perf_counter() - start_time),
            accuracy=f"{100 - selector.missing_pct:.1f} % covered; "
            f"{charged_km2 / (footprint.area * 9e-6):.2f} km² charged per km² of land",
        )
