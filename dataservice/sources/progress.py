"""Shows on a terminal how far a long preparation has come."""

import sys
import threading
import time
from types import TracebackType

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.2
_BAR_WIDTH = 20


class Progress:
    """One line on the standard error, which appears after a second and is erased at the end. Any thread may advance it.

    Example:
        with Progress("indexing", "files", len(files)) as progress:
            for file in files:
                progress.advance()
    """

    def __init__(self, action: str, unit: str, total: int | None = None) -> None:
        self._action = action
        self._unit = unit
        self._total = total
        self._done = 0
        self._lock = threading.Lock()
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._next_draw = time.monotonic() + _QUIET_SECONDS
        self._is_drawn = False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._lock:
            self._is_terminal = False
            if self._is_drawn:
                self._draw("")

    def advance(self, count: int = 1) -> None:
        if not self._is_terminal:
            return
        with self._lock:
            self._done += count
            if self._is_terminal and time.monotonic() >= self._next_draw:
                self._next_draw = time.monotonic() + _REDRAW_SECONDS
                self._draw(f"dataservice: {self._action} {self._amount()} {self._unit}")

    def _amount(self) -> str:
        if not self._total:
            return f"{self._done:,}"
        filled = "#" * (_BAR_WIDTH * min(self._done, self._total) // self._total)
        return f"[{filled:<{_BAR_WIDTH}}] {self._done:,} of {self._total:,}"

    def _draw(self, text: str) -> None:
        self._is_drawn = True
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
