"""Cost estimation for a plan, by timing its steps on a small sample in a temporary store.

The sample never comes from a provider or a bucket, so that estimating incurs no charges.
"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from shapely import Geometry

from treecensus.geo.crowns.energy import MAX_CROWN_RADIUS_PX
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.pyramid import write_raster
from treecensus.io.store import is_local
from treecensus.pipeline.config import RunConfig
from treecensus.pipeline.plan import Plan, Run, TilePlan
from treecensus.pipeline.planner import make_plan
from treecensus.pipeline.prices import PriceConfig
from treecensus.pipeline.status import RunStatus
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.steps import mosaic
from treecensus.pipeline.steps.tile_mask import TileMask
from treecensus.pipeline.task import Task, TileTasks, build_summary_task
from treecensus.sources.base import OrderCost, TileRequest

_SECONDS_PER_HOUR = 3600
# Two windows per side, so that the margin overhead matches that of a real run.
_CPU_SAMPLE_PX, _GPU_SAMPLE_PX = 1500, 8000
# The extra CPU time to decode and match 16-bit scenes and their masks, relative to copying the
# 8-bit sample: half of the CPU time of `python -m benchmarks mosaic`.
_SATELLITE_CPU_S_PER_PX = 3e-8
# The centre of a tile.
_SYNTHETIC_ORIGIN = "EPSG:32631", 440_000, 5_050_000
_is_sampling = ContextVar("is_sampling", default=False)


class CostEstimate(BaseModel):
    """The estimate for the whole plan, including completed tasks, before land-cover masking."""

    tiles: int
    scenes: int
    imagery_km2: float
    planet_km2: float
    # From a provider or a bucket, uncompressed.
    download_bytes: int
    stored_bytes: int
    # Core-hours at full utilization.
    cpu_hours: float
    # None if inference was timed on a CPU, and so counts among the CPU hours.
    gpu_hours: float | None
    sample: Literal["imagery", "synthetic"]
    # By price name; None where the price was not given. Storage is for one month.
    costs: dict[str, float | None]
    total_cost: float | None


class PlanStatus(RunStatus):
    estimate: CostEstimate | None = None


class _SampleProfile(NamedTuple):
    """`usage` has a row (CPU seconds, GPU seconds, bytes) for the tile steps and the summary."""

    pixel_count: int
    usage: NDArray[np.float64]


def estimate_cost(product: ProductPipeline, run: Run, config: RunConfig) -> CostEstimate:
    plan, product = run.plan, product.truncate_steps(run.plan.until)
    on_gpu = product.has_inference(plan.until) and _has_gpu(config)
    side_px = (_GPU_SAMPLE_PX if on_gpu else _CPU_SAMPLE_PX) / plan.card.architecture.window_divisor
    with tempfile.TemporaryDirectory(prefix="treecensus-") as directory, _suppress_warnings():
        local_sample = _find_local_sample(run, side_px)
        source, grid = local_sample or _write_synthetic_sample(plan, Path(directory), side_px)
        # Only these settings are copied, so that none can make the sample run contact a provider.
        settings = config.model_dump(include={*plan.method, "name", "until", "bands", "scale"})
        settings |= {
            "store": f"{directory}/store",
            "model": config.model or "bundled",
            "copy_imagery": plan.copy_imagery,
            "compute": config.compute.model_copy(update={"device": "auto" if on_gpu else "cpu"}),
            **source,
        }

        def profile_width(width_px: float) -> _SampleProfile:
            window = PixelWindow(0, 0, 0, 0).pad(round(width_px / 2))
            aoi = ",".join(map(str, grid.to_lonlat(window.polygon).bounds))
            return _profile_run(product, product.config_class(**settings, aoi=aoi), on_gpu)

        # The first run loads the libraries and the model; the second measures the per-tile
        # overhead. A GPU also needs a warm-up on large windows, so on a GPU the first run is large.
        width_px = max(side_px - 2 * MAX_CROWN_RADIUS_PX, 128)
        _, small_profile, large_profile = map(
            profile_width, (width_px + 2 if on_gpu else 8, 16, width_px)
        )
    extra_pixel_count = large_profile.pixel_count - small_profile.pixel_count
    rates = (large_profile.usage - small_profile.usage).clip(min=0) / extra_pixel_count
    overhead = (small_profile.usage - rates * small_profile.pixel_count).clip(min=0)
    pixel_count, order = sum(plan.tile_pixels.values()), _refine_imagery_cost(run)
    cpu_s, gpu_s, stored_bytes = (
        rates.sum(axis=0) * pixel_count + overhead[0] * len(plan.tiles) + overhead[1]
    )
    cpu_s += pixel_count * _SATELLITE_CPU_S_PER_PX if plan.search else 0
    delivered_bytes = order.area_km2 * plan.get_source().delivered_bytes_per_km2
    stored_bytes += delivered_bytes
    cpu_hours, gpu_hours = cpu_s / _SECONDS_PER_HOUR, gpu_s / _SECONDS_PER_HOUR
    costs = _compute_costs(
        config.prices,
        cpu_hour=cpu_hours,
        gpu_hour=gpu_hours,
        gb_month=stored_bytes / 1e9,
        planet_km2=order.area_km2,
    )
    known_costs = [cost for cost in costs.values() if cost is not None]
    return CostEstimate(
        tiles=len(plan.tiles),
        scenes=order.scene_count,
        imagery_km2=plan.imagery_km2,
        planet_km2=order.area_km2,
        download_bytes=round(delivered_bytes or _estimate_download_bytes(run)),
        stored_bytes=round(stored_bytes),
        cpu_hours=cpu_hours,
        gpu_hours=gpu_hours if on_gpu else None,
        sample="imagery" if local_sample else "synthetic",
        costs=costs,
        total_cost=sum(known_costs) if known_costs else None,
    )


def _refine_imagery_cost(run: Run) -> OrderCost:
    plan = run.plan

    def load_tile(tile_id: str) -> tuple[TileRequest, Geometry]:
        tile = run.read_tile_plan(tile_id)
        outline_px = TileMask(tile_id, tile.lattice, tile.area).outline_px
        return tile.build_request(plan.name, plan.source, plan.search), outline_px

    planned = OrderCost(plan.expected_scenes, plan.order_km2)
    return plan.get_source().refine_cost(planned, plan.budget_km2, plan.tile_pixels, load_tile)


def _estimate_download_bytes(run: Run) -> int:
    plan, scenes = run.plan, _read_largest_tile(run).scenes
    if scenes and all(is_local(scene.href) for scene in scenes):
        return 0
    return sum(plan.tile_pixels.values()) * len(plan.card.bands) * (1 + plan.is_reflectance)


def _read_largest_tile(run: Run) -> TilePlan:
    return run.read_tile_plan(max(run.plan.tile_pixels, key=run.plan.tile_pixels.__getitem__))


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress log warnings about the sample, which would be mistaken for the run's."""

    def should_emit(record: logging.LogRecord) -> bool:
        is_from_sample = _is_sampling.get() and record.name.startswith("treecensus")
        return record.levelno >= logging.ERROR or not is_from_sample

    # On handlers, because a logger's filters do not apply to the records of its children.
    handlers = [*logging.getLogger("treecensus").handlers, *logging.root.handlers]
    with ExitStack() as stack, _is_sampling.set(True):
        for handler in filter(None, [*handlers, logging.lastResort]):
            handler.addFilter(should_emit)
            stack.callback(handler.removeFilter, should_emit)
        yield


