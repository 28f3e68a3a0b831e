"""Lets workers that serve only some ranks of a round robin compute only those ranks' elements."""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dataservice.dataset.drive import Pieces
from dataservice.dataset.index import DeclareLength
from dataservice.dataset.inputs import Piece
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import ENDLESS, Positions, Scope
from dataservice.dataset.stage import Stage

Number = TypeVar("Number", int, Positions)


class Turns(NamedTuple):
    """In each round of `consumers` positions from `first` on, the `width` that start at `lead`."""

    first: int
    consumers: int
    lead: int
    width: int

    def position(self, turn: Number) -> Number:
        return self.first + turn // self.width * self.consumers + self.lead + turn % self.width

    def before(self, position: int) -> int:
        """How many turns come before this position."""
        rounds, rest = divmod(max(0, position - self.first), self.consumers)
        return rounds * self.width + min(max(0, rest - self.lead), self.width)


@dataclass(eq=False, kw_only=True, repr=False)
class TakeTurns(DeclareLength):
    """The last step of a job's indexed plan. It does nothing, except in the variant that `taking` makes."""

    declared: int = 0

    @property
    def label(self) -> str:
        return "round robin"

    @property
    def reads_ahead(self) -> bool:
        return bool(self.carried)

    def _measure(self) -> int:
        length = self.input.length or 0
        return Turns(*self.carried["turns"]).before(length) if self.carried and length != ENDLESS else length

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return Turns(*self.carried["turns"]).position(positions) if self.carried else positions

    @functools.cached_property
    def _whole(self) -> Stage:
        stage = Stage(0, self.input, None)
        stage.split_length, stage.floor, stage.seed_number = self.carried["stage"]
        return stage

    def read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        if not self.carried:
            return self.input.read(positions, scope)
        return self._read_turns(self.locate(positions, scope).tolist(), scope)

    def _read_turns(self, positions: list[int], scope: Scope) -> Iterator[Any]:
        """An element's random draws depend on those before it in its split, so these are made too."""
        stage = self._whole
        for split, group in itertools.groupby(positions, lambda position: position // stage.split_length):
            wanted = set(group)
            made = range(stage.start_of(split), max(wanted) + 1)
            stage.seed(scope.address, split)
            for position, element in zip(made, self.input.read(np.array(made, np.int64), scope), strict=False):
                if position in wanted:
                    yield element


def with_turns(plan: Plan) -> Plan:
    return Plan.of(TakeTurns(inputs=(plan.steps[-1],)), plan.options)


def taking(turns: Turns, whole: Plan, job_plan: Plan) -> Plan:
    """The variant of `job_plan` whose elements are those of `whole` at these turns."""
    changes = json.loads(whole.changes) if whole.changes else {"carried": {}, "draws": {}}
    stage = whole.last
    own = {"turns": turns, "stage": [stage.split_length, stage.floor, stage.seed_number]}
    changes["carried"][job_plan.paths[job_plan.steps[-1].number]] = own
    return job_plan.variant(json.dumps(changes | {"floor": 0}))


class _Spread:
    def __init__(self, content: Any, turns: Turns, start: int) -> None:
        self._content, self._turns, self._start, self._skipped = content, turns, start, turns.before(start)

    def __getitem__(self, index: int) -> Any:
        return self._content[self._turns.before(self._start + index) - self._skipped]


def spread(pieces: Pieces, turns: Turns, start: int, end: int) -> Pieces:
    """From pieces of the turns alone, pieces that count every position from `start` to `end`."""
    taken, edge = 0, min(turns.position(0), end)
    try:
        if edge > start:
            yield Piece(edge - start, None)
        for piece in pieces:
            if piece is not None and piece.count:
                taken, start = taken + piece.count, edge
                edge = min(turns.position(taken), end)
                piece = Piece(edge - start, _Spread(piece.content, turns, start))
            yield piece
            del piece  # or its memory would stay lent during the wait for the next
    finally:
        pieces.close()
