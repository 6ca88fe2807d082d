"""Asset downloads with range support; a request names a catalog item, never a store path."""

import re
from collections.abc import Iterator

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from treecensus.io.store import Store
from treecensus.pipeline.catalog.layout import RunPaths
from treecensus.server.dashboard.layers import get_asset_path
from treecensus.server.dashboard.monitor import ResourceNotFoundError
from treecensus.server.serializers import is_imagery
from treecensus.server.stac import STAC_PREFIX

_CHUNK_BYTES = 4 * 2**20


def add_asset_routes(app: FastAPI, store: Store, *, public: bool) -> None:
    def find_asset(run: str, part: str, item: str, file: str) -> tuple[str, int, str]:
        is_safe = all(re.fullmatch(r"[\w-][\w.-]{0,199}", n, re.ASCII) for n in (run, part, item))
        content = store.read(RunPaths(run).get_item_path(part, item)) if is_safe else None
        for name, asset in orjson.loads(content or b"{}").get("assets", {}).items():
            path = get_asset_path(asset, RunPaths(run).get_part_directory(part))
            if path and path.endswith(f"/{file}") and not (public and is_imagery(name, asset)):
                return path, asset["file:size"], asset["type"]
        raise ResourceNotFoundError("The catalog lists no such asset.")

    @app.api_route(
        f"{STAC_PREFIX}/assets/{{run}}/{{part}}/{{item}}/{{file}}", methods=["GET", "HEAD"]
    )
    def get_asset(run: str, part: str, item: str, file: str, request: Request) -> Response:
        path, size, media_type = find_asset(run, part, item, file)
        byte_range = _parse_range(request.headers.get("range", ""), size)
        start, stop = byte_range or (0, size)
        if byte_range and start >= stop:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        headers = {
            "Accept-Ranges": "bytes",
            "Content-Length": str(stop - start),
            **({"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if byte_range else {}),
            **({"Access-Control-Allow-Origin": "*"} if public else {}),
        }

        def read_chunks() -> Iterator[bytes]:
            for offset in range(start, stop, _CHUNK_BYTES) if request.method == "GET" else ():
                yield store.read_required(path, (offset, min(offset + _CHUNK_BYTES, stop)))

        return StreamingResponse(read_chunks(), 206 if byte_range else 200, headers, media_type)


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Parse a single-range `header` into (start, stop), or return None to send the whole file."""
    match = re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", header)
    if not match or not any(match.groups()):
        return None
    if not match[1]:
        return max(size - int(match[2]), 0), size
    return int(match[1]), min(int(match[2]) + 1, size) if match[2] else size
