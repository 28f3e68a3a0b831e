"""Leaves the index of the sample being worked on where another process can read it, after a crash or in a hang."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from dataservice._native.loops import Along
from dataservice.dataset.scope import ENDLESS, Positions, Scope

if TYPE_CHECKING:
    from dataservice.dataset.step import Step

# No source index is as large.
STARTING, IN_SETUP, FETCHING = range(ENDLESS, ENDLESS + 3)

cell = memoryview(bytearray(8)).cast("q")
"""An executor replaces it with shared memory."""

one_by_one = False
"""Set after a crash: no two samples are worked on at once, so that the next crash names its own."""

executor: tuple[int, int] | None = None
"""In an executor: its index in its pool, and the pool's size."""

epoch = 0
"""In an executor: the one for which it has last loaded a dataset."""


def leave(origin: int) -> None:
    cell[0] = origin


def detach() -> None:
    """For a forked child, which may run a pipeline of its own."""
    global cell
    cell = memoryview(bytearray(8)).cast("q")


def follow(source: "Step") -> None:
    """Reading is lazy, so the sample that a stage's source gave last is the one that its steps are working on."""
    read = vars(source).get("read") or functools.partial(_read, source.read, source.origins)
    vars(source)["read"] = read


def _read(
    read: Callable[[Positions, Scope], Iterator[Any]],
    origins: Callable[[Positions, Scope], Positions],
    positions: Positions,
    scope: Scope,
) -> Iterator[Any]:
    return Along(cell, origins(positions, scope).tolist(), read(positions, scope))
