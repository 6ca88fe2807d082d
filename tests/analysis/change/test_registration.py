import numpy as np
import pytest
from scipy import ndimage

from treecensus.analysis.change.registration import ShiftCorrelator

CELL_COUNT = 3


def make_texture_image(correlator, seed=0):
    size_px = CELL_COUNT * correlator.cell_px + 2 * correlator.margin_px
    noise = np.random.default_rng(seed).normal(size=(2, size_px, size_px))
    return 128 + 120 * ndimage.gaussian_filter(noise, (0, 1.5, 1.5))


def estimate_shifts(correlator, fixed, moving):
    textures = (
        correlator.compute_texture(image.clip(0, 255).astype(np.uint8)) for image in (fixed, moving)
    )
    return correlator.estimate_shifts(*textures)


@pytest.mark.parametrize(
    ("pixel_m", "right_px", "down_px"),
    [(0.6, 10, 0), (0.6, -7, 7.3), (0.6, 0.4, -19), (3, 2, 0), (3, -1.4, 1.5), (1, 6, -0.5)],
)
def test_shift_is_within_quarter_pixel_despite_brightness_change(pixel_m, right_px, down_px):
    fixed = make_texture_image(correlator := ShiftCorrelator(pixel_m, 15))
    moving = 20 + 0.7 * ndimage.shift(fixed, (0, -down_px, -right_px), mode="reflect")
    shift_m, is_reliable = estimate_shifts(correlator, fixed, moving)
    assert is_reliable.shape == (CELL_COUNT, CELL_COUNT)
    assert is_reliable.all()
    assert np.abs(shift_m / pixel_m - (right_px, down_px)).max() < 0.25


def test_shifts_are_estimated_separately_across_seam():
    fixed = make_texture_image(correlator := ShiftCorrelator(0.6, 15))
    seam = correlator.margin_px + correlator.cell_px
    moving = np.concatenate(
        [np.roll(fixed, -10, 2)[..., :seam], np.roll(fixed, 6, 1)[..., seam:]], 2
    )
    shift_m, is_reliable = estimate_shifts(correlator, fixed, moving)
    assert is_reliable.all()
    assert np.abs(shift_m - [(6, 0), (0, -3.6), (0, -3.6)]).max() < 0.1


def test_ambiguous_or_unrelated_images_give_no_shift():
    fixed = make_texture_image(correlator := ShiftCorrelator(0.6, 15))
    orchard = np.tile(fixed[:, :12, :12], (1, 60, 60))[:, : fixed.shape[1], : fixed.shape[2]]
    # Both images share a nodata edge, which must not be matched as a feature.
    water = np.where(np.arange(fixed.shape[2]) < 350, np.full_like(fixed, 40), 0)
    water[:, 400:] = 0
    cases = {
        "other land": (fixed, make_texture_image(correlator, seed=1)),
        "beyond the limit": (fixed, np.roll(fixed, 40, 2)),
        "an orchard": (orchard, np.roll(orchard, 4, 2)),
        "water": (water, water),
        "unobserved": (fixed, 0 * fixed),
    }
    assert [
        name for name, pair in cases.items() if estimate_shifts(correlator, *pair)[1].any()
    ] == []
