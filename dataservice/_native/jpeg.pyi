from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

class _Outline(TypedDict):
    frame_marker: int
    precision: int
    height: int
    width: int
    components: int
    scans: int
    has_end: int
    has_metadata: int
    header_size: int

def find_library(path: bytes) -> int:
    """Looks for libjpeg-turbo among what this shared library depends on. Returns its interface, 62 or 80, or else 0."""

def outline(data: bytes) -> _Outline: ...
def decode_region(
    data: bytes, top: int, left: int, height: int, width: int, channels: int, reduction: int, uses_own_huffman: bool
) -> NDArray[np.uint8]:
    """The box is in the stored image, after its sides were divided by `reduction`. Damage raises ValueError."""
