"""Fake Planet Data and Orders APIs on loopback, with injectable faults."""

import hashlib
import json
import tempfile
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import shapely
from pyproj import Geod

from testkit.satellites import from_lonlat
from testkit.servers import LoopbackServer, ResponseMixin

API_KEY = "PLAKSECRETKEY"
ORDERS_PATH = "/compute/ops/orders/v2"


class FakePlanetServer(LoopbackServer):
    def __init__(self, landscape, scenes, recordings_directory=None):
        """Use real responses from `recordings_directory` as templates for the synthetic ones."""
        super().__init__(_PlanetHandler)
        self.landscape, self.scenes = (
            landscape,
            {fake_scene.id: fake_scene for fake_scene in scenes},
        )
        self.orders, self.files, self.searches, self.requests = {}, {}, [], []
        self.lock, self.page_size, self.token = threading.RLock(), 100, 0
        # Outcome by scene ID: "partial", "failed", "refused", or "running" (never completes).
        self.order_outcomes, self.omits_masks = {}, False
        # Called with an action ("search", "list", "create", "created", "get" or "download") and a
        # detail. Returns an HTTP status, "cut", "garbled", "unsized" or None. A fault at "created"
        # occurs after the order is stored.
        self.inject_fault = lambda action, detail: None
        self.is_listed = lambda order: True
        self.item_template, self.order_template = (
            (json.loads((recordings_directory / name).read_text()) if recordings_directory else {})
            for name in ("item_20220125_075509_67_1061.json", "order_created_clip_2023.json")
        )

    @property
    def ordered_scene_ids(self):
        """The scene ID of each order, in order of creation."""
        return [order["products"][0]["item_ids"][0] for order in self.orders.values()]

    def list_clips(self, scene_id=None):
        return [
            shapely.geometry.shape(order["tools"][0]["clip"]["aoi"])
            for order, ordered_id in zip(self.orders.values(), self.ordered_scene_ids, strict=True)
            if scene_id in (None, ordered_id)
        ]

    def compute_charged_km2(self, minimum_km2=0):
        areas = (Geod(ellps="WGS84").geometry_area_perimeter(clip)[0] for clip in self.list_clips())
        return sum(max(abs(area) / 1e6, minimum_km2) for area in areas)

    def search_scenes(self, body):
        assert body["item_types"] == ["PSScene"]
        items = [fake_scene.item for fake_scene in self.scenes.values()]
        for item in items:
            item["properties"] = self.item_template.get("properties", {}) | item["properties"]
        self.searches.append(
            [self.item_template | item for item in items if _matches_filter(item, body["filter"])]
        )
        return self.get_page(len(self.searches) - 1, 0)

    def get_page(self, search_index, start):
        end = start + self.page_size
        has_next = end < len(self.searches[search_index])
        next_url = (
            f"{self.url}/data/v1/searches/{search_index}/results?_page={end}" if has_next else None
        )
        return {"features": self.searches[search_index][start:end], "_links": {"_next": next_url}}

    def create_order(self, request):
        clip = shapely.geometry.shape(request["tools"][0]["clip"]["aoi"])
        (scene_id,) = request["products"][0]["item_ids"]
        is_simple = clip.is_valid and not any(p.interiors for p in shapely.get_parts(clip))
        if self.order_outcomes.get(scene_id) == "refused" or not is_simple:
            return None
        if shapely.get_num_coordinates(clip) > 500:
            return None
        assert request["products"][0]["product_bundle"] == "analytic_sr_udm2"
        initial_fields = {"id": str(uuid.uuid4()), "state": "queued", "_links": {}}
        order = (
            self.order_template
            | request
            | initial_fields
            | {"created_on": datetime.now(UTC).isoformat()}
        )
        self.orders[order["id"]] = order
        return order

    def poll_order(self, order_id):
        order = self.orders[order_id]
        scene_id = order["products"][0]["item_ids"][0]
        if order["state"] == "queued":
            order["state"] = "running"
        elif order["state"] == "running":
            order["state"] = self.order_outcomes.get(scene_id, "success")
            order["error_hints"] = [f"no {scene_id}"] * (order["state"] != "success")
            if order["state"] in ("success", "partial"):
                self._deliver_order(order, scene_id)
        results = [
            {"name": name, "location": f"{self.url}/download?token=SECRET{self.token}&n={name}"}
            for name in self.files
            if name.startswith(order_id)
        ]
        return order | {"_links": {"results": results or None}}

    def _deliver_order(self, order, scene_id):
        clip = from_lonlat(order["tools"][0]["clip"]["aoi"])
        manifest_files = []
        with tempfile.TemporaryDirectory() as directory:
            for asset, path in (
                self.scenes[scene_id].write_bundle(self.landscape, Path(directory), clip).items()
            ):
                if asset == "ortho_udm2" and (order["state"] == "partial" or self.omits_masks):
                    continue
                content = self.files[f"{order['id']}/PSScene/{path.name}"] = path.read_bytes()
                digests = {n: hashlib.new(n, content).hexdigest() for n in ("md5", "sha256")}
                annotations = {"planet/item_id": scene_id} | (
                    {"planet/asset_type": asset} if asset else {}
                )
                metadata = {"size": len(content), "digests": digests, "annotations": annotations}
                manifest_files.append({"path": f"PSScene/{path.name}"} | metadata)
        self.files[f"{order['id']}/manifest.json"] = json.dumps({"files": manifest_files}).encode()


