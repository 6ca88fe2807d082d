"""A model's input requirements, and validation of scenes against them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from treecensus.errors import InputError
from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow

MAX_UPSAMPLING = 2.0
MAX_DOWNSAMPLING = 32.0
# The band order assumed for unnamed bands.
NAIP_BANDS = ("red", "green", "blue", "nir")
_BAND_ALIASES = {
    "red": ("r", "red"),
    "green": ("g", "green", "greenii"),
    "blue": ("b", "blue"),
    "nir": ("n", "ir", "nir", "nir1", "nir08", "infrared", "nearir", "nearir1", "nearinfrared"),
    "alpha": ("a", "alpha", "mask"),
}


class InputSpec(NamedTuple):
    bands: tuple[str, ...]
    pixel_m: float
    # True if no model is specified yet, so that satellite scenes keep their native pixel size.
    accepts_any_resolution: bool = False

    def check_resolution(self, sizes_m: tuple[float, float], source: str) -> None:
        if max(sizes_m) > MAX_UPSAMPLING * self.pixel_m * 1.01:
            reason = f"too coarse; the limit is {MAX_UPSAMPLING * self.pixel_m:g} m"
        elif min(sizes_m) < self.pixel_m / MAX_DOWNSAMPLING:
            reason = f"too fine; resample it to at least {self.pixel_m / MAX_DOWNSAMPLING:.2g} m"
        else:
            return
        raise InputError(
            f"The pixel size of {source} is {max(sizes_m):.3g} m and the model's resolution is "
            f"{self.pixel_m:g} m: {reason}."
        )


def normalize_band_name(label: str | None) -> str | None:
    """Return the common name, such as `nir` for "Band 4: NIR"; None if `label` has no name."""
    stem = re.sub(r"^(band|layer|b)[\W_]*\d+|\(.*\)|[\W_]|band$", "", (label or "").lower())
    matches = (name for name, aliases in _BAND_ALIASES.items() if stem in aliases)
    return next(matches, stem if re.search("[a-z]{3}", stem) else None)


def select_bands(
    names: Sequence[str | None], input_spec: InputSpec, source: str, error_hint: str = ""
) -> dict[str, int]:
    """Return the 1-based number in `names` of each band that `input_spec` requires."""
    if missing_bands := [band for band in input_spec.bands if band not in names]:
        actual_bands = ", ".join(name or "unnamed" for name in names)
        raise InputError(
            f"{source} is missing the {', '.join(missing_bands)} band that the model requires: "
            f"its {len(names)} bands are {actual_bands}.{error_hint} If that is incorrect, set "
            "the band names with --bands."
        )
    return {band: names.index(band) + 1 for band in input_spec.bands}


def check_pixel_size(
    grid: PixelGrid, extent: PixelWindow, input_spec: InputSpec, source: str
) -> None:
    sizes_m = grid.measure_pixel_size_m(extent)
    if not all(0 < size < float("inf") for size in sizes_m):
        raise InputError(
            f"The coordinates of {source} are outside the valid range of its CRS. Check the CRS."
        )
    input_spec.check_resolution(sizes_m, source)
