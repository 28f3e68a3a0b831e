from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Result = TypeVar("_Result")

def call(function: Callable[[Any], _Result], argument: Any, /) -> _Result: ...
def call_with(function: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result: ...

class Guarded(Iterator[Any]):
    def __init__(self, iterable: Iterable[Any]) -> None: ...
    def __next__(self) -> Any: ...

class Along(Iterator[Any]):
    def __init__(self, cell: memoryview, origins: Iterable[int], elements: Iterator[Any]) -> None: ...
    def __next__(self) -> Any: ...
    @property
    def taken(self) -> int: ...

class Mapped(Iterator[Any]):
    def __init__(
        self,
        function: Callable[..., Any],
        extra: tuple[Any, ...],
        positions: NDArray[np.int64],
        elements: Iterator[Any],
        failure: type,
        errors: tuple[type[BaseException], ...],
        fail: Callable[[BaseException, int], Any],
    ) -> None: ...
    def __next__(self) -> Any: ...

def pour(
    items: Iterator[tuple[int, Any]], add: Callable[[Any, int], None], room: int, stop_at: type
) -> tuple[int, int, Any]: ...
