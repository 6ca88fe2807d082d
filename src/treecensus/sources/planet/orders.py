"""Placing and downloading reserved orders, each at most once.

Planet accepts no idempotency key, so a create-only marker precedes each submission. An order is
resubmitted only if Planet lists none with its name `settle_s` after the last marker.
"""

import datetime as dt
import hashlib
import json
import logging
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import shapely
from pydantic import BaseModel

from treecensus.errors import StorageError, format_error
from treecensus.io.store import Store, compute_multihash
from treecensus.runtime import ContextThreadPool
from treecensus.sources.config import PlanetConfig
from treecensus.sources.planet.client import (
    BUNDLE,
    ITEM_TYPE,
    PlanetClient,
    PlanetNotFoundError,
    RequestNotAcceptedError,
    RequestRejectedError,
    TransientError,
    call_with_retries,
)
from treecensus.sources.planet.order_log import (
    PLANET_PREFIX,
    OrderOutcome,
    OrderReservation,
    read_outcome,
)
from treecensus.typing import Json

log = logging.getLogger(__name__)
_DOWNLOAD_THREADS = 8
_MAX_UNACKNOWLEDGED = 3
# Planet deletes an order after this time.
_ORDER_RETENTION = dt.timedelta(days=90)
_FIRST_POLL_S = 1.0
_REQUIRED_RASTER_NAMES = ("analyticms_sr", "udm2")


class _OrderReceipt(BaseModel):
    id: str
    created_on: dt.datetime


@dataclass
class _PendingOrder:
    reservation: OrderReservation
    receipt: _OrderReceipt | None = None
    # The number of markers last seen, and when it last changed, by this worker's monotonic clock.
    marker_count: int = 0
    marker_time: float = 0
    unacknowledged_count: int = 0


def get_order_prefix(reservation: OrderReservation) -> str:
    return f"{PLANET_PREFIX}/orders/{reservation.order_name}"


