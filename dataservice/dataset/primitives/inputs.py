"""What one stage knows of the streams that it reads: their counts so far, and where the elements are."""

import bisect
import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Passes, Positions, Reach, static_reach


class Skip(NamedTuple):
    """A failure that `ignore_errors` skipped."""

    offset: int
    """How many elements of its chunk come before it."""
    step: int
    limit: int | None
    summary: str
    failure: Any
    split: int = 0


class Start(NamedTuple):
    """Where a stream is taken up again."""

    split: int = 0
    position: int = 0
    skips: Mapping[int, int] = {}
    """By step, how many the earlier splits had."""
    notes: Mapping[str, list[Any]] = {}
    """What its stage's merges knew there."""
    cursor: Any = None
    """All of that, with its inputs' starts, as plain JSON values."""


BEGINNING = Start()


@dataclass(eq=False)
class Chunk:
    """The output of consecutive splits."""

    count: int
    content: Any
    """Has `[index]` and `origin(index)`. On the dispatcher it is a location instead."""
    failure: Any = None
    """What follows the elements, if the last split did not reach its end."""
    skips: Sequence[Skip] = ()
    sizes: bytes = b""
    """As in `Frame.sizes`. Empty if it is not needed, or the chunk stands for no split."""
    start: int = 0


class SkipNote(NamedTuple):
    address: Address
    step: int
    ordinal: int
    summary: str


@dataclass
class SkipCounter:
    """Counts one stream's skips in order, so that the one past a limit is the same in every run."""

    address: Address
    counts: collections.Counter[int] = field(default_factory=collections.Counter)
    cut_in: int | None = None
    """The split that passed a limit."""

    def admit(self, chunk: Chunk) -> list[SkipNote]:
        """Cuts the chunk short at a skip that passes its limit."""
        notes = []
        for skip in chunk.skips:
            if skip.limit is not None and self.counts[skip.step] >= skip.limit:
                chunk.count = skip.offset
                chunk.failure = skip.failure
                self.cut_in = skip.split
                break
            self.counts[skip.step] += 1
            notes.append(SkipNote(self.address, skip.step, self.counts[skip.step], skip.summary))
        return notes


class Stream:
    """The chunks of one stream that are counted and still needed.

    After a failure it counts as endless, with that failure at every further position. Whatever reads there
    fails too, and whatever stops short of it does not.
    """

    def __init__(self, address: Address, start: Start = BEGINNING) -> None:
        self.address = address
        self.known = start.position
        self.floor = 0
        self.resuming = start.cursor is not None
        """Until its first split is in. Waiting for that lets a resume be checked before anything is delivered."""
        self.wanted = self.looked = 0
        """How far its reader needs it now, and how far that has asked at all."""
        self.ended = False
        self.failure: Any = None
        self.chunks: list[Chunk] = []
        self._origins: tuple[tuple[bytes, int, int], Positions] | None = None
        self.skips = SkipCounter(address, collections.Counter(start.skips))

    @property
    def complete(self) -> bool:
        return self.ended or self.failure is not None

    @property
    def starved(self) -> bool:
        return (self.known < self.wanted or self.resuming) and not self.complete

    def add(self, chunk: Chunk) -> list[SkipNote]:
        notes = self.skips.admit(chunk)
        chunk.start = self.known
        self.failure = chunk.failure
        self.known += chunk.count
        if chunk.sizes:
            self.resuming = False
        if chunk.count:
            self.chunks.append(chunk)
            self.release(self.floor)
        return notes

    def release(self, position: int) -> None:
        self.floor = max(self.floor, position)
        passed = bisect.bisect_right(self.chunks, self.floor, key=lambda chunk: chunk.start + chunk.count)
        if passed:
            self.drop(self.chunks[:passed])
            del self.chunks[:passed]

    def drop(self, chunks: list[Chunk]) -> None:
        """Told of chunks that will not be read again."""

    def close(self) -> None:
        """Told that nothing more of the stream is wanted."""

    def _find(self, positions: Positions) -> tuple[Positions, Positions]:
        """Each position's chunk, or the number of chunks past a failure, and its index there."""
        starts = [chunk.start for chunk in self.chunks]
        starts.append(self.known)
        numbers, indices, highest = routing.find(starts, positions)
        if self.failure is None and highest == len(self.chunks):
            raise AssertionError(f"{self.address} was read past position {self.known}")
        return numbers, indices

    def by_chunk(self, ascending: Positions) -> Iterator[tuple[int, list[int]]]:
        numbers, indices = self._find(ascending)
        for number, places in routing.groups(numbers):
            if number < len(self.chunks):
                yield number, indices[places].tolist()

    def read(self, positions: Positions) -> routing.Picks:
        contents = [chunk.content for chunk in self.chunks]
        contents.append(_Failed(self.failure))
        return routing.Picks(contents, *self._find(positions))

    def origins(self, positions: Positions) -> Positions:
        """A run asks twice for the same positions."""
        question = positions.tobytes(), self.floor, self.known
        if self._origins is None or self._origins[0] != question:
            self._origins = question, self.read(positions).origins()
        return self._origins[1]


