"""Lets workers that serve only some ranks of a round robin compute only those ranks' elements."""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.addresses import ENDLESS, Positions
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run.feeder import Chunks
from dataservice.dataset.steps.index import DeclareLength

Number = TypeVar("Number", int, Positions)


class RankSlice(NamedTuple):
    """In each round of `consumers` positions from `first` on, the `width` that start at `lead`."""

    first: int
    consumers: int
    lead: int
    width: int

    def position(self, index: Number) -> Number:
        return self.first + index // self.width * self.consumers + self.lead + index % self.width

    def before(self, position: int) -> int:
        """How many positions of the slice come before this position."""
        rounds, rest = divmod(max(0, position - self.first), self.consumers)
        return rounds * self.width + min(max(0, rest - self.lead), self.width)


@dataclass(eq=False, kw_only=True, repr=False)
class TakeTurns(DeclareLength):
    """The last step of a job's indexed plan. It does nothing, except in the variant that `sliced_plan` makes.

    Journals hold the name of this class.
    """

    declared: int = 0

    @property
    def label(self) -> str:
        return "round robin"

    @property
    def reads_ahead(self) -> bool:
        return bool(self.carried)

    @property
    def splits_before(self) -> int:
        rank_slice = RankSlice(*self.carried["turns"]) if self.carried else None
        return rank_slice.first // rank_slice.consumers if rank_slice else 0

    def _measure(self) -> int:
        length = self.input.length or 0
        return RankSlice(*self.carried["turns"]).before(length) if self.carried and length != ENDLESS else length

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return RankSlice(*self.carried["turns"]).position(positions) if self.carried else positions

    @functools.cached_property
    def _whole(self) -> Stage:
        stage = Stage(0, self.input, None)
        stage.split_length, stage.floor, stage.seed_number = self.carried["stage"]
        return stage

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        if not self.carried:
            return self.input.read(positions, scope)
        return self._read_slice(self.locate(positions, scope).tolist(), scope)

    def _read_slice(self, positions: list[int], scope: Scope) -> Iterator[Any]:
        """An element's random draws depend on those before it in its split, so these are made too."""
        stage = self._whole
        for split, group in itertools.groupby(positions, lambda position: position // stage.split_length):
            wanted = set(group)
            made = range(stage.start_of(split), max(wanted) + 1)
            stage.seed(scope.address, split)
            for position, element in zip(made, self.input.read(np.array(made, np.int64), scope), strict=False):
                if position in wanted:
                    yield element


def with_rank_slice(plan: Plan) -> Plan:
    return Plan.of(TakeTurns(inputs=(plan.steps[-1],)), plan.options)


def sliced_plan(rank_slice: RankSlice, whole: Plan, job_plan: Plan) -> Plan:
    """The variant of `job_plan` whose elements are those of `whole` in this slice."""
    changes = json.loads(whole.changes) if whole.changes else {"carried": {}, "draws": {}}
    stage = whole.last
    own = {"turns": rank_slice, "stage": [stage.split_length, stage.floor, stage.seed_number]}
    changes["carried"][job_plan.paths[job_plan.steps[-1].number]] = own
    return job_plan.variant(json.dumps(changes | {"floor": 0}))


class _Spread:
    def __init__(self, content: Any, rank_slice: RankSlice, start: int) -> None:
        self._content = content
        self._slice = rank_slice
        self._start = start
        self._skipped = rank_slice.before(start)

    def __getitem__(self, index: int) -> Any:
        return self._content[self._slice.before(self._start + index) - self._skipped]


def spread(chunks: Chunks, rank_slice: RankSlice, start: int, end: int) -> Chunks:
    """From chunks of the slice alone, chunks that count every position from `start` to `end`."""
    taken = 0
    edge = min(rank_slice.position(0), end)
    try:
        if edge > start:
            yield Chunk(edge - start, None)
        for chunk in chunks:
            if chunk is not None and chunk.count:
                taken = taken + chunk.count
                start = edge
                edge = min(rank_slice.position(taken), end)
                chunk = Chunk(edge - start, _Spread(chunk.content, rank_slice, start))
            yield chunk
            del chunk  # or its memory would stay lent during the wait for the next
    finally:
        chunks.close()
