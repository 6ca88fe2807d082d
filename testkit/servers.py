"""Fake STAC API, token service and blob store on loopback, modelled on NAIP's providers."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import rasterio
import rasterio.warp
import shapely

HOSTS = (
    "https://planetarycomputer.microsoft.com/api/stac/v1",
    "https://earth-search.aws.element84.com/v1",
)


class LoopbackServer(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class ResponseMixin:
    def log_message(self, *_):
        pass

    def read_json_body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def send_json(self, document, status=200):
        text = json.dumps(document)
        for host in HOSTS:
            text = text.replace(host, self.server.url)
        self.send(status, text.encode(), {"Content-Type": "application/json"})

    def send(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(content),
            "Accept-Ranges": "bytes",
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


class FakeStacProvider(LoopbackServer):
    def __init__(self):
        super().__init__(_ProviderHandler)
        self.root = {
            "type": "Catalog",
            "id": "provider",
            "stac_version": "1.0.0",
            "description": "Synthetic",
            "conformsTo": [
                f"https://api.stacspec.org/v1.0.0/{name}"
                for name in ("core", "item-search", "item-search#query")
            ],
            "links": [
                {
                    "rel": "search",
                    "href": f"{self.url}/search",
                    "type": "application/geo+json",
                    "method": "POST",
                }
            ],
        }
        self.items, self.files, self.searches = [], {}, []
        # If set, a function from request body to result page that replaces the search over `items`.
        self.replay = None
        self.requires_signature = True
        self.tokens, self.token_minutes, self.read_count, self.reads_per_token = [], 45, 0, None
        # Called with the path and first requested byte; returns an HTTP error status or None.
        self.inject_fault = lambda path, start: None

    def add_raster(self, path, collection="naip", asset="image", href=None, **properties):
        """Serve a raster, and list it as an item."""
        self.files[f"/blobs/{path.name}"] = path.read_bytes()
        with rasterio.open(path) as dataset:
            bounds = rasterio.warp.transform_bounds(dataset.crs, "EPSG:4326", *dataset.bounds)
            properties |= {
                "proj:epsg": dataset.crs.to_epsg(),
                "proj:shape": dataset.shape,
                "proj:transform": dataset.transform[:6],
            }
        self.items.append(
            {
                "type": "Feature",
                "id": path.stem,
                "collection": collection,
                "geometry": shapely.box(*bounds).__geo_interface__,
                "properties": {"datetime": "2020-07-15T16:00:00Z"} | properties,
                "assets": {asset: {"href": href or f"{self.url}/blobs/{path.name}"}},
                "links": [],
            }
        )

    def add_item(self, item, directory):
        """Serve `item` with those of its asset files that exist in `directory`."""
        for asset in item["assets"].values():
            if (path := directory / asset["href"].rpartition("/")[2]).is_file():
                self.files[url_path := f"/blobs/{item['id']}/{path.name}"] = path.read_bytes()
                asset["href"] = f"{self.url}{url_path}"
            else:
                asset["href"] = f"{self.url}/absent/{path.name}"
        self.items.append(item)

    def get_page(self, body):
        """Return one item per page regardless of the limit, so that every search paginates."""
        self.searches.append(body)
        if self.replay:
            return self.replay(body)
        start, end = body.get("datetime", "0/9").split("/")
        matches = [
            item
            for item in self.items
            if item["collection"] in body["collections"]
            and shapely.geometry.shape(item["geometry"]).intersects(shapely.box(*body["bbox"]))
            and start[:10] <= (item["properties"]["datetime"] or start)[:10] <= end[:10]
            and all(
                item["properties"].get(k) == condition["eq"]
                for k, condition in body.get("query", {}).items()
            )
        ]
        index = body.get("token", 0)
        next_link = {
            "rel": "next",
            "method": "POST",
            "href": f"{self.url}/search",
            "body": body | {"token": index + 1},
        }
        links = [next_link] if index + 1 < len(matches) else []
        return {"type": "FeatureCollection", "features": matches[index : index + 1], "links": links}


class _ProviderHandler(ResponseMixin, BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.read_json_body()
        if status := self.server.inject_fault(self.path, 0):
            return self.send(status)
        return self.send_json(self.server.get_page(body))

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        start, _, end = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        if status := server.inject_fault(path, int(start)):
            return self.send(status)
        if path.startswith("/token/"):
            server.tokens.append(f"se=soon&sig=SECRET{len(server.tokens)}")
            server.read_count = 0
            expiry = datetime.now(UTC) + timedelta(minutes=server.token_minutes)
            return self.send_json({"token": server.tokens[-1], "msft:expiry": expiry.isoformat()})
        if path not in server.files:
            return self.send_json(server.root) if path == "/" else self.send(404)
        server.read_count += 1
        is_expired = server.read_count > (server.reads_per_token or 1e9)
        if server.requires_signature and (query not in server.tokens[-1:] or is_expired):
            return self.send(403)
        content = server.files[path]
        part = content[int(start) : int(end or len(content)) + 1]
        headers = {"Content-Range": f"bytes {start}-{int(start) + len(part) - 1}/{len(content)}"}
        return self.send(206 if "Range" in self.headers else 200, part, headers)

    do_HEAD = do_GET  # noqa: N815