def _matches_filter(item, condition):
    filter_type, config = condition["type"], condition["config"]
    value = item["properties"].get(condition.get("field_name"))
    if filter_type == "AndFilter":
        return all(_matches_filter(item, child) for child in config)
    if filter_type == "DateRangeFilter":
        start, acquired, end = map(datetime.fromisoformat, (config["gte"], value, config["lte"]))
        return start <= acquired <= end
    if filter_type == "GeometryFilter":
        return shapely.intersects(*map(shapely.geometry.shape, (config, item["geometry"])))
    if filter_type == "RangeFilter":
        return value <= config["lte"]
    return filter_type in ("PermissionFilter", "AssetFilter")


class _PlanetHandler(ResponseMixin, BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.read_json_body()
        with server.lock:
            if self.path.startswith("/data/v1/quick-search"):
                return self._send_fault("search") or self.send_json(server.search_scenes(body))
            assert self.path == ORDERS_PATH
            if self._send_fault("create", body):
                return None
            if (order := server.create_order(body)) is None:
                return self.send(400, b'{"field": {"Details": [{"message": "no access"}]}}')
            return self._send_fault("created", order) or self.send_json(order, 202)

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        with server.lock:
            if url.path.startswith("/data/v1/searches/"):
                page = server.get_page(int(url.path.split("/")[4]), int(query["_page"]))
                return self._send_fault("search") or self.send_json(page)
            if url.path == ORDERS_PATH:
                matching_orders = [o for o in server.orders.values() if o["name"] == query["name"]]
                page = {"orders": list(filter(server.is_listed, matching_orders)), "_links": {}}
                return self._send_fault("list") or self.send_json(page)
            if url.path.startswith(ORDERS_PATH):
                if (order_id := url.path.rpartition("/")[2]) not in server.orders:
                    return self.send(404)
                return self._send_fault("get", order_id) or self.send_json(
                    server.poll_order(order_id)
                )
            if query["token"] != f"SECRET{server.token}":
                return self.send(401, f"{self.path} has expired".encode())
            content = server.files[query["n"]]
            return self._send_fault("download", query["n"], content) or self.send(200, content)

    def _send_fault(self, action, detail=None, content=b""):
        self.server.requests.append(action)
        if self.headers["Authorization"] != f"api-key {API_KEY}":
            self.send(401, f"bad key {self.headers['Authorization']}".encode())
        elif (fault := self.server.inject_fault(action, detail)) == "cut":
            self.send(200, content[: len(content) // 2], {"Content-Length": len(content)})
        elif fault == "garbled":
            self.send(200, content[::-1])
        elif fault == "unsized":
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)
        elif fault:
            self.send(fault, f"fault at {self.path}".encode())
        else:
            return False
        return True
