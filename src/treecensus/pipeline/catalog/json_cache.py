"""Cache of a directory of JSON files; a file is read again only if its version changed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import orjson
import shapely

from treecensus.io.store import Store
from treecensus.io.store.lookup import parse_modified_time
from treecensus.runtime import REQUEST_THREADS, prefetch_map
from treecensus.typing import Json


def list_versions(store: Store, directory: str) -> dict[str, str]:
    """Map the stem of each JSON file in `directory` to a version that changes with the file."""
    return {
        name[:-5]: f"{info['size']}-{info.get('ETag') or parse_modified_time(info)}"
        for name, info in store.list_entries(directory).items()
        if name.endswith(".json") and not name.startswith(".")
    }


class JsonCache[T]:
    def __init__(self, store: Store, path: str, parse: Callable[[bytes], T]) -> None:
        self._store, self._path, self._parse = store, path, parse
        self._entries: dict[str, tuple[str, T]] = {}
        self.versions: dict[str, str] = {}

    def refresh_listing(self) -> None:
        self.versions = list_versions(self._store, self._path)

    def get_cached(self, stem: str) -> T | None:
        """Return the cached value of `stem`, possibly stale, without making a request."""
        return entry[1] if (entry := self._entries.get(stem)) else None

    def find_stale(self, stems: Iterable[str]) -> list[str]:
        entries, versions = self._entries, self.versions
        return [
            stem
            for stem in stems
            if stem not in entries or entries[stem][0] != versions.get(stem, "")
        ]

    def load(self, stems: Iterable[str]) -> None:
        def read_entry(stem: str) -> None:
            version = self.versions.get(stem, "")
            content = self._store.read_required(f"{self._path}/{stem}.json")
            self._entries[stem] = version, self._parse(content)

        stale_stems = self.find_stale(stems)
        if len(stale_stems) > 1:
            list(prefetch_map(read_entry, stale_stems, REQUEST_THREADS))
        elif stale_stems:
            read_entry(stale_stems[0])

    def get(self, stem: str) -> T:
        self.load([stem])
        return self._entries[stem][1]


@dataclass
class CachedItem:
    """A STAC item kept as bytes (a tenth of the memory), with frequently used fields parsed."""

    content: bytes
    id: str
    collection: str
    start: datetime
    end: datetime
    bbox: list[float]
    properties: Json
    checksums: list[str | None]
    layers: set[str]

    @classmethod
    def from_bytes(cls, content: bytes) -> CachedItem:
        item = orjson.loads(content)
        properties, assets = item["properties"], item["assets"].values()
        return cls(
            bytes(memoryview(orjson.dumps(item))),  # copy to drop orjson's spare capacity
            item["id"],
            item["collection"],
            datetime.fromisoformat(properties["start_datetime"]),
            datetime.fromisoformat(properties["end_datetime"]),
            item["bbox"],
            {name: value for name, value in properties.items() if name != "treecensus:parameters"},
            [asset.get("file:checksum") for asset in assets],
            {asset["treecensus:layer"] for asset in assets if "treecensus:layer" in asset},
        )

    @property
    def json(self) -> Json:
        item: Json = orjson.loads(self.content)
        return item

    @property
    def results(self) -> dict[str, Any]:
        return dict(self.properties.get("treecensus:results", {}))

    @cached_property
    def sources(self) -> list[tuple[str, str]]:
        """The (part, item ID) pair of each `derived_from` link."""
        links = (link for link in self.json["links"] if link["rel"] == "derived_from")
        paths = (link["href"].removesuffix(".json").split("/") for link in links)
        return [(path[-2], path[-1]) for path in paths]

    @cached_property
    def geometry(self) -> shapely.Geometry:
        return shapely.geometry.shape(self.json["geometry"])
