"""The internal imagery encoding: uint8, with 0 reserved for unobserved pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecensus.typing import ByteArray

# Shadows clip to black in small clusters; a black region of this many pixels is a data gap.
_MIN_GAP_PX = 256


def to_uint8(values: NDArray[Any], unobserved: NDArray[np.bool_] | None, scale: float) -> ByteArray:
    """Scale `values` to 1-255, mapping `scale` to 255, with 0 in all bands where unobserved.

    NaN and untagged black collars count as unobserved, in addition to the `unobserved` mask.
    """
    if values.dtype.kind == "f":
        is_missing = ~np.isfinite(values).all(axis=0)
        unobserved = is_missing if unobserved is None else unobserved | is_missing
        values = np.where(unobserved, 0, values)
    is_black = np.asarray(~values.any(axis=0))
    if values.dtype != np.uint8 or scale != 255:
        values = np.rint(values * np.float32(255 / scale)).clip(0, 255)
    # Broadcast a row of ones: numpy is four times slower with a scalar.
    result: ByteArray = np.maximum(
        values.astype(np.uint8, copy=False), np.ones_like(is_black[0], np.uint8)
    )
    row_mask = np.asarray(is_black.any(axis=1))
    if row_mask.any():
        # Label only rows with black pixels. One more row after each run keeps components separate,
        # and row 0 preserves the window edge.
        row_mask[1:] |= row_mask[:-1].copy()
        row_mask[0] = True
        result[:, row_mask] *= ~_find_collar(is_black[row_mask])
    if unobserved is not None:
        result *= ~unobserved
    return result


def _find_collar(is_black: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the mask of black components that are large or touch the window edge."""
    from scipy import ndimage

    labels, count = ndimage.label(is_black)
    is_gap = np.bincount(labels[is_black], minlength=count + 1) >= _MIN_GAP_PX
    for edge in (labels[0], labels[-1], labels[:, 0], labels[:, -1]):
        is_gap[edge] = True
    is_gap[0] = False
    collar: NDArray[np.bool_] = is_gap[labels]
    return collar
