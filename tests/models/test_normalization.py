import numpy as np
import pytest
import torch

from treecensus.models.normalization import LocalWhitening


def apply_whitening(bands, trim=False):
    return LocalWhitening(4)(torch.from_numpy(bands)[None], trim)[0].numpy()


def test_whitening_uses_observed_pixels_of_neighbourhood(landscape):
    bands = landscape.bands[:, :144, :144].copy()
    bands[:, :20] = 0
    neighbourhood = bands[:, 20:].reshape(4, -1).astype(float)
    covariance = np.cov(neighbourhood, bias=True) + 1.5**2 * np.eye(4)
    deviation = np.sqrt(np.diag(covariance))[:, None]
    z_scores = (
        bands[:, 64:80, 64:80].reshape(4, -1) - neighbourhood.mean(1, keepdims=True)
    ) / deviation
    factor = np.linalg.cholesky(covariance / deviation / deviation.T + 0.003 * np.eye(4))
    expected = np.vstack([z_scores, np.linalg.solve(factor, z_scores)[1:], np.ones(256)])
    assert apply_whitening(bands, trim=True).reshape(8, -1) == pytest.approx(expected, abs=1e-3)
    assert not apply_whitening(bands)[:, :20].any()


def test_whitening_is_independent_of_window(landscape):
    expected = apply_whitening(landscape.bands, trim=True)
    assert (
        apply_whitening(landscape.bands[:, 32:320, 48:208], trim=True) == expected[:, 32:192, 48:80]
    ).all()
    np.testing.assert_allclose(
        apply_whitening(landscape.bands)[:, 64:-64, 64:-64], expected, atol=1e-4
    )


def test_whitening_is_invariant_to_band_offsets(landscape):
    bands = landscape.bands // 2 + 2
    offset_bands = bands + np.array([10, 60, 0, 100], np.uint8)[:, None, None]
    np.testing.assert_allclose(apply_whitening(offset_bands), apply_whitening(bands), atol=1e-3)
