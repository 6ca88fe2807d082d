"""Purchase of a tile's imagery in rounds: first to cover it, then to fill cloud gaps."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pystac
import shapely
from shapely import Geometry

from treecensus.errors import InputError, StorageError
from treecensus.geo.grid.lonlat import LONLAT, reproject_geometry, to_lonlat
from treecensus.geo.grid.windows import extract_polygons
from treecensus.geo.mosaic.coverage import CoverageGrid
from treecensus.geo.mosaic.scene_selection import SceneSelector, SelectedScene
from treecensus.geo.mosaic.seasons import DateWindow
from treecensus.io.store import Store
from treecensus.sources.base import OrderCost
from treecensus.sources.candidates import (
    SceneCandidate,
    SceneSearchCache,
    project_to_cells,
    select_candidates,
)
from treecensus.sources.files.deliveries import parse_planet_quality, read_delivered_scenes
from treecensus.sources.files.listing import list_files
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.planet.budget import PurchaseTerms
from treecensus.sources.planet.client import PlanetClient
from treecensus.sources.planet.order_log import (
    OrderLog,
    OrderLogEntry,
    OrderReservation,
    check_create_only,
)
from treecensus.sources.planet.orders import OrderManager, get_order_prefix
from treecensus.sources.scene import Scene

log = logging.getLogger(__name__)
_MAX_CLOUD_PCT = 30
# Masks misclassify salt pans and bright roofs as cloud in every scene, so repurchases are capped.
_MAX_PURCHASES_PER_CELL = 4
_MAX_EMPTY_ROUNDS = 3


class TilePurchaser:
    def __init__(
        self,
        client: PlanetClient,
        store: Store,
        coverage: CoverageGrid,
        terms: PurchaseTerms,
        on_progress: Callable[[int, int], None] = lambda *_: None,
    ) -> None:
        self._store, self._coverage, self._terms = store, coverage, terms
        self._order_log = OrderLog(store, terms.tile)
        self._order_manager = OrderManager(client, store, terms.planet, on_progress)
        max_cloud_pct = terms.selection.max_cloud_pct
        max_cloud_pct = _MAX_CLOUD_PCT if max_cloud_pct is None else max_cloud_pct
        area = coverage.cell_grid.to_lonlat(coverage.outline.convex_hull.simplify(8).buffer(16, 1))
        self._search_scenes = partial(client.search_scenes, area)

        def search_candidates(window: DateWindow) -> Iterator[SceneCandidate]:
            for item in self._search_scenes(window, max_cloud_pct):
                properties = item["properties"]
                date = pystac.utils.str_to_datetime(properties["acquired"]).date()
                outline = shapely.geometry.shape(item["geometry"])
                yield SceneCandidate(item["id"], date, outline, parse_planet_quality(properties))

        self._search_cache = SceneSearchCache(search_candidates, coverage, max_cloud_pct)
        self._max_gap_pct = 100 - terms.selection.coverage_pct
        self._purchase_counts = np.zeros(coverage.window.shape, np.uint8)
        self._processed_orders: set[str] = set()
        self._undelivered_scenes: set[str] = set()
        self.used_reservations: list[OrderReservation] = []
        self.is_budget_exhausted = False

    @property
    def _remaining_km2(self) -> float:
        charged_km2 = self._order_log.compute_charged_km2(self._terms.run)
        return self._terms.allowance_km2 - charged_km2 + 1e-6

    def iter_rounds(self, input_spec: InputSpec) -> Iterator[list[Scene]]:
        """Yield scenes for the coverage gaps, which the caller updates between rounds.

        Existing reservations of the same season come first, however they were selected.
        """
        check_create_only(self._store)
        errors: list[str] = []
        while reservations := self._reserve_next_round():
            self._processed_orders.update(reservation.order_name for reservation in reservations)
            scenes, reasons = self._fetch_scenes(reservations, input_spec)
            errors = [] if scenes else errors + reasons[:1]
            if len(errors) >= _MAX_EMPTY_ROUNDS:
                break
            yield scenes
        if errors and (len(errors) >= _MAX_EMPTY_ROUNDS or not self.used_reservations):
            raise StorageError(
                f"Planet orders for {self._terms.tile} delivered no scenes. {errors[-1]}"
            )

    def _fetch_scenes(
        self, reservations: list[OrderReservation], input_spec: InputSpec
    ) -> tuple[list[Scene], list[str]]:
        """Return the delivered scenes, and the failure reasons of newly finished orders."""
        scenes, reasons, rejected_names = [], [], []
        recorded_names = {
            reservation.order_name
            for reservation in reservations
            if self._order_manager.read_valid_outcome(reservation)
        }
        outcomes = self._order_manager.fulfil_orders(reservations, self._authorize_order)
        for reservation, outcome in zip(reservations, outcomes, strict=True):
            if outcome.state == "delivered":
                order_url = self._store.get_href(get_order_prefix(reservation))
                files = list_files(order_url, "Planet order")
                if not (order_scenes := read_delivered_scenes(files, input_spec)):
                    raise StorageError(
                        f"{files[0].directory} contains no scene with a recognized file name."
                    )
                scenes += order_scenes
                self.used_reservations.append(reservation)
                clip = self._project_clip(reservation)
                cell_window, is_inside = self._coverage.rasterize_cells(clip)
                self._coverage.crop(self._purchase_counts, cell_window)[is_inside] += 1
                continue
            self._undelivered_scenes.add(reservation.scene)
            rejected_names += [reservation.order_name] * (outcome.state == "refused")
            if outcome.reason and reservation.order_name not in recorded_names:
                log.warning("%s was not delivered. %s", reservation.scene, outcome.reason)
                reasons.append(outcome.reason)
        while rejected_names and not self._order_log.append(OrderLogEntry(released=rejected_names)):
            pass
        return scenes, reasons

    def _authorize_order(self, reservation: OrderReservation) -> bool:
        """Return whether the current budget allows the order, adopting it from another run."""
        run, order_log = self._terms.run, self._order_log
        while reservation.order_name not in {
            other.order_name for other in order_log.get_run_reservations(run)
        }:
            is_affordable = reservation.charge_km2 <= self._remaining_km2
            if not is_affordable or reservation not in order_log.reservations:
                return False
            order_log.append(OrderLogEntry(adopted=(reservation.order_name, run)))
        return self._remaining_km2 >= 0

    def _reserve_next_round(self) -> list[OrderReservation]:
        terms, order_log = self._terms, self._order_log
        order_log.refresh()
        while True:
            for reservations in order_log.rounds:
                season_clips = [clip for clip in reservations if clip.season == terms.season]
                if pending_clips := self._filter_useful(season_clips, self._coverage.target_mask):
                    return pending_clips
            if self._coverage.compute_missing_pct(self._coverage.gap_mask) <= self._max_gap_pct:
                return []
            purchased_clips, new_clips = self._select_clips()
            if not (purchased_clips or new_clips or self._processed_orders):
                self._check_access()
            if purchased_clips or not new_clips:
                return purchased_clips
            charges = np.cumsum([reservation.charge_km2 for reservation in new_clips])
            affordable_clips = new_clips[: int((charges <= self._remaining_km2).sum())]
            # On the first round, purchase nothing unless the budget covers the whole tile.
            is_tile_affordable = len(affordable_clips) == len(new_clips)
            if affordable_clips and (self.used_reservations or is_tile_affordable):
                if order_log.append(OrderLogEntry(claims=affordable_clips)):
                    return affordable_clips
                continue
            if not self.used_reservations:
                raise InputError(
                    f"{terms.tile} needs {charges[-1]:,.1f} km² of Planet quota, minimum charges "
                    f"included, and has {max(self._remaining_km2, 0):,.1f} km² left of its share "
                    "of the budget. Nothing more was ordered. Raise `budget_km2`, or lower "
                    "`planet.min_clip_km2` if your contract's minimum is less."
                )
            if terms.allowance_km2 in order_log.shortfalls_km2 or order_log.append(
                OrderLogEntry(short_at_km2=terms.allowance_km2)
            ):
                self.is_budget_exhausted = True
                return []

    def _check_access(self) -> None:
        """Raise if no scene is listed: Planet images all land daily, so the key lacks access."""
        window = self._terms.date_window.widen(self._terms.selection.max_widen_days)
        if not self._search_scenes(window, 100):
            raise InputError(
                f"Planet lists no scene of {self._terms.tile} from {window.first} to "
                f"{window.last} that this API key may download. Check that your Planet plan "
                "covers the area and the dates."
            )

    def estimate_cost(self) -> OrderCost:
        """Estimate the cost of one coverage plus cloud repurchases, without reserving anything."""
        terms, (_, new_clips) = self._terms, self._select_clips()
        if not new_clips:
            self._check_access()
        candidates = [self._search_cache[clip.scene] for clip in new_clips]
        cloud_fractions = [candidate.quality.obscured_fraction for candidate in candidates]
        repurchase_km2 = [
            max(reservation.charge_km2 * fraction, terms.planet.min_clip_km2)
            for reservation, fraction in zip(new_clips, cloud_fractions, strict=True)
            if 100 * fraction > self._max_gap_pct
        ]
        charges_km2 = [reservation.charge_km2 for reservation in new_clips] + repurchase_km2
        return OrderCost(len(charges_km2), sum(charges_km2))

    def _select_clips(self) -> tuple[list[OrderReservation], list[OrderReservation]]:
        """Select clips for the gaps: (purchased in other seasons, []) or ([], clips to buy)."""
        terms, options = self._terms, self._terms.selection
        gaps = self._coverage.gap_mask & (self._purchase_counts < _MAX_PURCHASES_PER_CELL)
        selector = SceneSelector(self._coverage, gaps, terms.planet.min_clip_km2)
        clips_by_scene: dict[str, list[OrderReservation]] = {}
        reservations = self._order_log.reservations
        for reservation in reservations:
            clips_by_scene.setdefault(reservation.scene, []).append(reservation)
        new_clips: list[OrderReservation] = []
        search_windows = terms.date_window.iter_widened(options.widen_days, options.max_widen_days)
        for search_window in search_windows:
            window_clips = [clip for clip in reservations if search_window.contains(clip.date)]
            if purchased_clips := self._filter_useful(window_clips, gaps):
                return ([], new_clips) if new_clips else (purchased_clips, [])
            excluded_scenes = self._undelivered_scenes | {clip.scene for clip in new_clips}
            candidates = [
                candidate
                for candidate in self._search_cache.get_candidates(search_window)
                if candidate.name not in excluded_scenes
            ]
            # A second clip of a scene is a last resort, and never overlaps the first.
            for is_second_clip in (False, True):
                eligible_candidates = [
                    self._subtract_clips(candidate, clips_by_scene[candidate.name])
                    if is_second_clip
                    else candidate
                    for candidate in candidates
                    if (candidate.name in clips_by_scene) == is_second_clip
                ]
                # Select beyond the coverage target, since some purchased pixels will be cloudy.
                selections = select_candidates(
                    selector, eligible_candidates, terms.date_window, self._max_gap_pct / 2
                )
                new_clips += [self._build_reservation(*pair) for pair in selections]
                if selector.missing_pct <= self._max_gap_pct:
                    return [], new_clips
        return [], new_clips

    def _filter_useful(
        self, reservations: list[OrderReservation], needed_cells: np.ndarray
    ) -> list[OrderReservation]:
        """Return the unprocessed `reservations` whose clips contain any of `needed_cells`."""

        def has_needed_cells(reservation: OrderReservation) -> bool:
            cell_window, is_inside = self._coverage.rasterize_cells(self._project_clip(reservation))
            return bool(self._coverage.crop(needed_cells, cell_window)[is_inside].any())

        return [
            reservation
            for reservation in reservations
            if reservation.order_name not in self._processed_orders
            and has_needed_cells(reservation)
        ]

    def _project_clip(self, reservation: OrderReservation) -> Geometry:
        return project_to_cells([reservation.geometry], self._coverage)[0]

    def _subtract_clips(
        self, candidate: SceneCandidate, reservations: list[OrderReservation]
    ) -> SceneCandidate:
        purchased_area = shapely.union_all([self._project_clip(clip) for clip in reservations])
        footprint = candidate.footprint - purchased_area.buffer(0.01, join_style="mitre")
        return candidate._replace(footprint=footprint)

    def _build_reservation(
        self, candidate: SceneCandidate, selection: SelectedScene
    ) -> OrderReservation:
        cell_grid, terms = self._coverage.cell_grid, self._terms
        # Planet treats edges as straight in lon/lat, so long edges are densified.
        segment_length = max(selection.clip.length / 40, 100)
        map_clip = cell_grid.to_map(shapely.segmentize(selection.clip, segment_length))
        clip = _reproject_clip(map_clip, cell_grid.crs)
        # A UTM zone shrinks areas by up to 0.08 %, and the budget must never undercount.
        area_km2 = float(selection.clip.area) * self._coverage.cell_km2 * 1.001
        return OrderReservation(
            scene=candidate.name,
            date=candidate.date,
            clip=shapely.to_wkt(clip, rounding_precision=7),
            charge_km2=math.ceil(max(area_km2, terms.planet.min_clip_km2) * 1e4) / 1e4,
            harmonize=terms.planet.harmonize,
            run=terms.run,
            season=terms.season,
        )


def _reproject_clip(clip: Geometry, crs: str) -> Geometry:
    """Reproject `clip` to lon/lat, valid at 1e-7° and split only if it crosses the antimeridian."""
    lonlat_clip = reproject_geometry(clip, crs, LONLAT)
    if lonlat_clip.bounds[2] - lonlat_clip.bounds[0] > 180:
        lonlat_clip = to_lonlat(clip.simplify(1), crs).simplify(1e-5)
    pieces = extract_polygons(shapely.set_precision(shapely.make_valid(lonlat_clip), 1e-7))
    # Planet rejects rings smaller than one square metre.
    polygons = [shapely.Polygon(piece.exterior) for piece in pieces if piece.area > 1e-9]
    return shapely.orient_polygons(shapely.union_all(polygons))
