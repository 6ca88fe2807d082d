"""Scene metadata: one source raster, inspected once so that no step has to do so again."""

import datetime as dt
from functools import cache, cached_property
from typing import Any, Literal, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from rasterio.io import DatasetReader
from shapely import Geometry

from treecensus.errors import InputError, StorageError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.composite import SceneLayer
from treecensus.geo.mosaic.pixels import to_uint8
from treecensus.geo.mosaic.scene_mosaic import BandCurves, MosaicInput
from treecensus.io.raster.reader import RasterAddress, RasterPool, to_rasterio_window
from treecensus.sources.reflectance import ReflectanceAssets, ReflectanceReader
from treecensus.sources.signing import sign_url
from treecensus.typing import ByteArray

AccessMode = Literal["open", "signed", "requester-pays"]
# Published footprints are simplified, and can exclude the edge of a scene.
_SWATH_BUFFER_PX = 16


def build_address(href: str, access: AccessMode) -> RasterAddress:
    return RasterAddress(href, sign_url if access == "signed" else None, access == "requester-pays")


class LegacyIdentity(BaseModel):
    """The identity fields of a `Scene` as computed by release 0.1.0."""

    model_config = ConfigDict(frozen=True)

    identity: str
    members: tuple[str, ...]
    modified: dt.datetime | None


