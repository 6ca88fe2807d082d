"""A synthetic NAIP-like forest with known ground truth, realistic enough for the real model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from treecensus.geo.grid.pixel_grid import PixelGrid
from treecensus.geo.grid.windows import PixelWindow
from treecensus.io.raster.cog import RasterFormat
from treecensus.io.raster.pyramid import write_raster
from treecensus.typing import FloatArray

PIXEL_M = 0.6
# Sunlit red, green, blue and near-infrared values, as raw NAIP digital numbers.
_LIVE_COLOUR = (66, 98, 62, 196)
_BROWN_COLOUR = (172, 122, 100, 150)
_GREY_COLOUR = (168, 160, 166, 140)
_FLOOR_COLOUR = (52, 70, 54, 130)
_MEADOW_COLOUR = (128, 148, 96, 200)
_TRACK_COLOUR = (186, 176, 152, 178)
_SHADE_COLOUR = (30, 40, 46, 52)
_SPACING_PX = 9


class SyntheticLandscape(NamedTuple):
    """Image bands, the (column, row) and stage of each dead tree, and the canopy mask."""

    bands: NDArray[np.uint8]
    dead_px: FloatArray
    is_brown: NDArray[np.bool_]
    canopy: NDArray[np.bool_]

    def write(self, path: Path, grid: PixelGrid, window: PixelWindow) -> None:
        """Write `window` as a COG; the origin of `grid` is the landscape's top left corner."""
        raster_format = RasterFormat(
            ("red", "green", "blue", "nir"), "uint8", 0, "AVERAGE", "DEFLATE"
        )
        bands = self.bands[:, *window.to_slices(PixelWindow(0, 0, 0, 0))]
        write_raster(path, grid, window, raster_format, bands)


def generate_landscape(
    height: int, width: int, seed: int = 0, *, is_open: bool = False, years_later: int = 0
) -> SyntheticLandscape:
    """Generate a forest with meadows, a track, isolated deaths and browner outbreaks.

    With `is_open` it is mostly meadow, with woods, scattered trees and an avenue along the track.
    Over `years_later` years, outbreaks spread, brown crowns turn grey and some grey trees fall.
    """
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width]
    track_distance = np.abs(
        rows - height * (0.72 + 0.1 * np.sin(columns / 170) - 0.2 * columns / width)
    )
    openness, outbreak = (_generate_smooth_noise(rng, height, width, size) for size in (150, 130))
    outbreak += 2 * np.exp(-((rows - height * 0.4) ** 2 + (columns - width / 2) ** 2) / 110**2)
    openness += 1.55 * is_open
    meadow = ((openness - 1.05) * 8).clip(0, 1)
    colour = _blend_colours(
        _blend_colours(_FLOOR_COLOUR, _MEADOW_COLOUR, meadow),
        _TRACK_COLOUR,
        (4 - track_distance).clip(0, 1),
    )
    colour *= 1 + 0.04 * _generate_smooth_noise(rng, height, width, 5)

    positions = np.stack([columns, rows], -1)[::_SPACING_PX, ::_SPACING_PX].reshape(-1, 2)
    positions = (positions + rng.uniform(-3.5, 3.5, positions.shape)).clip(
        0, (width - 1, height - 1)
    )
    column, row = positions.astype(int).T
    has_tree = (openness[row, column] < 1.2) & (track_distance[row, column] > 9)
    if is_open:
        has_tree |= (rng.random(len(positions)) < 0.012) & (track_distance[row, column] > 9)
        has_tree |= (np.abs(track_distance[row, column] - 17) < 6) & (column < width * 0.6)
    positions, risk = positions[has_tree], outbreak[row, column][has_tree]
    is_dead = rng.random(len(positions)) < 0.005 + 0.06 * (risk - 0.9).clip(0, 1.5)
    can_die = ((positions > 8) & (positions < (width - 8, height - 8))).all(axis=1)
    is_dead &= can_die
    is_brown = rng.random(len(positions)) < np.where(risk > 0.9, 0.6, 0.15)
    has_fallen, year_rng = np.zeros(len(positions), bool), np.random.default_rng([seed, 1])
    for _ in range(years_later):
        has_fallen |= is_dead & ~is_brown & (year_rng.random(len(positions)) < 0.15)
        death_rate = 0.001 + 0.02 * (risk - 0.6).clip(0, 1.4)
        dies = ~is_dead & can_die & (year_rng.random(len(positions)) < death_rate)
        is_brown = dies | (is_brown & (year_rng.random(len(positions)) < 0.6))
        is_dead |= dies

    surface = np.zeros((height, width))
    for position, dead, brown, fallen in zip(positions, is_dead, is_brown, has_fallen, strict=True):
        tint = (_BROWN_COLOUR if brown else _GREY_COLOUR) if dead else _LIVE_COLOUR
        _draw_crown(rng, surface, colour, position, tint, is_standing=not fallen)
    shaded_image = _blend_colours(_SHADE_COLOUR, colour, _compute_illumination(surface))
    noise = (year_rng if years_later else rng).normal(0, 1.2, shaded_image.shape)
    bands = ndimage.gaussian_filter(shaded_image, (0, 0.6, 0.6)) + noise
    is_dead = is_dead & ~has_fallen
    dead_px = positions[is_dead] + 0.5
    return SyntheticLandscape(
        bands.clip(1, 255).astype(np.uint8), dead_px, is_brown[is_dead], surface > 0
    )