@dataclass
class _Failed:
    failure: Any

    def __getitem__(self, index: int) -> Any:
        self.failure.final = True
        return self.failure

    def origin(self, index: int) -> int:
        return 0


class NumberedStep(Protocol):
    number: int


class Inputs:
    """The streams that one stream of a stage reads, and what its steps have learnt of their lengths."""

    def __init__(self, start: Start = BEGINNING) -> None:
        self.streams: dict[Address, Stream] = {}
        self.notes: dict[str, Any] = {key: list(segments) for key, segments in start.notes.items()}
        """Plain JSON values: they travel with a lease."""
        self.routes: dict[int, Any] = {}
        """By step, the last answer of a merge."""
        self.splits_ahead = 0
        """While the passes or inputs that are open hold fewer splits than this, the next is opened too."""
        self.demanding = True
        """While False, `reach` only looks."""

    def open(self, address: Address, passes: Passes) -> Stream:
        return Stream(address)

    def shards_ahead(self, stage: int) -> int:
        """How many shards of that stage to open before their turn."""
        return 0

    def reach(self, address: Address, upto: int, passes: Passes) -> Reach:
        stream = self.streams.get(address)
        if stream is None:
            stream = self.streams[address] = self.open(address, passes)
        if upto > stream.wanted:
            stream.looked = max(stream.looked, upto)
            stream.wanted = upto if self.demanding else stream.wanted
        if stream.failure is not None:
            return Reach(upto, False)
        if stream.resuming and not stream.ended:
            return Reach(0, False)
        return static_reach(stream.known, upto) if stream.ended else Reach(min(stream.known, upto), False)

    def release(self, address: Address, position: int) -> None:
        stream = self.streams.get(address)
        if stream is not None:
            stream.release(position)
            if position == ENDLESS:
                self.streams.pop(address).close()

    def close_shards(self, any_shard: Address) -> None:
        """Closes the shards that were opened ahead, and whose turn never came."""
        stage, _, *rest = any_shard
        for address in [address for address in self.streams if [address[0], *address[2:]] == [stage, *rest]]:
            self.release(address, ENDLESS)

    def close(self) -> None:
        for address in list(self.streams):
            self.release(address, ENDLESS)

    def note(self, step: NumberedStep, address: Address, value: Any, topic: str = "") -> None:
        self.notes[_key(step, address, topic)] = value

    def recall(self, step: NumberedStep, address: Address, default: Any, topic: str = "") -> Any:
        return self.notes.get(_key(step, address, topic), default)

    def forget(self, step: NumberedStep, address: Address, topic: str = "") -> None:
        self.notes.pop(_key(step, address, topic), None)


def _key(step: NumberedStep, address: Address, topic: str) -> str:
    return f"{step.number}:{address.pass_key}:{topic}"
