"""Band names and value scale of a plain raster, from its metadata or the user's settings."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecensus.errors import InputError
from treecensus.sources.headers import RasterHeader
from treecensus.sources.input_spec import NAIP_BANDS, normalize_band_name

_OPAQUE_VALUES = (1, 255, 65535)
# The remaining pixels of an alpha band are its feathered edge.
_MIN_OPAQUE_FRACTION = 0.9
# With a scale of 10,000, 8-bit values stored in a wider type stay below this fraction of it.
_MIN_PEAK_FRACTION = 1 / 32


def infer_band_names(
    header: RasterHeader, user_bands: Sequence[str] | None, href: str
) -> tuple[list[str | None], str]:
    """Infer band names from `user_bands`, descriptions, colour tags or NAIP's band order.

    Also return a hint to append to the error message if a required band is missing.
    """
    band_count = len(header.color_interps)
    if user_bands:
        if len(user_bands) != band_count:
            raise InputError(f"--bands names {len(user_bands)} bands, but {href} has {band_count}.")
        return [normalize_band_name(name) for name in user_bands], ""
    names = [normalize_band_name(description) for description in header.descriptions]
    is_named = bool(set(names) & set(NAIP_BANDS))
    if not is_named and _is_renumbered(header.descriptions):
        descriptions = ", ".join(map(str, header.descriptions))
        return (
            [None] * band_count,
            f" The band descriptions ({descriptions}) indicate a non-standard order but do not "
            "identify the bands.",
        )
    if not is_named:
        names = [colour if colour in NAIP_BANDS else None for colour in header.color_interps]
    error_hint = ""
    for index in range(3, band_count):
        # NAIP's near-infrared band is often tagged as alpha, so only its values distinguish them.
        is_tagged = index > 3 and header.color_interps[index] == "alpha"
        if names[index] is None and (is_tagged or _is_alpha_band(header.sample, index)):
            names[index] = "alpha"
            error_hint = f" Band {index + 1} is a binary alpha mask, not near infrared."
    if not is_named and band_count >= 3 and not any(names[:3]) and names[4:] in ([], ["alpha"]):
        names[:3] = NAIP_BANDS[:3]
    if names[3:] in ([None], [None, "alpha"]) and set(names[:3]) == set(NAIP_BANDS[:3]):
        names[3] = "nir"
    return names, error_hint


def _is_renumbered(descriptions: Sequence[str | None]) -> bool:
    """Detect non-sequential band numbers, as in B2, B3, B4, B8 or Band_4, Band_1, Band_2."""
    matches = [
        re.search(r"(?i)(?:^|[\W_])b(?:and)?[\W_]*(\d+)$", text or "") for text in descriptions
    ]
    numbers = [int(match[1]) for match in matches if match]
    sequential_orders = (list(range(first, first + len(numbers))) for first in (0, 1))
    return len(set(numbers)) == len(descriptions) and numbers not in sequential_orders


def _is_alpha_band(sample: NDArray[Any], index: int) -> bool:
    # Ignore pixels that are equal in every band, such as a white collar.
    values = sample[index, (sample[index] > 0) & (sample != sample[index]).any(axis=0)]
    return any(
        (values == opaque_value).sum() > _MIN_OPAQUE_FRACTION * values.size
        for opaque_value in _OPAQUE_VALUES
    )


def resolve_scale(sample: NDArray[Any], user_scale: float | None, href: str) -> float:
    """Return the value of full brightness; 255 for uint8 unless `user_scale` is smaller."""
    if sample.dtype.kind not in "uif":
        raise InputError(
            f"{href} has the unsupported data type {sample.dtype}; expected integers or floats."
        )
    if sample.dtype == np.uint8 and not (user_scale and 1 < user_scale < 255):
        return 255
    if user_scale is None:
        raise InputError(
            f"{href} has {sample.dtype} values of unknown scale. Set --scale to the value of full "
            "brightness: 10000 for scaled reflectance, 1 for fractions, 255 for 8-bit values."
        )
    valid_values = sample[np.isfinite(sample) & (sample > 0)]
    if sample.dtype.kind != "f":  # a white collar
        valid_values = valid_values[valid_values < np.iinfo(sample.dtype).max]
    if valid_values.size and not (
        valid_values.max() > user_scale * _MIN_PEAK_FRACTION
        and np.median(valid_values) <= user_scale
    ):
        raise InputError(
            f"--scale {user_scale:g} does not match {href}, whose median value is "
            f"{np.median(valid_values):g}."
        )
    return user_scale
