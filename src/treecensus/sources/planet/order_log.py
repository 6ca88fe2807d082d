"""Per-tile log of Planet order reservations, shared by all runs in the store.

The log is a sequence of numbered entries, each written create-only. If the next number is taken, a
worker must read the new entries and decide again (optimistic concurrency).
"""

import datetime as dt
import json
import re
import uuid
from typing import Literal

import shapely
from pydantic import BaseModel, Field
from shapely import Geometry

from treecensus.errors import InputError
from treecensus.io.store import Store, compute_cache_key
from treecensus.runtime import REQUEST_THREADS, prefetch_map

FORMAT_VERSION = 1
# Outside `data/`, since these files cannot be recomputed.
PLANET_PREFIX = "planet"
_ORDER_LOGS_PREFIX = f"{PLANET_PREFIX}/ledgers"


class OrderReservation(BaseModel):
    """A reservation that permits one order of one clip of one scene."""

    scene: str
    date: dt.date
    # WKT, in longitude and latitude
    clip: str
    charge_km2: float
    harmonize: bool = False
    run: str
    # The requested dates or year of the run.
    season: str

    @property
    def order_name(self) -> str:
        """The order's name at Planet. It must never change between versions."""
        scene_id = re.sub(r"[^0-9A-Za-z_]", "_", self.scene)
        return f"treecensus-{scene_id}-{compute_cache_key(self.clip)}"

    @property
    def geometry(self) -> Geometry:
        return shapely.from_wkt(self.clip)


class OrderOutcome(BaseModel):
    """The result of an order; `failed` may have been charged, `refused` and `withheld` were not."""

    state: Literal["delivered", "failed", "refused", "withheld"]
    reason: str = ""
    # The size in bytes and the checksum of each file, by name.
    files: dict[str, int] = {}
    checksums: dict[str, str] = {}


def read_outcome(store: Store, prefix: str) -> OrderOutcome | None:
    content = store.read(f"{prefix}/outcome.json")
    return None if content is None else OrderOutcome.model_validate_json(content)


class OrderLogEntry(BaseModel):
    format_version: int = FORMAT_VERSION
    # Distinguishes this entry from a concurrent worker's with the same reservations.
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    claims: list[OrderReservation] = []
    # The order names of earlier reservations that Planet rejected, and so did not charge.
    released: list[str] = []
    # (order name, run name) of another run's reservation that this run orders and pays for.
    adopted: tuple[str, str] | None = None
    # The tile's allowance, if it was too small to meet the coverage target.
    short_at_km2: float | None = None


class OrderLog:
    def __init__(self, store: Store, tile: str) -> None:
        self._store, self._prefix = store, f"{_ORDER_LOGS_PREFIX}/{tile}"
        self._entries: list[OrderLogEntry] = []
        self.refresh()

    def refresh(self) -> None:
        while (content := self._store.read(self._next_path)) is not None:
            if json.loads(content)["format_version"] > FORMAT_VERSION:
                path = self._store.get_href(self._next_path)
                raise InputError(f"{path} was written by a newer treecensus. Upgrade treecensus.")
            self._entries.append(OrderLogEntry.model_validate_json(content))

    def append(self, entry: OrderLogEntry) -> bool:
        """Append `entry` and refresh; return False if another writer took its index."""
        is_created = self._store.create(self._next_path, entry.model_dump_json(indent=1).encode())
        self.refresh()
        return is_created

    @property
    def rounds(self) -> list[list[OrderReservation]]:
        """The reservations that were not released, grouped by log entry."""
        rounds: list[list[OrderReservation]] = []
        for entry in self._entries:
            if entry.released:
                rounds = [
                    [clip for clip in reservations if clip.order_name not in entry.released]
                    for reservations in rounds
                ]
            rounds.append(entry.claims)
        return list(filter(None, rounds))

    @property
    def reservations(self) -> list[OrderReservation]:
        return [reservation for reservations in self.rounds for reservation in reservations]

    @property
    def shortfalls_km2(self) -> set[float]:
        return {entry.short_at_km2 for entry in self._entries if entry.short_at_km2 is not None}

    def compute_charged_km2(self, run: str) -> float:
        return sum(reservation.charge_km2 for reservation in self.get_run_reservations(run))

    def get_run_reservations(self, run: str) -> list[OrderReservation]:
        adoptions = {entry.adopted for entry in self._entries}
        return [
            reservation
            for reservation in self.reservations
            if reservation.run == run or (reservation.order_name, run) in adoptions
        ]

    @property
    def _next_path(self) -> str:
        return f"{self._prefix}/{len(self._entries) + 1:05}.json"


def read_tile_accounts(store: Store, run: str) -> dict[str, tuple[float, set[float]]]:
    """Return, per tile, the km² charged to `run` and the allowances that were insufficient."""

    def read_account(tile: str) -> tuple[float, set[float]]:
        order_log = OrderLog(store, tile)
        return order_log.compute_charged_km2(run), order_log.shortfalls_km2

    tiles = sorted(store.list_sizes(_ORDER_LOGS_PREFIX))
    return dict(zip(tiles, prefetch_map(read_account, tiles, REQUEST_THREADS), strict=True))


def check_create_only(store: Store) -> None:
    """Raise InputError if `store` ignores create-only writes, which reservations rely on.

    Some S3 servers ignore the condition and overwrite the object.
    """
    path = f"{PLANET_PREFIX}/create-only-check"
    store.create(path, b"Claims rely on this file being impossible to create twice.\n")
    if store.create(path, uuid.uuid4().hex.encode()):
        raise InputError(
            f"{store.url} does not support create-only writes (If-None-Match), so an order could "
            "be placed twice. Use a store that does."
        )
