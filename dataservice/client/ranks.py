"""One rank of a round robin: which elements are its own, and what it notices about the others."""

import collections
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.steps.index import divide_up
from dataservice.errors import FailedPrecondition
from dataservice.wait_reports import WaitReports

logger = logging.getLogger("dataservice")

REMAINDERS = ("auto", "drop", "pad", "uneven")

_SKEW_SECONDS = 0.05
_KEPT_RUNS = 256
_LISTED = 8


@dataclass(frozen=True)
class Share:
    consumers: int = 1
    index: int = 0
    remainder: str = "drop"
    """Before an epoch, "auto" becomes "drop" or "cut". A cut sequence has only whole rounds."""

    def steps(self, length: int) -> int:
        if self.remainder == "drop":
            return length // self.consumers
        return divide_up(length - (self.index if self.remainder == "uneven" else 0), self.consumers)

    @property
    def least_round(self) -> int:
        """The fewest elements that make one."""
        return self.consumers if self.remainder == "drop" else 1


def _named(indices: Iterable[int]) -> str:
    ordered = sorted(set(indices))
    more = f" and {len(ordered) - _LISTED} more" if len(ordered) > _LISTED else ""
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(map(str, ordered[:_LISTED]))}{more}"


class RankWatch:
    """Warns of ranks that are missing or in other epochs, once that has lasted. Nobody waits for them.

    Ranks may drift apart, so that alone is no error. It raises if a peek on some ranks explains the distance.
    """

    def __init__(self, job_name: str, share: Share, clock: Callable[[], float], readers: range | None = None) -> None:
        self._job_name = job_name
        self._share = share
        self._clock = clock
        self._readers = readers or range(share.consumers)
        self._runs: collections.deque[list[float]] = collections.deque(maxlen=_KEPT_RUNS)
        """The epoch, the start and the end of each recent iterator."""
        self._peeks = 0
        """How many epochs it has used up by looking at their first batches."""
        self._peeked_at: int | None = None
        self._reports: dict[object, WaitReports] = {}

    @property
    def consumer(self) -> pb.Consumer:
        epochs = self._epochs_at(self._clock(), 0)
        return pb.Consumer(
            index=self._share.index, epoch=min(epochs, default=0), reading=bool(epochs), peeks=self._peeks
        )

    def begin(self, epoch: int) -> None:
        if self._peeked_at == epoch - 1:  # and set_epoch has not undone that
            self._peeks += 1
        self._peeked_at = None
        self._runs.append([epoch, self._clock(), math.inf])

    def end(self, epoch: int, was_peek: bool = False) -> None:
        if was_peek:
            self._peeked_at = epoch
        for run in reversed(self._runs):
            if run[0] == epoch and run[2] == math.inf:
                run[2] = self._clock()
                return

    def _epochs_at(self, when: float, margin: float) -> set[int]:
        return {int(epoch) for epoch, start, end in list(self._runs) if start - margin <= when <= end + margin}

    def observe(self, consumers: Sequence[pb.Consumer]) -> None:
        """Each has reported at its own time, and is compared with where this rank was then."""
        troubles: dict[object, str] = {}
        missing = frozenset(self._readers).difference(one.index for one in consumers)
        if consumers and missing:
            troubles[missing] = (
                f"{_named(missing)} of {self._share.consumers} is missing. It is not reading, or it has other code, "
                "data or paths, or reads from other workers"
            )
        now = self._clock()
        apart = [
            (one.index, one.epoch - min(own))
            for one in consumers
            if one.reading and (own := self._epochs_at(now - one.age_seconds, _SKEW_SECONDS)) and one.epoch not in own
        ]
        if apart:
            gap = apart[0][1]
            own_epoch = self.consumer.epoch
            troubles["apart"] = (
                f"the ranks are in different epochs ({_named(index for index, own in apart if own == gap)} in epoch "
                f"{own_epoch + gap}, rank {self._share.index} in epoch {own_epoch}), so their batches overlap. A peek "
                "such as next(iter(loader)) uses up an epoch: call set_epoch on every rank"
            )
        self._reports = {key: self._reports.get(key) or WaitReports() for key in troubles}
        for key, text in troubles.items():
            if self._reports[key].is_due(now):
                logger.warning("in the job %r, %s", self._job_name, text)
                if key == "apart" and any((one.index, one.peeks - self._peeks) in apart for one in consumers):
                    raise FailedPrecondition(f"in the job {self._job_name!r}, {text}")
