from collections.abc import Iterator
from typing import Any

from dataservice._native.memory import Arena

class Collator:
    def __init__(self, rows: int, arena: Arena | None = None) -> None: ...
    @property
    def taken(self) -> int: ...
    def fill(self, elements: Iterator[Any], stop_at: type | None = None) -> Any: ...
