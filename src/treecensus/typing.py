"""Type aliases that several packages share."""

from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

ByteArray = NDArray[np.uint8]
FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
GeometryArray = NDArray[np.object_]
Json = dict[str, Any]
PathOrUrl = str | PathLike[str]
