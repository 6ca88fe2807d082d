"""The pending tasks of a plan, so that a cluster starts no worker for completed tasks."""

from treecensus.pipeline.plan import Run
from treecensus.pipeline.step import ProductPipeline
from treecensus.pipeline.task import TileTasks, build_summary_task, load_tile_tasks
from treecensus.runtime import REQUEST_THREADS, prefetch_map


def find_pending_tiles(
    product: ProductPipeline, run: Run, tiles: list[TileTasks] | None = None
) -> dict[str, int]:
    """Return the number of leading steps that are done for each unfinished tile.

    As a side effect, outputs cached by other runs are committed to `run` and added to `tiles`.
    """

    def count_done_steps(tile_tasks: TileTasks) -> int:
        for done_count, step in enumerate(product.tile_steps):
            if step.name not in tile_tasks.outputs and not tile_tasks.commit_cached_output(step):
                return done_count
        return len(product.tile_steps)

    tiles = tiles or load_tile_tasks(product, run)
    done_counts = prefetch_map(count_done_steps, tiles, REQUEST_THREADS)
    return {
        tile: done_count
        for tile, done_count in zip(run.plan.tiles, done_counts, strict=True)
        if done_count < len(product.tile_steps)
    }


def recommit_outputs(product: ProductPipeline, run: Run) -> list[TileTasks]:
    """Rewrite the STAC item of each complete output without computing; return the tiles."""

    def commit_tile(tile_tasks: TileTasks) -> TileTasks:
        all(tile_tasks.commit_cached_output(step) for step in product.tile_steps)
        return tile_tasks

    tiles = list(prefetch_map(commit_tile, load_tile_tasks(product, run), REQUEST_THREADS))
    if (summary := build_summary_task(product, run, tiles)) and summary.read_cached_output():
        summary.execute()
    return tiles
