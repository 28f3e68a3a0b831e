"""One rank of a round robin: which elements are its own, and what it notices about the others."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.index import divide_up

logger = logging.getLogger("dataservice")

REMAINDERS = ("drop", "pad", "uneven")

_REPORT_SECONDS = (5.0, 60.0)
_LISTED = 8


@dataclass(frozen=True)
class Share:
    consumers: int = 1
    index: int = 0
    remainder: str = "drop"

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
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered[:_LISTED]))}{more}"


class RankWatch:
    """Warns of ranks that are missing or in other epochs, once that has lasted. Nobody waits for them."""

    def __init__(self, job_name: str, share: Share, clock: Callable[[], float]) -> None:
        self._job_name, self._share, self._clock = job_name, share, clock
        self._epoch = self._finished = 0
        self._reading = False
        self._report_at: dict[object, float] = {}

    @property
    def consumer(self) -> pb.Consumer:
        return pb.Consumer(
            index=self._share.index, epoch=self._epoch, epochs_finished=self._finished, reading=self._reading
        )

    def begin(self, epoch: int) -> None:
        self._epoch, self._reading = epoch, True

    def end(self, finished: bool) -> None:
        self._reading, self._finished = False, self._finished + finished

    def observe(self, consumers: Sequence[pb.Consumer]) -> None:
        """Each has reported at its own time, so epochs alone differ whenever they are short."""
        if not consumers:
            return
        troubles: dict[object, str] = {}
        if missing := frozenset(range(self._share.consumers)).difference(one.index for one in consumers):
            troubles[missing] = (
                f"{_named(missing)} of {self._share.consumers} is missing, so its share is not being read"
            )
        reading = [one for one in consumers if one.reading]
        if len(epochs := sorted({one.epoch for one in reading})) > 1:
            places = ", ".join(
                f"{_named(one.index for one in reading if one.epoch == epoch)} in epoch {epoch}"
                for epoch in epochs[:_LISTED]
            )
            left_early = len({one.epoch - one.epochs_finished for one in reading}) > 1
            troubles["left early" if left_early else tuple(epochs)] = (
                f"the ranks are in different epochs ({places}), so their batches overlap. A peek such as "
                "next(iter(loader)) uses up an epoch: call set_epoch on every rank"
            )
        now = self._clock()
        self._report_at = {key: self._report_at.get(key, now + _REPORT_SECONDS[0]) for key in troubles}
        for key, text in troubles.items():
            if now >= self._report_at[key]:
                logger.warning("in the job %r, %s", self._job_name, text)
                self._report_at[key] = now + _REPORT_SECONDS[1]