def _compute_costs(prices: PriceConfig, **amounts: float) -> dict[str, float | None]:
    return {
        name: None if (price := getattr(prices, name)) is None else price * amount
        for name, amount in amounts.items()
        if amount
    }


def _has_gpu(config: RunConfig) -> bool:
    from treecensus.models.devices import select_device

    return config.compute.device != "cpu" and select_device("auto").type == "cuda"


def _find_local_sample(run: Run, side_px: float) -> tuple[dict[str, Any], PixelGrid] | None:
    """Return a large enough local scene, and a grid whose origin is the sample's centre."""
    if run.plan.search:  # its mosaic would fetch a reference, or order scenes
        return None
    tile = _read_largest_tile(run)
    for scene in tile.scenes:
        if is_local(scene.href):
            outline = tile.lattice.project_from_grid(scene.outline, scene.lattice)
            if not (interior := outline.buffer(-side_px / 2, join_style="mitre")).is_empty:
                centre = interior.representative_point()
                origin = tile.lattice.to_xy(round(centre.x), round(centre.y))
                grid = PixelGrid.from_origin(tile.lattice.crs, tile.lattice.pixel_m, *origin)
                return {"imagery": scene.href}, grid
    return None


def _write_synthetic_sample(
    plan: Plan, directory: Path, side_px: float
) -> tuple[dict[str, Any], PixelGrid]:
    """Write noisy patches, whose compression ratio is similar to that of real imagery."""
    crs, *origin = _SYNTHETIC_ORIGIN
    grid = PixelGrid.from_origin(crs, plan.card.pixel_m, *origin)
    window = PixelWindow(0, 0, 0, 0).pad(16 * round(max(side_px, 512) / 32 + 1))
    rng, band_count = np.random.default_rng(0), len(plan.card.bands)
    patches = rng.integers(40, 200, (band_count, *np.array(window.shape) // 16), np.uint8)
    noise = rng.integers(0, 24, (band_count, *window.shape), np.uint8)
    raster_format = RasterFormat(plan.card.bands, "uint8", 0, "AVERAGE", "DEFLATE")
    values = patches.repeat(16, 1).repeat(16, 2) + noise
    write_raster(path := directory / "sample.tif", grid, window, raster_format, values)
    return {"imagery": str(path), "bands": None, "scale": None}, grid


def _profile_run(product: ProductPipeline, config: RunConfig, on_gpu: bool) -> _SampleProfile:
    def measure_task(task: Task) -> tuple[float, float, int]:
        cpu_start, wall_start = process_time(), perf_counter()
        entry = task.execute()
        size_bytes = sum(asset.size or 0 for asset in entry.assets.values())
        if on_gpu and task.step.resources.uses_gpu:
            return 0, perf_counter() - wall_start, size_bytes
        return process_time() - cpu_start, 0, size_bytes

    run, usage, pixel_count = make_plan(product, config), np.zeros((2, 3)), 0
    tiles = [TileTasks(product, run, name, is_started=False) for name in run.plan.tiles]
    for tile_tasks in tiles:
        for step in product.tile_steps:
            usage[0] += measure_task(tile_tasks.build_task(step))
            tile_tasks.execute_step(step)
        pixel_count += tile_tasks.outputs[mosaic.NAME].properties["treecensus:results"]["pixels"]
    if summary := build_summary_task(product, run, tiles):
        usage[1] = measure_task(summary)
    return _SampleProfile(pixel_count, usage)
