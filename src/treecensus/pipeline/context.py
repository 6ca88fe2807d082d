"""The context of a step function: upstream outputs, scratch directory and asset storage."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from treecensus.config import ComputeConfig
from treecensus.geo.grid.mask_grid import to_fine_grid, to_fine_window
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow, group_windows
from treecensus.io.raster.cog import MEDIA_TYPE, RasterFormat
from treecensus.io.raster.multifile import MAX_PART_PX
from treecensus.io.raster.pyramid import PyramidWriter
from treecensus.io.raster.reader import RasterPool
from treecensus.io.store import Store, compute_cache_key, compute_multihash
from treecensus.models.card import PROVENANCE_KEYS
from treecensus.pipeline.catalog.entries import Asset, CatalogEntry, RasterPart
from treecensus.pipeline.catalog.items import build_crs_fields
from treecensus.pipeline.checkpoint import RasterCheckpoint
from treecensus.runtime import prefetch_map

if TYPE_CHECKING:
    import pyarrow as pa

    from treecensus.io.vector.geoparquet import TableWriter

log = logging.getLogger(__name__)
ProgressCallback = Callable[[int, int], None]
# Each writer thread holds two windows in memory.
_MAX_WRITERS = 8


class _WindowGroup(NamedTuple):
    """Windows that share one file per layer; `asset_layers` maps asset names to layers."""

    key: str
    asset_layers: dict[str, str]
    windows: list[PixelWindow]
    writers: list[tuple[RasterPart, PyramidWriter]]


@dataclass
class StepContext:
    store: Store
    output_prefix: str
    scratch_directory: Path
    upstream: list[CatalogEntry]
    compute: ComputeConfig
    pool: RasterPool
    on_progress: ProgressCallback
    assets: dict[str, Asset] = field(default_factory=dict)
    _part_counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        # Propagate the model provenance from the upstream results to this step's files.
        properties = self.upstream[-1].properties if self.upstream else {}
        results = properties.get("treecensus:results", {})
        self.provenance: dict[str, str] = {
            name: results[name] for name in PROVENANCE_KEYS if name in results
        }

    def get_upstream_output(self, step: str) -> CatalogEntry:
        return next(entry for entry in self.upstream if entry.collection == step)

    def track_progress[T](self, items: Iterable[T], total: int) -> Iterator[T]:
        """Yield `items`, reporting progress after each one."""
        for done_count, item in enumerate(items, start=1):
            yield item
            self.on_progress(done_count, total)

    def save_asset(self, file: Path, media_type: str, **asset_fields: Any) -> None:
        """Move a finished file into the store, as the asset named by its stem."""
        self.assets[file.stem] = self._upload_asset(file, media_type, **asset_fields)

    def _upload_asset(self, file: Path, media_type: str, **asset_fields: Any) -> Asset:
        """Upload `file` with its checksum in the name, so that workers cannot collide."""
        checksum, size = compute_multihash(file), file.stat().st_size
        path = f"{self.output_prefix}/{file.stem}.{checksum[4:12]}{file.suffix}"
        self.store.upload(file, path)
        file.unlink()
        return Asset(path=path, media_type=media_type, checksum=checksum, size=size, **asset_fields)

    @contextmanager
    def open_table_writer(
        self, name: str, schema: pa.Schema, crs: str | None, title: str
    ) -> Iterator[TableWriter]:
        """Yield a writer whose table is saved on exit, as GeoParquet if `crs` is given."""
        from treecensus.io.vector import geoparquet

        path = self.scratch_directory / f"{name}.parquet"
        with geoparquet.TableWriter(path, schema, crs, self.provenance) as writer:
            yield writer
        fields = geoparquet.build_table_fields(schema, writer.row_count)
        fields |= build_crs_fields(crs) if crs else {}
        self.save_asset(path, geoparquet.MEDIA_TYPE, title=title, fields=fields)

    def save_rasters(
        self,
        layers: Mapping[str, RasterFormat],
        grid: PixelGrid,
        windows: Sequence[PixelWindow],
        produce_arrays: Callable[[list[PixelWindow]], Iterable[Sequence[NDArray[Any]]]],
        *,
        resumable: bool = False,
        one_metre_layers: Collection[str] = (),
    ) -> None:
        """Stream disjoint `windows` into COGs.

        `produce_arrays` yields one array per layer for each window passed to it. It must not reuse
        its arrays, since compression and uploads run concurrently. If `resumable`, parts saved by
        an earlier attempt are skipped. `one_metre_layers` are on the 1 m grid nested in `grid`.
        """
        parts = []
        max_part_px = MAX_PART_PX // round(grid.pixel_m if one_metre_layers else 1)
        for group in group_windows(windows, max_part_px):
            self._part_counts.update(layers.keys())
            asset_layers = {f"{layer}-{self._part_counts[layer]:03}": layer for layer in layers}
            key = compute_cache_key(list(asset_layers), group)
            parts.append(_WindowGroup(key, asset_layers, group, []))
        uses_checkpoint, prefix = resumable and len(parts) > 1, self.output_prefix
        checkpoint = RasterCheckpoint(self.store, prefix) if uses_checkpoint else None
        saved_assets = dict(checkpoint.parts) if checkpoint else {}
        pending_parts = [part for part in parts if part.key not in saved_assets]
        if resumed_count := len(parts) - len(pending_parts):
            log.info("%d of %d parts of %s are already saved", resumed_count, len(parts), prefix)

        def to_layer_window(layer: str, window: PixelWindow) -> PixelWindow:
            return to_fine_window(window, grid) if layer in one_metre_layers else window

        def open_parts() -> Iterator[tuple[_WindowGroup, PixelWindow]]:
            for part in pending_parts:
                for name, layer in part.asset_layers.items():
                    layer_grid = to_fine_grid(grid) if layer in one_metre_layers else grid
                    layer_windows = [to_layer_window(layer, window) for window in part.windows]
                    extent, raster_format = PixelWindow.from_windows(layer_windows), layers[layer]
                    raster = RasterPart(
                        layer=layer, lattice=layer_grid, box=extent, form=raster_format
                    )
                    path = self.scratch_directory / f"{name}.tif"
                    writer = PyramidWriter(
                        path, layer_grid, extent, raster_format, self.provenance, layer_windows
                    )
                    part.writers.append((raster, writer))
                yield from ((part, window) for window in part.windows)

        def write_window(
            job: tuple[tuple[_WindowGroup, PixelWindow], Sequence[NDArray[Any]]],
        ) -> _WindowGroup | None:
            (part, window), arrays = job
            for (raster, writer), values in zip(part.writers, arrays, strict=True):
                writer.write(to_layer_window(raster.layer, window), values)
            return part if window == part.windows[-1] else None

        def upload_part(part: _WindowGroup) -> None:
            saved_assets[part.key] = {}
            for name in part.asset_layers:
                raster, writer = part.writers.pop(0)
                saved_assets[part.key][name] = self._upload_asset(
                    writer.finish(), MEDIA_TYPE, part=raster
                )
            if checkpoint:
                checkpoint.add_part(part.key, saved_assets[part.key])

        pending_windows = [window for part in pending_parts for window in part.windows]
        jobs = zip(open_parts(), produce_arrays(pending_windows), strict=True)
        thread_count = min(self.compute.thread_count, _MAX_WRITERS)
        # Results are ordered, so a part's last window is returned after all its others.
        with closing(prefetch_map(write_window, jobs, thread_count)) as finished_parts:
            list(prefetch_map(upload_part, filter(None, finished_parts), 1))
        for part in parts:
            self.assets |= saved_assets[part.key]
