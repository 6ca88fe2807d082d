"""Time and peak memory of analysing 100 million synthetic crowns in 68 tiles.

Every tile is fully observed and covered by zones, nine years of survey polygons, and fires. Crowns
and cells are generated at random instead of extracted, with outlines only at tile borders. The
later steps are the real ones. The tile timings include the generation.
"""

import argparse
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import geopandas
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

import treecensus
from benchmarks.table import HEADER, ResultRow, format_goal
from benchmarks.timing import time_command
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.rasterize import rasterize_mask
from treecensus.geo.grid.tiles import Tile
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.vector.geoparquet import ROWS_PER_GROUP, set_geometries
from treecensus.pipeline.ancillary import AncillaryReader
from treecensus.pipeline.results import RunResults
from treecensus.pipeline.steps.mosaic import MosaicReader
from treecensus.pipeline.task import TileTasks
from treecensus.products.dead_trees.zonal import FRAGMENT_DTYPE, DeadTreesZonalAccumulator
from treecensus.products.registry import open_run
from treecensus.runtime import configure_allocator

TILE_COUNT, CROWN_COUNT = 68, 100_000_000
GOAL_S, GOAL_GB = 600, 4
# Similar to the densities in California.
SURVEYS_PER_TILE, FIRES_PER_TILE = 4400, 50
AGENTS = [11002, 11006, 11050, 15000, 22000, 41014, 50003, 70001]
# Crowns within this distance of a tile border are shared with the neighbouring tile.
BORDER_DEGREES = 3e-4


def write_inputs(directory: Path, count: int) -> dict:
    """Write the inputs of a run whose imagery has an extent but no pixels; return its settings."""
    rng = np.random.default_rng(0)
    tiles = [Tile(34 + index // 8, -124 + index % 8) for index in range(count)]
    area, pixel_degrees = shapely.union_all([tile.polygon for tile in tiles]), 0.6 / 100_000
    west, south, east, north = area.buffer(0.1).bounds
    bands = "".join(f'<VRTRasterBand dataType="Byte" band="{n}"/>' for n in (1, 2, 3, 4))
    (directory / "imagery_2020.vrt").write_text(
        f'<VRTDataset rasterXSize="{(east - west) // pixel_degrees:.0f}" '
        f'rasterYSize="{(north - south) // pixel_degrees:.0f}"><SRS>EPSG:4326</SRS>'
        f"<GeoTransform>{west},{pixel_degrees},0,{north},0,{-pixel_degrees}</GeoTransform>"
        f"{bands}</VRTDataset>"
    )

    def write_layer(name, shapes, **fields):
        frame = geopandas.GeoDataFrame(fields, geometry=shapes, crs=4326)
        frame.to_file(path := directory / f"{name}.gpkg")
        return path

    def generate_points(per_tile):
        corners = np.repeat([tile[::-1] for tile in tiles], per_tile, axis=0)
        return shapely.points(corners + rng.random(corners.shape))

    def generate_polygons(per_tile, radius, quad_segs):
        radii = radius * rng.lognormal(0, 0.6, per_tile * count)
        years = rng.integers(2012, 2021, len(radii))
        return shapely.buffer(generate_points(per_tile), radii, quad_segs=quad_segs), years

    # Counties with sinuous borders and a vertex every 100 m.
    counties = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(generate_points(2))))
    counties = shapely.segmentize(counties & area.buffer(0.5), 0.001)
    counties = shapely.transform(counties, lambda xy: xy + 0.003 * np.sin(200 * xy[:, ::-1]))
    surveys, years = generate_polygons(SURVEYS_PER_TILE, 0.003, 8)
    fires, fire_years = generate_polygons(FIRES_PER_TILE, 0.02, 256)
    agents = rng.choice(AGENTS, len(years))
    return {
        "imagery": directory / "imagery_2020.vrt",
        "aoi": write_layer("area", [area]),
        "zones": write_layer("zones", counties),
        "analysis": {
            "surveys": write_layer("surveys", surveys, SURVEY_YEAR=years, DCA_CODE=agents),
            "fires": write_layer("fires", fires, YEAR_=fire_years),
        },
    }


def build_crown_table(rng, tile: Tile, lonlat: np.ndarray, first_id: int) -> pa.Table:
    count = len(lonlat)
    return pa.table(
        {
            "id": pc.cast(pa.array(np.arange(count) + first_id), pa.string()),
            "tile": pa.repeat(tile.name, count),
            "area_m2": rng.integers(10, 300, count) * 0.36,
            "stage": pa.array(["grey", "brown"]).take((rng.random(count) < 0.2).astype("i1")),
            "eccentricity": rng.random(count).round(4),
            "longitude": lonlat[:, 0],
            "latitude": lonlat[:, 1],
        }
    )


def generate_border_crowns(tile: Tile, per_edge: int) -> np.ndarray:
    """Generate crown positions with a seed per edge, so that neighbouring tiles share them."""
    positions = []
    for east, north, axis in ((0, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1)):
        corner = np.array([tile.west + east, tile.south + north])
        rng = np.random.default_rng([*abs(corner), axis])
        offsets = rng.uniform((0.001, -BORDER_DEGREES), (0.999, BORDER_DEGREES), (per_edge, 2))
        positions.append(corner + offsets[:, :: 1 - 2 * axis])
    return np.concatenate(positions)


