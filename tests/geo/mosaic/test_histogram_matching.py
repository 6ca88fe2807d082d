import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.exposure import match_histograms

from testkit.satellites import ReflectanceLandscape
from treecensus.geo.mosaic.histogram_matching import (
    decode_reflectance,
    encode_reflectance,
    fit_curve,
)


def compute_cell_means(band):
    return band.reshape(-1, 10, band.shape[1] // 10, 10).mean((1, 3)).ravel()


@pytest.mark.parametrize("band", range(4))
def test_fit_curve_preserves_crown_contrast_unlike_plain_matching(band):
    landscape = ReflectanceLandscape(600)
    truth = landscape.bands[band]
    scene, reference = 0.8 * truth + 0.03, compute_cell_means(truth)

    def compute_contrast(image):
        return image[landscape.crown_mask].mean() - image[~landscape.crown_mask].mean()

    matched = fit_curve(compute_cell_means(scene), reference)(scene)
    assert compute_contrast(matched) == pytest.approx(compute_contrast(truth), rel=0.03)
    assert np.abs(matched - truth).max() < 0.004
    if band < 3:  # In the near infrared, these crowns are within the soil's range.
        assert (
            compute_contrast(match_histograms(scene.ravel(), reference).reshape(scene.shape))
            / compute_contrast(truth)
            < 0.6
        )


def test_uniform_reference_shifts_scene_without_flattening():
    rng = np.random.default_rng(0)
    curve = fit_curve(rng.normal(0.23, 2e-4, 900), np.full(900, 0.2))
    assert curve(np.array([0.08, 0.23, 0.4])) == pytest.approx([0.05, 0.2, 0.37], abs=0.005)


@given(st.integers(0, 10**6), st.integers(50, 3000))
def test_curve_is_strictly_increasing_and_positive(seed, count):
    rng = np.random.default_rng(seed)
    scene, reference = (
        decode_reflectance(
            encode_reflectance(rng.lognormal(rng.uniform(-5, -1), rng.uniform(0, 1), count))
        )
        for _ in range(2)
    )
    result = fit_curve(scene, reference)(np.linspace(0, 1.2, 500))
    assert (np.diff(result) > 0).all()
    assert result[0] > 0


def test_encoding_error_is_small_at_low_reflectance():
    reflectance = np.linspace(0.001, 1, 5000)
    error = np.abs(decode_reflectance(encode_reflectance(reflectance)) - reflectance)
    assert (error[reflectance < 0.05].max() < 0.001, error.max() < 0.004) == (True, True)
