"""The numba kernel of a satellite mosaic, in a separate module because numba imports slowly."""

from typing import Any

from numba import njit
from numpy.typing import NDArray

from treecensus.typing import ByteArray


@njit(cache=True, nogil=True)
def apply_lookup_table(
    band: NDArray[Any], table: NDArray[Any], result: NDArray[Any], valid_mask: ByteArray
) -> None:
    """Write `table[band]` to `result`, and clear `valid_mask` where the result is nodata."""
    for row in range(len(band)):
        source, target, is_valid = band[row], result[row], valid_mask[row]
        for column in range(len(source)):
            target[column] = table[source[column]]
        for column in range(len(source)):
            is_valid[column] &= target[column] > 0
