from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice._native.memory import Arena

def gather(column: NDArray[Any], rows: NDArray[np.int64], arena: Arena | None = None) -> NDArray[Any]: ...

class Collator:
    def __init__(self, rows: int, arena: Arena | None = None) -> None: ...
    @property
    def taken(self) -> int: ...
    def fill(self, elements: Iterator[Any], stop_at: type | None = None) -> Any: ...
