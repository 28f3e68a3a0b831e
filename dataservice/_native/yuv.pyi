from typing import Any

import numpy as np
from numpy.typing import NDArray

def to_rgb(
    planes: tuple[Any, ...],
    strides: tuple[int, ...],
    halved_rows: bool,
    factors: tuple[int, ...],
    out: NDArray[np.uint8],
) -> None:
    """`planes` are the buffers of Y, U and V. `factors` are the fields of `YuvMatrix` in yuv.h."""
