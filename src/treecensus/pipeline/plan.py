"""The plan: all inputs and settings of a run's steps, fixed before any step starts."""

import re
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field

from treecensus.config import ComputeConfig
from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.store import Store
from treecensus.models.card import ModelCard
from treecensus.pipeline.catalog.entries import Asset
from treecensus.pipeline.catalog.layout import (
    NAME_PATTERN,
    RUNS_DIRECTORY,
    RunPaths,
    check_store_format,
)
from treecensus.sources.ancillary.landcover import LandCover
from treecensus.sources.base import ImagerySource, SourceReference, TileRequest
from treecensus.sources.registry import get_planned_source
from treecensus.sources.scene import Scene
from treecensus.sources.search import SceneSearch


class TilePlan(BaseModel):
    tile: str
    lattice: PixelGrid
    # Hex WKB of the AOI clipped to the tile's surroundings; None if the AOI contains them.
    area: str | None
    scenes: list[Scene]
    landcover: LandCover | None
    footprint: dict[str, Any]
    start: datetime
    end: datetime
    # The remaining fields apply to satellite imagery, whose scenes the mosaic step selects.
    window: DateWindow | None = None
    reference: list[Scene] = []
    # The tile's share of the budget, and the number of increases after it was exhausted.
    allowance_km2: float | None = None
    top_ups: int = 0

    @property
    def ancillary_scenes(self) -> list[Scene]:
        return [*(self.landcover.scenes if self.landcover else ()), *self.reference]

    def build_request(
        self, run_name: str, source: SourceReference | None, search: SceneSearch | None
    ) -> TileRequest:
        return TileRequest(
            run_name=run_name,
            tile_id=self.tile,
            grid=self.lattice,
            footprint=self.footprint,
            scenes=self.scenes,
            source=source,
            search=search,
            date_window=self.window,
            allowance_km2=self.allowance_km2,
        )


class Plan(BaseModel):
    name: str
    product: str
    step_versions: dict[str, int]
    # The product-specific settings. Those that select inputs are resolved into the other fields.
    method: dict[str, Any]
    precision: str
    copy_imagery: bool
    year: int | None
    card: ModelCard
    model: Asset
    labels: Asset | None
    # The ancillary layers, by the name of their setting, and the thresholds of the analyses.
    layers: dict[str, Asset] = {}
    rules: dict[str, Any] = {}
    equal_area_crs: str
    # The tile plans are the lines of one file: its checksum, and each tile's byte range.
    tiles_key: str
    tiles: dict[str, tuple[int, int]]
    # The approximate number of pixels that each tile maps, before land-cover masking.
    tile_pixels: dict[str, int]
    tiles_without_imagery: list[str]
    imagery_km2: float
    # The imagery is reflectance or another data type, rather than 8-bit aerial imagery.
    is_reflectance: bool = False
    # Both are estimates if the mosaic step searches for scenes. Minimum charges are included.
    expected_scenes: int = 0
    order_km2: float = 0
    until: str | None = None
    # Omitted if None, so that plans from before this field keep their keys.
    source: SourceReference | None = Field(None, exclude_if=lambda source: source is None)
    search: SceneSearch | None = None
    budget_km2: float | None = None
    # The ids of the input items, by collection.
    inputs: dict[str, list[str]]

    def get_source(self) -> ImagerySource:
        return get_planned_source(self.source, self.search)

    def check_budget(self) -> None:
        self.get_source().check_budget(self.budget_km2)

    def get_layer_paths(self, *names: str) -> dict[str, str]:
        """Return the content-addressed path of each layer in `names` that the plan has."""
        return {name: self.layers[name].path for name in names if name in self.layers}


class _PlanPointer(BaseModel):
    plan: str
    compute: ComputeConfig


class Run:
    """A plan in its store."""

    def __init__(self, store: Store, key: str, plan: Plan, compute: ComputeConfig) -> None:
        self.store, self.key, self.plan, self.compute = store, key, plan, compute
        self.paths = RunPaths(plan.name)
        self.plan_directory = self.paths.get_plan_directory(key)
        self.tiles_path = f"{self.plan_directory}/tiles.jsonl"

    @classmethod
    def open(cls, store_url: str, name: str, key: str | None = None) -> Run:
        """Open the plan `key` of the run `name`, by default its current plan."""
        store, paths = Store(store_url), RunPaths(check_run_name(name))
        check_store_format(store)
        if (content := store.read(paths.pointer_path)) is None:
            run_names = ", ".join(sorted(store.list_sizes("runs"))) or "none"
            raise InputError(f"{store_url} has no run named {name}. Available runs: {run_names}.")
        pointer = _PlanPointer.model_validate_json(content)
        key = key or pointer.plan
        plan = Plan.model_validate_json(
            store.read_required(f"{paths.get_plan_directory(key)}/plan.json")
        )
        return cls(store, key, plan, pointer.compute)

    @classmethod
    def from_url(cls, url: str) -> Run:
        """Open the plan at `url`, even if its run has been replanned since."""
        if not (match := re.fullmatch(rf"(.+)/{RUNS_DIRECTORY}/([^/]+)/plans/(\w+)", unquote(url))):
            raise InputError(
                f"Invalid plan URL {url}: expected STORE/{RUNS_DIRECTORY}/NAME/plans/KEY."
            )
        return cls.open(*match.groups())

    @property
    def url(self) -> str:
        """The plan's URL, percent-encoded so that it needs no quoting in YAML or pod arguments."""
        return quote(self.store.get_href(self.plan_directory), safe=":/")

    def save(self, tiles_jsonl: bytes) -> None:
        """Store the plan, then update the run's pointer to make it the current one."""
        self.store.write(self.tiles_path, tiles_jsonl)
        self.store.write(f"{self.plan_directory}/plan.json", self.plan.model_dump_json().encode())
        pointer = _PlanPointer(plan=self.key, compute=self.compute)
        self.store.write(
            self.paths.pointer_path, pointer.model_dump_json(indent=1, exclude_none=True).encode()
        )

    def read_tile_plan(self, tile: str) -> TilePlan:
        if tile not in self.plan.tiles:
            raise InputError(
                f"The run {self.plan.name} has no tile {tile}. `treecensus status` lists its tiles."
            )
        return TilePlan.model_validate_json(
            self.store.read_required(self.tiles_path, self.plan.tiles[tile])
        )


def serialize_tile_plans(tiles: list[TilePlan]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """Serialize `tiles` as JSON Lines, with byte ranges so that a worker reads only its tile."""
    lines = [f"{tile.model_dump_json()}\n".encode() for tile in tiles]
    byte_ranges = pairwise(accumulate(map(len, lines), initial=0))
    return b"".join(lines), dict(zip((tile.tile for tile in tiles), byte_ranges, strict=True))


def check_run_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"The run name {name!r} must be up to 63 letters, digits, dots, hyphens or "
            "underscores, and start and end with a letter or digit."
        )
    return name
