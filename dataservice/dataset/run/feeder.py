"""Feeds a stage from the streams that it reads, in one thread: for the inline run and in the client.

The generators here yield None where they would have to wait, so that one thread can serve several, and an
empty chunk where they are busy but have nothing yet, so that their caller can keep an eye on the time.
"""

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias

from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.addresses import Address, Passes
from dataservice.dataset.primitives.inputs import BEGINNING, Chunk, Inputs, SkipNote, Start, Stream
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.state.split_log import Recorder, SplitLog

logger = logging.getLogger("dataservice")

LOGGED_SKIPS = 100

Chunks: TypeAlias = Generator[Chunk | None, None, None]


class SkipLog:
    """Logs and counts the skips of one epoch. A note that comes twice counts once."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._counts: dict[tuple[Address, int], int] = {}
        self._logged: set[tuple[Address, int, int]] = set()
        self.total = 0

    def record(self, notes: list[SkipNote]) -> None:
        if not self._quiet:
            for address, step, ordinal, summary in notes:
                before = self.total
                known = self._counts.get((address, step), 0)
                self._counts[address, step] = max(known, ordinal)
                self.total += max(0, ordinal - known)
                if len(self._logged) < LOGGED_SKIPS and (address, step, ordinal) not in self._logged:
                    self._logged.add((address, step, ordinal))
                elif self.total.bit_length() == before.bit_length():  # from then on, each time that it doubles
                    continue
                logger.warning("ignore_errors has skipped %d in epoch %d: %s", self.total, address.epoch, summary)


@dataclass(frozen=True)
class Supply:
    """What the stages that one thread runs have in common."""

    chunks: Callable[[Recorder], Chunks]
    """Gives a stream from the recorder's start on, and records it."""
    split_log: SplitLog | None
    skips: SkipLog
    splits_ahead: Callable[[], int] = int

    def recorder(self, address: Address, reader: Address | None = None, passes: Passes = ()) -> Recorder:
        if self.split_log is None:
            return Recorder(lambda _: None, address, reader, passes, BEGINNING)
        return self.split_log.recorder(address, reader, passes)


class _FedStream(Stream):
    def __init__(self, recorder: Recorder, supply: Chunks) -> None:
        super().__init__(recorder.address, recorder.start)
        self.recorder = recorder
        self.supply = supply

    def close(self) -> None:
        self.supply.close()


class Feeder(Inputs):
    def __init__(self, stage: Stage, address: Address, start: Start, supply: Supply) -> None:
        super().__init__(start)
        self._head = stage.head
        self._supply = supply
        self.scope = Scope(address, self)

    def open(self, address: Address, passes: Passes) -> Stream:
        recorder = self._supply.recorder(address, self.scope.address, passes)
        return _FedStream(recorder, self._supply.chunks(recorder))

    def close(self) -> None:
        super().close()
        del self.scope  # it refers back to this

    def wait_for(self, start: int, stop: int) -> Generator[Chunk | None, None, int]:
        """Makes the positions from `start` to `stop` readable. Returns `stop`, or the stage's earlier end."""
        while True:
            self.splits_ahead = self._supply.splits_ahead()
            ready, ended = self._head.reach(stop, self.scope)
            self._head.release(start, self.scope)
            if ready == stop or ended:
                return ready
            fed = [self._feed(stream) for stream in self.streams.values() if stream.starved]
            yield Chunk(0, []) if any(fed) else None

    def _feed(self, stream: Stream) -> bool:
        """Takes one chunk, since a stream may turn out not to be needed. False if none is there yet."""
        assert isinstance(stream, _FedStream)
        try:
            chunk = next(stream.supply)
        except StopIteration:
            stream.ended = True
            return True
        if chunk is not None:
            self._supply.skips.record(stream.add(chunk))
            if stream.skips.cut_in is not None:
                stream.recorder.cut_in(stream.skips.cut_in)
        return chunk is not None
