"""Aggregation of arrays to a coarser grid."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def sum_blocks(values: NDArray[Any], block_size: int, dtype: DTypeLike) -> NDArray[Any]:
    """Sum square blocks of `block_size` over the last two axes, zero-padding the edges."""
    if any(padding := [-length % block_size for length in values.shape[-2:]]):
        values = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(0, n) for n in padding])
    *leading_shape, height, width = values.shape
    # Rows first: summing along the short, contiguous axis is several times slower.
    rows: NDArray[Any]
    if block_size == 2:  # A third faster than the reduction.
        rows = np.add(values[..., ::2, :], values[..., 1::2, :], dtype=dtype)
    else:
        row_blocks = values.reshape(*leading_shape, height // block_size, block_size, width)
        rows = row_blocks.sum(-2, dtype=dtype)
    return reduce(np.add, (rows[..., column::block_size] for column in range(block_size)))