class OrderManager:
    """Places, polls and downloads orders; `on_progress(done, total)` may raise to stop waiting."""

    def __init__(
        self,
        client: PlanetClient,
        store: Store,
        options: PlanetConfig,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._client, self._store = client, store
        self._options, self._on_progress = options, on_progress

    def read_valid_outcome(self, reservation: OrderReservation) -> OrderOutcome | None:
        """Return the stored outcome, or None if there is none or its files were deleted."""
        prefix = get_order_prefix(reservation)
        if (outcome := read_outcome(self._store, prefix)) is None:
            return None
        return outcome if outcome.files.items() <= self._store.list_sizes(prefix).items() else None

    def fulfil_orders(
        self,
        reservations: Sequence[OrderReservation],
        may_order: Callable[[OrderReservation], bool],
    ) -> list[OrderOutcome]:
        """Place any unplaced orders, wait for all, and download each when it is ready."""
        options, start_time = self._options, time.monotonic()
        outcomes = {
            reservation.order_name: self.read_valid_outcome(reservation)
            for reservation in reservations
        }
        pending_orders = [
            _PendingOrder(reservation)
            for reservation in reservations
            if not outcomes[reservation.order_name]
        ]
        downloads: dict[str, Future[OrderOutcome]] = {}
        pool, delay_s = ContextThreadPool(_DOWNLOAD_THREADS), _FIRST_POLL_S
        try:
            while pending_orders:
                for pending in list(pending_orders):
                    self._on_progress(0, 1)
                    if (result := self._poll_order(pending, may_order)) is None:
                        continue
                    pending_orders.remove(pending)
                    name = pending.reservation.order_name
                    if isinstance(result, OrderOutcome):
                        outcomes[name] = result
                    else:
                        downloads[name] = pool.submit(
                            self._download_order, pending.reservation, result
                        )
                if pending_orders and time.monotonic() - start_time > 3600 * options.wait_hours:
                    raise StorageError(
                        f"Timeout: {len(pending_orders)} Planet orders are not ready after "
                        f"{options.wait_hours:g} hours. Start the run again to resume waiting; "
                        "they are not ordered again."
                    )
                self._sleep_with_progress(min(delay_s, options.poll_s) if pending_orders else 0)
                delay_s *= 1.5
            while wait(downloads.values(), timeout=1).not_done:
                self._on_progress(0, 1)
        finally:
            pool.shutdown(cancel_futures=True)
        return [
            outcomes[reservation.order_name] or downloads[reservation.order_name].result()
            for reservation in reservations
        ]

    def _sleep_with_progress(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (remaining_s := deadline - time.monotonic()) > 0:
            time.sleep(min(remaining_s, 1))
            self._on_progress(0, 1)

    def _poll_order(
        self, pending: _PendingOrder, may_order: Callable[[OrderReservation], bool]
    ) -> OrderOutcome | Json | None:
        """Return the outcome, or the order if it is ready to download, or None if pending."""
        reservation = pending.reservation
        if (receipt := pending.receipt) is None:
            return self._place_order(pending, may_order)
        try:
            order = self._client.get_order(receipt.id)
        except PlanetNotFoundError:
            if dt.datetime.now(dt.UTC) - receipt.created_on < _ORDER_RETENTION:
                raise StorageError(
                    f"Planet order {receipt.id} was not found with this API key. Check that the "
                    "key belongs to the same account."
                ) from None
            outcome = OrderOutcome(state="failed", reason="The order has expired.")
            return self._write_outcome(reservation, outcome)
        if order["state"] in ("failed", "cancelled"):
            return self._write_outcome(reservation, _build_failed_outcome(order))
        return order if order["state"] in ("success", "partial") else None

    def _place_order(
        self, pending: _PendingOrder, may_order: Callable[[OrderReservation], bool]
    ) -> OrderOutcome | None:
        reservation, prefix = pending.reservation, get_order_prefix(pending.reservation)
        filenames = self._store.list_sizes(prefix)
        if "order.json" in filenames:
            content = self._store.read_required(f"{prefix}/order.json")
            pending.receipt = _OrderReceipt.model_validate_json(content)
            return None
        marker_count = sum(name.startswith("sent-") for name in filenames)
        if marker_count != pending.marker_count:
            pending.marker_count, pending.marker_time = marker_count, time.monotonic()
        # Evaluated before the lookup, so that the lookup happens after the settling period.
        is_settled = time.monotonic() - pending.marker_time >= self._options.settle_s
        order = self._client.find_order(reservation.order_name)
        if order is None and (is_settled or not marker_count):
            if not may_order(reservation):
                return OrderOutcome(state="withheld")
            try:
                order = call_with_retries(
                    lambda: self._send_order(pending), on=RequestNotAcceptedError
                )
            except RequestRejectedError as error:
                return OrderOutcome(state="refused", reason=str(error))
        if order:
            pending.receipt = _OrderReceipt.model_validate(order)
            self._store.write(f"{prefix}/order.json", pending.receipt.model_dump_json().encode())
        return None

    def _send_order(self, pending: _PendingOrder) -> Json | None:
        """Submit the order; return None if another worker is sending it or the response is lost."""
        reservation = pending.reservation
        marker = f"{get_order_prefix(reservation)}/sent-{pending.marker_count + 1}"
        if not self._store.create(marker, uuid.uuid4().hex.encode()):
            return None
        pending.marker_count += 1
        try:
            return self._client.create_order(_build_order_request(reservation))
        except RequestNotAcceptedError:
            raise
        except TransientError as error:
            pending.unacknowledged_count += 1
            if pending.unacknowledged_count >= _MAX_UNACKNOWLEDGED:
                raise
            log.warning(
                "%s Checking whether the order %s exists before retrying",
                error,
                reservation.order_name,
            )
            return None
        finally:
            pending.marker_time = time.monotonic()

    def _download_order(self, reservation: OrderReservation, order: Json) -> OrderOutcome:
        with tempfile.TemporaryDirectory(prefix="treecensus-") as scratch_directory:

            def fetch_file(path: str, manifest_entry: Json | None = None) -> Path:
                """Download one file; on failure, reload the order to get fresh URLs."""
                nonlocal order
                target = Path(scratch_directory, PurePosixPath(path).name)
                try:
                    if not (url := _find_download_url(order, path)):
                        raise TransientError(
                            f"The order {order['id']} has no download link for {path}."
                        )
                    self._client.download_file(url, target)
                    _verify_download(target, manifest_entry)
                except TransientError:
                    order = self._client.get_order(order["id"])
                    raise
                return target

            if order["state"] == "partial" and not _find_download_url(order, "manifest.json"):
                return self._write_outcome(reservation, _build_failed_outcome(order))
            manifest_path = call_with_retries(lambda: fetch_file("manifest.json"))
            manifest_files = json.loads(manifest_path.read_bytes())["files"]
            rasters = [file for file in manifest_files if file["path"].lower().endswith(".tif")]
            paths = [file["path"].lower() for file in rasters]
            if not all(any(name in path for path in paths) for name in _REQUIRED_RASTER_NAMES):
                if order["state"] == "partial":
                    return self._write_outcome(reservation, _build_failed_outcome(order))
                # Raise instead of recording a failure, which would repurchase the same area.
                raise StorageError(
                    f"The order {order['id']} succeeded, but its manifest is missing the "
                    "reflectance or UDM2 file. No replacement is ordered."
                )
            outcome = OrderOutcome(state="delivered")
            metadata = [file for file in manifest_files if file["path"].endswith("metadata.json")]
            for file in rasters + metadata:
                local_path = call_with_retries(partial(fetch_file, file["path"], file))
                self._store.upload(local_path, f"{get_order_prefix(reservation)}/{local_path.name}")
                outcome.files[local_path.name] = file["size"]
                outcome.checksums[local_path.name] = compute_multihash(local_path)
                local_path.unlink()
        return self._write_outcome(reservation, outcome)

    def _write_outcome(self, reservation: OrderReservation, outcome: OrderOutcome) -> OrderOutcome:
        path = f"{get_order_prefix(reservation)}/outcome.json"
        self._store.write(path, outcome.model_dump_json().encode())
        return outcome


def _build_order_request(reservation: OrderReservation) -> Json:
    """Build the request manually, since the SDK's builder fetches a spec from a fixed host."""
    tools: list[Json] = [{"clip": {"aoi": json.loads(shapely.to_geojson(reservation.geometry))}}]
    if reservation.harmonize:
        tools.append({"harmonize": {"target_sensor": "Sentinel-2"}})
    product = {"item_ids": [reservation.scene], "item_type": ITEM_TYPE, "product_bundle": BUNDLE}
    return {
        "name": reservation.order_name,
        "order_type": "partial",
        "products": [product],
        "tools": tools,
    }


def _build_failed_outcome(order: Json) -> OrderOutcome:
    hints = " ".join(map(str, order.get("error_hints") or [order.get("last_message", "")]))
    error = StorageError(f"The order {order['id']} is {order['state']}: {hints:.300}")
    return OrderOutcome(state="failed", reason=format_error(error))


def _find_download_url(order: Json, path: str) -> str | None:
    """Find the URL of `path` by file name, since results may omit the manifest's directories."""
    results = filter(None, order["_links"].get("results") or [])
    links = {PurePosixPath(result["name"]).name: result["location"] for result in results}
    return links.get(PurePosixPath(path).name)


def _verify_download(file: Path, manifest_entry: Json | None) -> None:
    """Check `file` against `manifest_entry`; if that is None, check that it is valid JSON."""
    if manifest_entry is None:
        try:
            json.loads(file.read_bytes())
        except ValueError:
            raise TransientError(
                f"The manifest {file.name} of a Planet order is corrupt: invalid JSON."
            ) from None
        return
    algorithm = "sha256" if "sha256" in manifest_entry["digests"] else "md5"
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, algorithm).hexdigest()
    expected_digest = manifest_entry["digests"][algorithm]
    if file.stat().st_size != manifest_entry["size"] or digest != expected_digest:
        raise TransientError(
            f"The size or checksum of {file.name} does not match the manifest of its Planet order."
        )
