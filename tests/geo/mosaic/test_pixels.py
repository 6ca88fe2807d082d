import numpy as np
import pytest
from scipy import ndimage

from treecensus.geo.mosaic.pixels import to_uint8


@pytest.mark.parametrize("seed", range(20))
def test_black_is_unobserved_only_in_large_or_edge_components(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 256, (4, 90, 70), np.uint8)
    for top, left, height, width in rng.integers((-5, -5, 1, 1), (90, 70, 25, 25), (4, 4)):
        values[:, max(top, 0) : top + height, max(left, 0) : left + width] = 0
    labels, count = ndimage.label(~values.any(axis=0))
    expected = np.maximum(values, 1)
    for component in (labels == index + 1 for index in range(count)):
        if component.sum() >= 256 or component.sum() > component[1:-1, 1:-1].sum():
            expected[:, component] = 0
    assert np.array_equal(to_uint8(values, None, 255), expected)
