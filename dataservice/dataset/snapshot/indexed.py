"""The snapshot of an indexed pipeline: a source that computes the splits which it lacks."""

import collections
import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataservice.dataset.plan.identity import source_files
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.stage import Outcome, Sink, Stage
from dataservice.dataset.primitives import executor_hook, seeding
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.inputs import Inputs
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.snapshot.dependencies import check_unchanged
from dataservice.dataset.snapshot.split_file import SplitFile, SplitWriter
from dataservice.dataset.snapshot.store import ELEMENTS, Store, waits
from dataservice.dataset.steps.indexed_sources import Source
from dataservice.errors import DataLoss

_REPAIRS = 3


def compute(stage: Stage, split: int, end: int, scope: Scope, sink: Sink) -> Outcome:
    """Leaves no trace in the generators, whose next draws must not depend on what was stored."""
    with seeding.generators_kept():
        executor_hook.installed().note_sample(executor_hook.IN_SETUP)
        if (failure := stage.prepare()) is not None:
            return Outcome(1, failure)
        executor_hook.installed().note_sample(executor_hook.FETCHING)
        return stage.run(range(split, split + 1), end, scope, sink, bool)


def by_split(places: Iterator[tuple[int, int]]) -> list[tuple[int, list[int]]]:
    """Consecutive places of one split share an open file."""
    return [(split, [place[1] for place in run]) for split, run in itertools.groupby(places, operator.itemgetter(0))]


@dataclass(eq=False, kw_only=True, repr=False)
class Stored(Source):
    """Takes over the weight and the ranks of the steps that it stands for, so that later steps draw other values."""

    folder: str
    rows: int
    ranks: dict[str, int]

    known_by_arguments = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.rows
        self._ranks = dict(self.ranks)
        self._take_rank("snapshot")

    @property
    def has_code(self) -> bool:
        return True


@dataclass(eq=False, kw_only=True, repr=False)
class Snapshot(Stored):
    """`code` is (store, outline, the code of the outline's steps)."""

    key: str
    version: str | int | None
    steps: str
    """A digest of their signature."""
    before: str
    split_length: int

    unsigned = ("folder", "key", "before")

    @property
    def works_by_split(self) -> bool:
        """A missing split is computed whole, by each executor that wants a part of it."""
        return True

    @property
    def label(self) -> str:
        return f"snapshot({self.folder})"

    @property
    def explanation(self) -> str:
        return f"{self.before} -> {self.label}"

    @property
    def store(self) -> Store:
        store: Store = self.code[0]
        return store

    def check_fresh(self) -> None:
        sources = () if self.code is None else source_files(self._plan.steps[-1])
        check_unchanged(os.path.join(self.folder, self.key), sources)
        if self.code is not None:
            self._plan.check_fresh()

    def earlier(self) -> Plan:
        return Plan.from_outline(*self.code[1:])

    @functools.cached_property
    def _plan(self) -> Plan:
        plan = self.earlier()
        plan.last.last.tolerant = True  # the rest of a split is stored, and others may never ask for what failed
        for step in plan.steps:
            if not step.inputs:
                executor_hook.installed().attach(step)
        return plan

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        runs = by_split(divmod(position, self.split_length) for position in positions.tolist())
        failures: dict[int, dict[int, Failure]] = {}
        spare = (split for split, _ in runs)
        taken = 0
        try:
            for split, offsets in runs:
                for element in self._read_split(split, collections.deque(offsets), spare, failures):
                    yield element
                    taken += 1
        except Exception as error:  # no element's own, so `ignore_errors` must not skip it
            yield from itertools.repeat(Failure(error, f"in {self.label}", final=True), len(positions) - taken)

    def _read_split(
        self, split: int, offsets: collections.deque[int], spare: Iterator[int], failures: dict[int, dict[int, Failure]]
    ) -> Iterator[Any]:
        holes: list[int] = []
        repairs = 0
        while offsets:
            try:
                with self.store.open(ELEMENTS, split) as file:
                    holes = [] if file is None else file.holes
                    while file is not None and offsets and offsets[0] not in holes:
                        yield file[offsets[0]]
                        offsets.popleft()
            except DataLoss as damage:
                if (repairs := repairs + 1) > _REPAIRS:
                    raise
                self.store.discard(ELEMENTS, split, damage)
                continue
            if offsets and offsets[0] in failures.get(split, ()):
                yield failures[split][offsets.popleft()]
            elif offsets and holes:
                failures[split] = self._compute(split, holes)
            elif offsets:
                self._obtain(split, spare, failures)

    def _obtain(self, split: int, spare: Iterator[int], failures: dict[int, dict[int, Failure]]) -> None:
        """While another process computes it, this one turns to the splits that it will need next."""
        for waited in waits():
            while not self._try(split, waited, failures):
                other = next(spare, None)
                if other is None:
                    break
                self._try(other, 0, failures)
            else:
                return

    def _try(self, split: int, waited: float, failures: dict[int, dict[int, Failure]]) -> bool:
        if self.store.has(ELEMENTS, split):
            return True
        with self.store.claim(ELEMENTS, split, waited) as mine:
            if mine and not self.store.has(ELEMENTS, split):
                failures[split] = self._compute(split, [])
            return mine

    def _count(self, split: int) -> int:
        return min(self.split_length, self.size - split * self.split_length)

    def _compute(self, split: int, holes: list[int]) -> dict[int, Failure]:
        """Stores it, unless that would fill no hole. Returns the failures by offset."""
        plan = self._plan
        with contextlib.closing(SplitWriter(self.store.leaves)) as writer, self.store.recording():
            outcome = compute(plan.last, split, self.size, Scope(plan.address(0), Inputs()), writer)
            if outcome.failure is not None:
                outcome.failure.final = True
                while len(writer) < self._count(split):
                    writer.add(outcome.failure, 0)
                writer.end_split()
        if not writer.failures.keys() >= set(holes or range(len(writer))):
            self.store.commit(ELEMENTS, split, self.store.encode(ELEMENTS, split, writer), replace=bool(holes))
        return writer.failures

    def fill(self, split: int) -> int:
        """Makes sure that all of the split is stored and sound. Returns its number of elements."""
        file: SplitFile | None = None
        try:
            with self.store.open(ELEMENTS, split) as file:
                if file is not None:
                    file.verify()
        except DataLoss as damage:
            self.store.discard(ELEMENTS, split, damage)
            file = None
        if file is None or file.holes:
            for element in self._read_split(split, collections.deque(range(self._count(split))), iter(()), {}):
                if type(element) is Failure:
                    raise element.exception()
        return self._count(split)
