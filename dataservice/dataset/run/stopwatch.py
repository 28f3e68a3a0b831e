"""Finds how a stage's time divides among its steps, by timing some of its runs element by element."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.observer import Items, ObservedStep, Read, StepObserver, Transform
from dataservice.dataset.primitives.scope import Scope

_LAP_SECONDS = 1e-6  # about what timing one element of one step costs
_COST = 0.005  # the share of all time that timing may take
_ADVANCE_SECONDS = 0.001  # for the first runs, which are short

_OWN_WORK = -1
_END = object()


def own_work_of(stage: int) -> int:
    """The account for fetching a stage's inputs and writing its frames. Those of steps are their numbers."""
    return ~stage


class Stopwatch(StepObserver):
    """For one stage. Every run is timed if the steps are slow, and few if they are quick."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = collections.defaultdict(float)
        self._account = _OWN_WORK
        self._since = 0.0
        self._laps = 0
        self._credit = _ADVANCE_SECONDS
        """The seconds that timing may take now."""
        self._split_cost = 0.0
        """The seconds that timing takes for a split."""

    @contextlib.contextmanager
    def running(self, stage: Stage, splits: int) -> Iterator[None]:
        if self._credit < splits * self._split_cost or stage.reads_shards:
            yield
            return
        self._account = _OWN_WORK
        self._since = time.perf_counter()
        self._laps = 0
        self._seconds = collections.defaultdict(float, {key: old / 2 for key, old in self._seconds.items()})
        try:
            with self.attached(stage.steps):
                yield
        finally:
            self._switch(_OWN_WORK)
            self._credit -= self._laps * _LAP_SECONDS
            self._split_cost = self._laps * _LAP_SECONDS / splits

    def read(self, step: ObservedStep, read: Read, positions: Positions, scope: Scope) -> Iterator[Any]:
        return self._call(step.number, read, positions, scope)

    def transform(self, step: ObservedStep, transform: Transform, items: Items, scope: Scope) -> Items:
        return self._call(step.number, transform, items, scope)

    def divide(self, stage: Stage, seconds: float) -> dict[int, float]:
        """A run's seconds by account, in the proportions of the latest timed runs."""
        self._credit += seconds * _COST
        total = sum(self._seconds.values())
        shares = {key: part / total for key, part in self._seconds.items()} if total else {stage.last.number: 1.0}
        divided: dict[int, float] = {}
        for key, share in shares.items():
            account = own_work_of(stage.number) if key == _OWN_WORK else key
            account = stage.renumbered.get(account, account)
            divided[account] = divided.get(account, 0.0) + seconds * share
        return divided

    def _switch(self, account: int) -> int:
        now = time.perf_counter()
        former = self._account
        self._seconds[former] += now - self._since
        self._account = account
        self._since = now
        return former

    def _call(self, account: int, method: Callable[..., Iterable[Any]], *arguments: Any) -> Iterator[Any]:
        caller = self._switch(account)
        try:
            return self._timed(account, iter(method(*arguments)))
        finally:
            self._switch(caller)

    def _timed(self, account: int, elements: Iterator[Any]) -> Iterator[Any]:
        while True:
            caller = self._switch(account)
            try:
                made = [next(elements, _END)]  # in a list, so that it is not kept alive from here
            finally:
                self._switch(caller)
                self._laps += 1
            if made[0] is _END:
                return
            yield made.pop()