def generate_tile(parameters, context, count: int) -> dict:
    """Replace postprocess: generate random crowns, then run the same zonal analyses."""
    tile_mask = MosaicReader(context).tile_mask
    tile, accumulator = tile_mask.tile, DeadTreesZonalAccumulator(parameters, context, tile_mask)
    rng = np.random.default_rng([tile.south, -tile.west])
    positions = generate_border_crowns(tile, round(2 * BORDER_DEGREES * count))
    is_owned = tile_mask.is_in_tile(*positions.T)
    border = build_crown_table(rng, tile, positions, count)
    shapes = shapely.buffer(shapely.points(positions), 3e-5, quad_segs=4)
    border_table = accumulator.annotate_crowns(
        set_geometries(border.add_column(2, "owned", pa.array(is_owned)), shapes)
    )
    with context.open_table_writer("border", border_table.schema, "EPSG:4326", "") as writer:
        writer.write(border_table)
    owned_table = accumulator.annotate_crowns(border.filter(is_owned))
    interior_count = count - is_owned.sum()
    with context.open_table_writer("crowns", owned_table.schema, None, "") as writer:
        writer.write(owned_table)
        # Write in strips, in the order of real windows.
        for start in range(0, interior_count, ROWS_PER_GROUP):
            stop = min(start + ROWS_PER_GROUP, interior_count)
            fractions = rng.uniform(
                (0, start / interior_count), (1, stop / interior_count), (stop - start, 2)
            )
            lonlat = np.add(tile[::-1], BORDER_DEGREES + fractions * (1 - 2 * BORDER_DEGREES))
            writer.write(accumulator.annotate_crowns(build_crown_table(rng, tile, lonlat, start)))

    zones = AncillaryReader(parameters.layers, context).read_zones().overlay
    for cell_m in (30, 100):
        grid = PixelGrid.from_origin(parameters.equal_area_crs, cell_m)
        outline = grid.from_lonlat(tile.polygon)
        grid_zones = zones.project_to_grid(grid, tile.padded_polygon)
        for window in PixelWindow.from_bounds(outline.bounds).iter_cells(30_000 // cell_m):
            rows, columns = np.nonzero(mask := rasterize_mask(outline, window))
            cells = np.empty(len(rows), FRAGMENT_DTYPE)
            cells["row"], cells["column"] = rows + window.top, columns + window.left
            cells["zone"] = grid_zones.rasterize_window(window)[mask]
            cells["observed_m2"] = cell_m**2
            fragments = [cells[:0], cells[:0]]
            fragments[cell_m == 100] = cells
            accumulator.add_fragments(fragments)
    return {"crs": tile_mask.grid.crs, "observed_m2": accumulator.save_sums()}


def run_tiles(store: str, crown_count: int) -> None:
    configure_allocator()
    product, run = open_run(store, "run")
    crowns_per_tile = -(-crown_count // len(run.plan.tiles))
    mock_steps = {
        "infer": lambda *_: {},
        "postprocess": lambda *args: generate_tile(*args, crowns_per_tile),
    }

    def run_tile(name):
        tile_tasks = TileTasks(product, run, name)
        for step in product.tile_steps:
            tile_tasks.execute_step(
                replace(step, function=mock_steps.get(step.name, step.function))
            )

    with ThreadPoolExecutor(run.compute.workers) as pool:
        list(pool.map(run_tile, run.plan.tiles))


def benchmark_summary(directory: Path, tile_count: int = TILE_COUNT) -> Iterator[ResultRow]:
    store, crown_count = directory / "store", CROWN_COUNT * tile_count // TILE_COUNT
    treecensus.plan(
        "dead-trees", **write_inputs(directory, tile_count), store=store, name="run", estimate=False
    )
    tiles_cost = time_command("benchmarks.summary", "--generate", crown_count, store)
    yield ResultRow(
        f"Zone and agent overlay of {crown_count:,} synthetic crowns in {tile_count} tiles",
        tiles_cost,
    )
    summary_cost = time_command(
        "treecensus", "step", "summarize", "--store", store, "--name", "run"
    )
    yield ResultRow("`summarize`", summary_cost)

    results = RunResults(*open_run(store, "run"))
    total_cost = tiles_cost.combine_with(summary_cost)
    total, *zones = results.read_table("zones")["dead_trees"].drop_null().to_pylist()
    agents = results.read_table("agents").to_pandas().query("zone == 'all' and level == 3")
    assert total == sum(zones) == agents["dead_trees"].sum(), (
        "dead_trees totals differ between the run, zones and agents"
    )
    is_met = total_cost.seconds < GOAL_S and total_cost.peak_gb < GOAL_GB
    goal = format_goal(f"{GOAL_S} s and {GOAL_GB} GB", is_met) if tile_count == TILE_COUNT else ""
    accuracy = f"{len(zones)} zones and {len(agents)} agent groups sum to {total:,}"
    yield ResultRow("Total", total_cost, goal=goal, accuracy=accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiles",
        type=int,
        default=TILE_COUNT,
        help="number of tiles; the crown count per tile is constant",
    )
    parser.add_argument("--generate", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.generate:
        run_tiles(arguments.generate[1], int(arguments.generate[0]))
        return
    with tempfile.TemporaryDirectory() as directory:
        print(HEADER, *benchmark_summary(Path(directory), arguments.tiles), sep="\n")


if __name__ == "__main__":
    main()
