"""The public Loader: an iterable that runs one epoch after another."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from dataservice import arguments, nest
from dataservice.client.epochs import ReadOptions, Waiter, remote_pieces
from dataservice.client.job import Job
from dataservice.dataset.dataset import known_length
from dataservice.dataset.drive import Pieces, SkipLog
from dataservice.dataset.inline import checked, inline_pieces
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import ENDLESS
from dataservice.errors import Cancelled, FailedPrecondition

logger = logging.getLogger("dataservice")


def _close(job: Job, owner: int) -> None:
    if os.getpid() == owner:
        job.close()
        job.join()


class Loader:
    """Made by `Dataset.distribute` and `from_dataset_id`. Each iterator runs the next epoch."""

    def __init__(self, source: Job | Plan, options: ReadOptions, convert: Callable[[Any], Any] | None) -> None:
        self._source, self._options, self._convert = source, options, convert
        self._epoch: int | None = None
        self._closed, self._process = False, os.getpid()
        self._skips = SkipLog()
        self._finalizer = weakref.finalize(self, _close, source, self._process) if isinstance(source, Job) else None

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run."""
        return (self._plan().options.epoch or 0) if self._epoch is None else self._epoch

    def set_epoch(self, n: int) -> None:
        """Makes the next iterator run epoch `n`."""
        self._epoch = arguments.integer("the epoch", n)

    def __len__(self) -> int:
        if self._options.parallel and isinstance(self._source, Job):
            raise TypeError("in parallel_epochs, an epoch's length depends on how many workers join it")
        return known_length(self._plan().length)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._check_usable()
        return self._run_epoch()

    def stats(self) -> dict[str, Any]:
        """Of the latest epoch. "skipped": the failures that `ignore_errors` has skipped."""
        return {"skipped": self._skips.total}

    def close(self) -> None:
        """Ends the job. Batches stay valid. An iterator, in any thread, raises Cancelled."""
        self._closed = True
        if self._finalizer is not None:
            self._finalizer()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Loader cannot be pickled or copied. Pass the Dataset, and call distribute() there")

    def _check_usable(self) -> None:
        if self._closed:
            raise Cancelled("the loader was closed")
        if os.getpid() != self._process and isinstance(self._source, Job):
            raise FailedPrecondition("a Loader cannot be used in a forked process. Call distribute() after the fork")

    def _plan(self) -> Plan:
        if isinstance(self._source, Plan):
            return self._source
        with Waiter(self._source, self._options.timeout) as waiter:
            return waiter.plan()

    def _pieces(self, plan: Plan, epoch: int, skips: SkipLog) -> Pieces:
        if isinstance(self._source, Job):
            return remote_pieces(self._source, self._options, epoch, skips)
        return checked(inline_pieces(plan, plan.address(epoch), skips), plan.address(epoch), skips)

    def _run_epoch(self) -> Generator[Any, None, None]:
        self._check_usable()
        plan, epoch, convert, count = self._plan(), self.epoch, self._convert, 0
        self._epoch, self._skips = epoch + 1, SkipLog()
        with contextlib.closing(self._pieces(plan, epoch, self._skips)) as pieces:
            for piece in pieces:
                assert piece is not None
                elements = piece.content
                for index in range(piece.count):
                    yield elements[index] if convert is None else nest.map_leaves(convert, elements[index])
                    if self._closed:
                        self._check_usable()
                count += piece.count
                del piece, elements  # or the frame's memory would stay lent during the wait for the next
                self._check_usable()
        if plan.length not in (None, count, ENDLESS) and not self._options.parallel:
            logger.warning("epoch %d had %d elements, but len() says %d", epoch, count, plan.length)
