from typing import Any

import numpy as np
from numpy.typing import NDArray

KERNEL: str

# The source's size, the resized size, the first wanted output, how many are wanted, and whether they are reversed.
_Axis = tuple[int, int, int, int, bool]

def source_span(axis: _Axis, bicubic: bool) -> tuple[int, int]:
    """The start and the stop of the source pixels that the wanted outputs depend on."""

def resize(
    image: NDArray[np.uint8], vertical: _Axis, horizontal: _Axis, bicubic: bool, plain: bool = False
) -> NDArray[np.uint8]:
    """`image` holds only the source spans. `plain` chooses the kernel without vector instructions."""

def contiguous_copy(image: NDArray[np.uint8]) -> NDArray[np.uint8]: ...
def look_up(image: NDArray[np.uint8], tables: NDArray[Any], channels_first: bool) -> NDArray[np.float32]:
    """Replaces each level by its channel's value. `channels_first` sets the order in memory, and not the shape."""
