"""Crown extraction from energy rasters to GeoParquet, against a scikit-image baseline."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import rasterio
import shapely

import treecensus
from benchmarks.baseline_crowns import find_crowns
from benchmarks.inputs import write_dead_trees_scene
from benchmarks.runs import prepare_store, read_step_output
from benchmarks.table import ResultRow
from benchmarks.timing import time_call
from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.reader import to_rasterio_window
from treecensus.runtime import count_usable_cores

_SIDE_PX, _BEST_WINDOW_PX = 6144, 2048


def benchmark_crowns(directory: Path) -> Iterator[ResultRow]:
    """Time both sides without startup; the imagery is copied into the store, as NAIP is."""
    for side_px in (512, _SIDE_PX):  # the first size warms up numba and scikit-image
        scene = write_dead_trees_scene(directory / str(side_px), side_px)
        store = prepare_store("mosaic", "dead-trees", scene, scene.parent / "s", copy_imagery=True)
        copy_cost = time_call(lambda store=store: treecensus.step("mosaic", store, "a"))
        treecensus.step("infer", store, "a")
        cost = time_call(lambda store=store: treecensus.step("postprocess", store, "a"))
        baseline_costs = [
            time_call(
                lambda store=store, px=px: _run_baseline(store, px, directory / f"{px}.parquet")
            )
            for px in (_SIDE_PX, _BEST_WINDOW_PX)
        ]
    treecensus.step("summarize", store, "a")
    treecensus.export("crowns", directory / "treecensus.parquet", store, "a")
    accuracy = _format_agreement(
        *(
            geopandas.read_parquet(directory / f"{stem}.parquet")
            for stem in ("treecensus", _SIDE_PX)
        )
    )
    workload = f"Energy to crown table, {_SIDE_PX**2 / 1e6:.0f} Mpx"
    yield ResultRow(workload, cost, "scikit-image", *baseline_costs, 5, accuracy)
    yield ResultRow("Copying that deflate GeoTIFF into the store", copy_cost)


def _run_baseline(store: Path, window_px: int, output_path: Path) -> None:
    """Run the baseline in parallel windows of `window_px`, or in one window if it is large."""
    ((part, energy),) = read_step_output(store, "infer").get_parts("energy")
    ((imagery_part, imagery),) = read_step_output(store, "mosaic").get_parts("imagery")

    def read_window(
        path: str, extent: PixelWindow, window: PixelWindow, bands: list[int]
    ) -> np.ndarray:
        with rasterio.open(store / path) as dataset:
            file_window = window.intersect(extent).shift(-extent.left, -extent.top)
            return dataset.read(bands, window=to_rasterio_window(file_window))

    def find_window_crowns(core: PixelWindow) -> geopandas.GeoDataFrame:
        window = core.pad(MAX_CROWN_RADIUS_PX).intersect(part.box).intersect(imagery_part.box)
        (levels,) = read_window(energy.path, part.box, window, [1])
        image = read_window(imagery.path, imagery_part.box, window, [1, 2, 3])
        georef = part.lattice.get_transform(window), part.lattice.crs
        crowns = find_crowns(levels * (levels != 255), image, *georef)
        return crowns[crowns.centroid.within(part.lattice.to_map(core.polygon))]

    left, top, *_ = imagery_part.box
    cores = [
        window.shift(left, top)
        for window in PixelWindow(0, 0, *imagery_part.box.shape[::-1]).iter_cells(window_px)
    ]
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        pd.concat(pool.map(find_window_crowns, cores)).to_parquet(output_path)


def _format_agreement(crowns: geopandas.GeoDataFrame, baseline: geopandas.GeoDataFrame) -> str:
    shapes, baseline_shapes = (
        shapely.make_valid(table.to_crs(baseline.crs).geometry.to_numpy(), method="structure")
        for table in (crowns, baseline)
    )
    indexes, baseline_indexes = shapely.STRtree(baseline_shapes).query(shapes, "intersects")
    pairs = shapes[indexes], baseline_shapes[baseline_indexes]
    iou = shapely.area(shapely.intersection(*pairs)) / shapely.area(shapely.union(*pairs))
    identical_pct, matched_pct = (
        100 * (iou > threshold).sum() / len(shapes) for threshold in (0.99, 0.5)
    )
    return (
        f"{len(shapes):,} and {len(baseline_shapes):,} crowns; {identical_pct:.1f} % identical, "
        f"{matched_pct:.1f} % with an IoU above 0.5"
    )
