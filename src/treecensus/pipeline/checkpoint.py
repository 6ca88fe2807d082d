"""Checkpoint of the raster parts that a task has saved, from which its next attempt resumes."""

from time import monotonic

from pydantic import TypeAdapter

from treecensus.io.store import Store
from treecensus.pipeline.catalog.entries import Asset

# Scattered imagery yields many small parts; a checkpoint after each would double the writes.
INTERVAL_S = 10.0
_PARTS_ADAPTER = TypeAdapter(dict[str, dict[str, Asset]])


class RasterCheckpoint:
    """Saved assets by the key of their windows; any one worker's checkpoint file is valid."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._path = store, f"{prefix}/checkpoint.json"
        self._last_write_time = monotonic()
        saved_parts = _PARTS_ADAPTER.validate_json(store.read(self._path) or "{}")
        sizes = store.list_sizes(prefix) if saved_parts else {}
        self.parts = {
            key: assets
            for key, assets in saved_parts.items()
            if all(asset.is_complete(sizes) for asset in assets.values())
        }

    def add_part(self, key: str, assets: dict[str, Asset]) -> None:
        self.parts[key] = assets
        if monotonic() - self._last_write_time >= INTERVAL_S:
            self._store.write(self._path, _PARTS_ADAPTER.dump_json(self.parts))
            self._last_write_time = monotonic()
