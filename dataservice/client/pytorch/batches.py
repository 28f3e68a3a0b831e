"""The iterator of a DataLoader."""

import contextlib
import inspect
import weakref
from collections.abc import Generator
from typing import Any, Protocol


class Reading(Protocol):
    def __len__(self) -> int: ...

    def batches(self) -> Generator[Any, None, None]:
        """The epoch's batches. A later call gives those behind the batch that has raised, or raises StopIteration."""

    def close(self) -> None: ...


class Batches:
    """As PyTorch's iterator does, it has a length, and goes on with the next batch after one has raised."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._open: list[Generator[Any, None, None]] = []
        """The generator that is being read. The finalizer shares the list."""
        self.close = weakref.finalize(self, _close, self._open, reading)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._reading)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        try:
            if not self._open:
                if not self.close.alive:
                    raise StopIteration
                self._open.append(self._reading.batches())
            return next(self._open[0])
        except StopIteration:
            self.close()
            raise
        except BaseException:
            if (
                self._open and inspect.getgeneratorstate(self._open[0]) == inspect.GEN_CLOSED
            ):  # or another thread is in it
                self._open.clear()
            raise

    def __reduce__(self) -> Any:
        raise TypeError("a DataLoader's iterator cannot be pickled. Save loader.state_dict()")


def _close(generators: list[Generator[Any, None, None]], reading: Reading) -> None:
    with contextlib.suppress(ValueError):  # it is running in another thread
        while generators:
            generators.pop().close()
        reading.close()
