"""Reading a satellite scene: its bands as 8-bit encoded reflectance, and its cloud mask."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from rasterio.io import DatasetReader

from treecensus.geo.grid.windows import PixelWindow
from treecensus.geo.mosaic.histogram_matching import MatchingCurve, encode_reflectance
from treecensus.geo.mosaic.scene_mosaic import OBSCURED
from treecensus.geo.mosaic.scoring import SceneQuality
from treecensus.io.raster.reader import to_rasterio_window
from treecensus.typing import ByteArray

MaskKind = Literal["udm2", "udm", "scl", "qa_pixel", "fmask", "values"]
# Calls a function with the open dataset of a URL.
DatasetRunner = Callable[[str, Callable[[DatasetReader], NDArray[Any]]], NDArray[Any]]
# A larger gain implies floating-point reflectance, which is quantized in steps of this size.
_MAX_INTEGER_GAIN, _FRACTION_STEP = 0.1, 1e-4
_CLEAR_PREDICATES: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "udm2": lambda clear: clear == 1,
    "udm": lambda flags: flags == 0,
    # Dark ground, vegetation, bare ground, water, unclassified
    "scl": lambda codes: (codes == 2) | ((codes >= 4) & (codes <= 7)),
    # Fill, dilated cloud, cirrus, cloud, shadow, snow
    "qa_pixel": lambda bits: (bits & 0b111111 == 0) & (bits != 0),
    # Cloud, adjacent to cloud, shadow, snow; the fill value has all these bits set.
    "fmask": lambda bits: bits & 0b11110 == 0,
}
_FILL_PREDICATES: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    **dict.fromkeys(("udm2", "udm", "qa_pixel"), lambda bits: bits & 1 == 1),
    **dict.fromkeys(("scl", "values"), lambda codes: codes == 0),
    "fmask": lambda bits: bits == 255,
}


class ReflectanceBand(BaseModel):
    """A band of a file, where reflectance = value * `gain` + `offset`."""

    href: str
    number: int = 1
    gain: float
    offset: float = 0

    @property
    def step(self) -> float:
        return self.gain if self.gain <= _MAX_INTEGER_GAIN else _FRACTION_STEP

    def quantize_values(self, values: NDArray[Any]) -> NDArray[Any]:
        """Convert `values` to uint16 multiples of `step`, keeping 0 as nodata."""
        if values.dtype == np.uint16 and self.step == self.gain:
            return values
        steps = np.rint(values * (self.gain / self.step)).clip(1, 2**16 - 1)
        return np.where(values == 0, 0, steps).astype(np.uint16)


class CloudMask(BaseModel):
    href: str
    kind: MaskKind
    clear_values: tuple[int, ...] = ()


class ReflectanceAssets(BaseModel):
    """The band and mask files of a scene, which share an extent but not always a pixel size."""

    model_config = ConfigDict(frozen=True)

    bands: dict[str, ReflectanceBand]
    mask: CloudMask | None
    quality: SceneQuality = SceneQuality()


class ReflectanceReader:
    def __init__(
        self,
        assets: ReflectanceAssets,
        extent: PixelWindow,
        with_dataset: DatasetRunner,
        curves: Sequence[MatchingCurve] | None = None,
    ) -> None:
        self._bands, self._mask = list(assets.bands.values()), assets.mask
        self._extent, self._with_dataset, self._curves = extent, with_dataset, curves

    def read_cloud_mask(self, window: PixelWindow) -> ByteArray:
        """Read one band that codes each pixel as clear or obscured, or 0 outside the scene."""
        if (mask := self._mask) is None:
            band = self._bands[0]
            values = self._read_raw_values(band.href, [band.number], window)
            return np.asarray(values != 0).view(np.uint8)
        codes = self._read_mask_band(mask, 1, window)
        if (clear_mask := self._compute_clear_mask(mask, codes)).all():
            return clear_mask
        # The last band of UDM2 is the legacy UDM.
        codes = self._read_mask_band(mask, 8, window) if mask.kind == "udm2" else codes
        is_obscured = (clear_mask == 0) & ~_FILL_PREDICATES[mask.kind](codes)
        return np.asarray(clear_mask + is_obscured * np.uint8(OBSCURED))

    def _read_mask_band(self, mask: CloudMask, number: int, window: PixelWindow) -> NDArray[Any]:
        return self._with_dataset(
            mask.href,
            lambda dataset: self._read_resampled(dataset, [min(number, dataset.count)], window),
        )

    @staticmethod
    def _compute_clear_mask(mask: CloudMask, codes: NDArray[Any]) -> ByteArray:
        if mask.kind == "values":
            return np.isin(codes, mask.clear_values).view(np.uint8)
        return _CLEAR_PREDICATES[mask.kind](codes).view(np.uint8)

    def read_imagery(self, window: PixelWindow) -> ByteArray:
        """Read all bands, set to 0 wherever a pixel is obscured or any band has nodata."""
        from treecensus.geo.mosaic.kernels import apply_lookup_table

        result = np.zeros((len(self._bands), *window.shape), np.uint8)
        valid_mask = np.ones(window.shape, np.uint8)
        if mask := self._mask:
            valid_mask = self._compute_clear_mask(mask, self._read_mask_band(mask, 1, window))[0]
        if not valid_mask.any():
            return result
        for href in dict.fromkeys(band.href for band in self._bands):
            indices = [index for index, band in enumerate(self._bands) if band.href == href]
            numbers = [self._bands[index].number for index in indices]
            values = self._read_raw_values(href, numbers, window)
            for index, band in zip(indices, values, strict=True):
                quantized = self._bands[index].quantize_values(band)
                apply_lookup_table(quantized, self._lookup_tables[index], result[index], valid_mask)
        if not valid_mask.all():
            result *= valid_mask
        return result

    @cached_property
    def _lookup_tables(self) -> list[ByteArray]:
        """Per-band tables from raw value to uint8, so that matching rounds only once."""
        tables = []
        for index, band in enumerate(self._bands):
            reflectance = np.arange(2**16) * band.step + band.offset
            reflectance = self._curves[index](reflectance) if self._curves else reflectance
            tables.append(encode_reflectance(reflectance))
            tables[-1][0] = 0
        return tables

    def _read_raw_values(self, href: str, numbers: list[int], window: PixelWindow) -> NDArray[Any]:
        """Read the raw values of the bands `numbers`, with 0 for nodata."""

        def read_dataset(dataset: DatasetReader) -> NDArray[Any]:
            values = self._read_resampled(dataset, numbers, window)
            if dataset.nodata:
                values[values == dataset.nodata] = 0
            return np.nan_to_num(values) if values.dtype.kind == "f" else values

        return self._with_dataset(href, read_dataset)

    def _read_resampled(
        self, dataset: DatasetReader, numbers: list[int], window: PixelWindow
    ) -> NDArray[Any]:
        """Read the scene's `window` from a file of any pixel size, by nearest neighbour."""
        if dataset.shape == self._extent.shape:
            return np.asarray(dataset.read(numbers, window=to_rasterio_window(window)))
        rows, columns = (
            (2 * np.arange(start, stop) + 1) * file_size // (2 * scene_size)
            for start, stop, file_size, scene_size in zip(
                window[1::-1], window[:1:-1], dataset.shape, self._extent.shape, strict=True
            )
        )
        left, top = int(columns[0]), int(rows[0])
        file_window = PixelWindow(left, top, int(columns[-1]) + 1, int(rows[-1]) + 1)
        values: NDArray[Any] = dataset.read(numbers, window=to_rasterio_window(file_window))
        return np.asarray(values.take(rows - top, 1).take(columns - left, 2))