class Scene(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    href: str
    # A key from file sizes and ETags or modification times. Pixels are not hashed.
    identity: str
    # The other files that `identity` covers: sidecars, bands, and a VRT's sources at any depth.
    members: tuple[str, ...] = ()
    # Set while planning, if release 0.1.0 identified it differently and covered all its files.
    legacy: LegacyIdentity | None = Field(None, exclude=True)
    access: AccessMode = "open"
    lattice: PixelGrid
    extent: PixelWindow
    # The windows of a sparse file that contain data.
    patches: tuple[PixelWindow, ...] | None = None
    # Stored in strips so wide that square windows would decode them repeatedly.
    is_striped: bool = False
    bands: dict[str, int]
    # The value of full brightness; None for a categorical raster.
    scale: float | None = 255
    is_reflectance: bool = False
    alpha_band: int | None = None
    date: dt.date | None = None
    year: int | None = None
    modified: dt.datetime | None = None
    origin: str | None = None
    # Set for a satellite scene, which is decoded with this instead of `scale`.
    reflectance: ReflectanceAssets | None = None
    # Hex WKB of the provider's data footprint, in the scene's pixel coordinates.
    swath: str | None = None
    # The error message, if its pixels could not be read during planning.
    fault: str | None = None

    @classmethod
    def from_reflectance(
        cls,
        assets: ReflectanceAssets,
        grid: PixelGrid,
        extent: PixelWindow,
        outline: Geometry | None,
        *,
        date: dt.date | None,
        **fields: Any,
    ) -> Self:
        """Build a satellite scene; `outline` is the provider's lon/lat footprint."""
        swath = None
        if outline:
            outline_px = grid.from_lonlat(shapely.make_valid(outline)).simplify(1)
            swath = outline_px.buffer(_SWATH_BUFFER_PX, join_style="mitre") & extent.polygon
        return cls(
            href=next(iter(assets.bands.values())).href,
            bands={name: band.number for name, band in assets.bands.items()},
            lattice=grid,
            extent=extent,
            is_reflectance=True,
            reflectance=assets,
            swath=swath.wkb_hex if swath and swath.area else None,
            date=date,
            year=date.year if date else None,
            **fields,
        )

    @cached_property
    def outline(self) -> Geometry:
        """The region that may contain data, in the scene's pixel coordinates."""
        if self.swath:
            return shapely.from_wkb(self.swath)
        windows = (self.extent,) if self.patches is None else self.patches
        return shapely.union_all([window.polygon for window in windows])

    @cached_property
    def footprint(self) -> Geometry:
        return self.lattice.to_lonlat(self.outline)

    @property
    def address(self) -> RasterAddress:
        return build_address(self.href, self.access)._replace(sidecars=bool(self.members))

    def to_mosaic_source(self, pool: RasterPool) -> MosaicInput:
        """Return this satellite scene as an input for a `SceneMosaic`."""

        def build_reader(curves: BandCurves = None) -> ReflectanceReader:
            assert self.reflectance
            return ReflectanceReader(
                self.reflectance,
                self.extent,
                lambda href, action: pool.apply(build_address(href, self.access), action),
                curves,
            )

        return MosaicInput(
            SceneLayer(self.lattice, self.extent, build_reader().read_cloud_mask),
            lambda curves: SceneLayer(self.lattice, self.extent, build_reader(curves).read_imagery),
        )

    def to_layer(self, pool: RasterPool) -> SceneLayer:
        if self.reflectance:
            return self.to_mosaic_source(pool).open_imagery(None)

        @cache
        def has_white_collar() -> bool:
            return pool.apply(self.address, self._has_white_corner)

        def read_window(window: PixelWindow) -> ByteArray:
            values, nodata_mask = pool.apply(
                self.address, lambda dataset: self._read_masked(dataset, window)
            )
            if self.scale is None:
                return self._to_class_codes(values, nodata_mask)
            if nodata_mask is None and (is_white := _is_white(values)).any() and has_white_collar():
                nodata_mask = is_white
            if values.dtype.kind != "u":  # Treat an untagged fill such as -9999 as a black collar.
                values = values.clip(min=0)
            return to_uint8(values, nodata_mask, self.scale)

        return SceneLayer(self.lattice, self.extent, read_window)

    def _read_masked(
        self, dataset: DatasetReader, pixel_window: PixelWindow
    ) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
        """Return the values, and the file's mask of unobserved pixels if it declares one."""
        indexes, window = list(self.bands.values()), to_rasterio_window(pixel_window)
        if dataset.shape != self.extent.shape or max(indexes) > dataset.count:
            raise StorageError(
                f"{self.href} changed after planning: expected shape={self.extent.shape} and at "
                f"least {max(indexes)} bands, got shape={dataset.shape} and {dataset.count} bands."
            )
        values = dataset.read(indexes, window=window)
        nodata_mask: Any = None
        flags = {flag.name for flag in dataset.mask_flag_enums[indexes[0] - 1]}
        if self.alpha_band:
            nodata_mask = dataset.read(self.alpha_band, window=window) == 0
        elif flags == {"per_dataset"}:  # an explicit mask; an "alpha" mask would come from NIR
            nodata_mask = dataset.read_masks(indexes[0], window=window) == 0
        if dataset.nodata is not None:
            # A nodata value within the valid range must match in all bands, since one saturated or
            # black band is still an observation. An out-of-range value masks the pixel in any band.
            is_in_range = self.scale is not None and 0 <= dataset.nodata <= self.scale
            is_nodata = (np.all if is_in_range else np.any)(values == dataset.nodata, axis=0)
            nodata_mask = is_nodata if nodata_mask is None else nodata_mask | is_nodata
        return values, nodata_mask

    def _has_white_corner(self, dataset: DatasetReader) -> bool:
        """Detect a white collar, which unlike saturated roofs or snow reaches a corner."""
        corners = (
            PixelWindow(x, y, x, y).pad(2) for x in self.extent[::2] for y in self.extent[1::2]
        )
        return any(
            _is_white(self._read_masked(dataset, window.intersect(self.extent))[0]).all()
            for window in corners
        )

    def _to_class_codes(
        self, values: NDArray[Any], nodata_mask: NDArray[np.bool_] | None
    ) -> ByteArray:
        codes = np.nan_to_num(values if nodata_mask is None else np.where(nodata_mask, 0, values))
        if codes.max() > 255:
            raise InputError(f"{self.href} has class codes above 255.")
        return np.asarray(codes.clip(min=0), np.uint8)


def _is_white(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the pixels that have their dtype's maximum in every band."""
    limits = np.finfo if values.dtype.kind == "f" else np.iinfo
    return np.asarray(values.min(axis=0) == limits(values.dtype).max)


def sort_by_priority(scenes: list[Scene]) -> list[Scene]:
    """Sort `scenes` by their priority in overlaps: newest first, then by name."""
    return sorted(
        scenes, key=lambda s: (-(s.year or 0), -(s.date or dt.date.min).toordinal(), s.name, s.href)
    )