def _generate_smooth_noise(
    rng: np.random.Generator, height: int, width: int, size_px: int
) -> FloatArray:
    coarse_noise = rng.normal(size=(height // size_px + 3, width // size_px + 3))
    field: FloatArray = ndimage.zoom(coarse_noise, size_px, order=2)[:height, :width]
    return field


def _blend_colours(
    first: tuple[int, ...] | FloatArray, second: tuple[int, ...] | FloatArray, weight: FloatArray
) -> FloatArray:
    low, high = (np.reshape(c, (4, 1, 1)) if isinstance(c, tuple) else c for c in (first, second))
    blend: FloatArray = low + (high - low) * weight
    return blend


def _draw_crown(
    rng: np.random.Generator,
    surface: FloatArray,
    colour: FloatArray,
    position: FloatArray,
    tint: tuple[int, ...],
    *,
    is_standing: bool,
) -> None:
    """Add a lobed dome to `surface` and `colour`; dead crowns are taller and more textured.

    A fallen tree still consumes its random numbers, so that all other trees are unchanged.
    """
    is_dead = tint is not _LIVE_COLOUR
    radius, top = rng.uniform(4.5, 7.5), rng.uniform(13, 21) + 6 * is_dead
    extent = PixelWindow(0, 0, *surface.shape[::-1])
    window = PixelWindow.from_bounds((*position, *position)).pad(9).intersect(extent)
    rows, columns = np.ogrid[window.to_slices(extent)]
    offset = (columns - position[0]) + 1j * (rows - position[1])
    lobes = np.sin(np.angle(offset) * rng.integers(5, 9) + rng.uniform(0, 7))
    radial = np.abs(offset) / (radius * (1 + (0.16 if is_dead else 0.08) * lobes))
    dome = top - radius * radial**2 + rng.normal(0, 0.45, radial.shape)
    is_visible = is_standing & (radial < 1) & (dome > surface[window.to_slices(extent)])
    texture = (
        1 + rng.normal(0, 0.12 if is_dead else 0.05, radial.shape) + 0.16 * is_dead * lobes * radial
    )
    hue = np.array(tint) * rng.normal(1, 0.07) * rng.normal(1, 0.025, 4)
    surface[window.to_slices(extent)][is_visible] = dome[is_visible]
    colour[:, *window.to_slices(extent)][:, is_visible] = hue[:, None] * texture[is_visible]


def _compute_illumination(surface: FloatArray) -> FloatArray:
    """Return a hillshade from 0 to about 1 for a south-east sun, including cast shadows."""
    slope = np.sum(np.gradient(ndimage.gaussian_filter(surface, 0.7)), axis=0)
    in_shadow = np.zeros(surface.shape, bool)
    for step in range(1, 7):
        in_shadow[:-step, :-step] |= surface[step:, step:] - 2.6 * step > surface[:-step, :-step]
    light: FloatArray = (0.88 - 0.11 * slope.clip(-2, 4)) * np.where(in_shadow, 0.25, 1)
    return light
