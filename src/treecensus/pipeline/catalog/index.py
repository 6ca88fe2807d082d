"""The stac-geoparquet index of a run's items."""

import json
import posixpath
import tempfile
from pathlib import Path

from stac_geoparquet.arrow import parse_stac_items_to_arrow, to_parquet

from treecensus.io.store import Store, compute_multihash
from treecensus.io.vector.geoparquet import MEDIA_TYPE
from treecensus.pipeline.catalog.entries import Asset
from treecensus.pipeline.catalog.items import to_relative_href
from treecensus.pipeline.catalog.layout import RunPaths
from treecensus.typing import Json

# These have no fixed schema across items, so they are stored as JSON strings.
_FREE_FORM_PROPERTIES = ("treecensus:parameters", "treecensus:results", "treecensus:card")


def write_index(store: Store, run: RunPaths, items: list[Json]) -> Asset:
    with tempfile.TemporaryDirectory() as directory:
        local_path = Path(directory, "index.parquet")
        rows = parse_stac_items_to_arrow(
            [_to_index_row(item, run) for item in items], chunk_size=len(items)
        )
        to_parquet(rows, local_path, compression="zstd")
        checksum = compute_multihash(local_path)
        path = f"{run.directory}/items-{checksum[4:16]}.parquet"
        store.upload(local_path, path)
        return Asset(
            path=path,
            media_type=MEDIA_TYPE,
            roles=("collection-mirror",),
            title="Every item of the run",
            checksum=checksum,
            size=local_path.stat().st_size,
        )


def _to_index_row(item: Json, run: RunPaths) -> Json:
    """Return `item` with its hrefs relative to the index file."""
    item_directory = f"{run.directory}/{item['collection'].partition(':')[2]}"

    def rebase_href(reference: Json) -> Json:
        if not reference["href"].startswith("."):
            return reference
        path = posixpath.normpath(f"{item_directory}/{reference['href']}")
        return reference | {"href": to_relative_href(path, run.pointer_path)}

    properties = {
        name: json.dumps(value) if name in _FREE_FORM_PROPERTIES else value
        for name, value in item["properties"].items()
    }
    return item | {
        "properties": properties,
        "assets": {name: rebase_href(asset) for name, asset in item["assets"].items()},
        "links": [rebase_href(link) for link in item["links"]],
    }
