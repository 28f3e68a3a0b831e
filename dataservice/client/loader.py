"""The public Loader: an iterable that runs one epoch after another."""

import contextlib
import dataclasses
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, TypeVar

from dataservice import arguments, nest
from dataservice.client.epoch import MAX_UNCONSUMED, Epoch, element_of
from dataservice.client.job import Job
from dataservice.client.pieces import ReadOptions, remote_pieces
from dataservice.client.ranks import Share
from dataservice.client.waiter import Waiter
from dataservice.dataset.dataset import known_length
from dataservice.dataset.drive import Pieces, SkipLog
from dataservice.dataset.inline import inline_pieces
from dataservice.dataset.ledger import Ledger
from dataservice.dataset.plan import Plan
from dataservice.dataset.resume import Place, place_of, state_of
from dataservice.dataset.scope import ENDLESS
from dataservice.errors import Cancelled, FailedPrecondition, InvalidArgument
from dataservice.reader.errands import COPY_BITS

logger = logging.getLogger("dataservice")

_MAX_CLAIMED_EPOCH = 1 << 40

Value = TypeVar("Value")


def _close(job: Job, owner: int) -> None:
    if os.getpid() == owner:
        job.close()
        job.join()


class Loader:
    """Made by `Dataset.distribute` and `from_dataset_id`. Each iterator runs the next epoch."""

    def __init__(self, source: Job | Plan, options: ReadOptions, convert: Callable[[Any], Any] | None) -> None:
        self._source, self._options, self._convert = source, options, convert
        self._epoch: int | None = None
        self._epoch_was_set = False
        self._restored: Place | None = None
        self._runs: list[Epoch] = []
        """The latest, after the one before it if that was read to its end."""
        self._closed, self._process = False, os.getpid()
        self._skips = SkipLog()
        self._finalizer = weakref.finalize(self, _close, source, self._process) if isinstance(source, Job) else None

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run."""
        if self._epoch is not None:
            return self._epoch
        if isinstance(job := self._source, Job) and self._options.claiming:  # a newcomer joins the open one
            return self._await(job, lambda: job.client.member.epoch if job.client.member else None) >> COPY_BITS
        return self._plan().options.epoch or 0

    def set_epoch(self, n: int) -> None:
        """Makes the next iterator run epoch `n`. A position that was restored in that epoch stays."""
        self._epoch, self._epoch_was_set = (
            arguments.integer("the epoch", n, 0, _MAX_CLAIMED_EPOCH if self._options.claiming else arguments.MAX_COUNT),
            True,
        )

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        """The position after the latest batch that the loop has received, or `unconsumed` batches before that."""
        self._check_ordered()
        steps, runs = arguments.integer("unconsumed", unconsumed, 0, MAX_UNCONSUMED), list(self._runs)
        if runs and (steps or runs[-1].open or not self._epoch_was_set):
            for run in reversed(runs):
                if steps <= run.rounds:
                    return state_of(self._plan(), run.place(steps))
                steps -= run.rounds
        if unconsumed:
            received = sum(run.rounds for run in runs)
            raise InvalidArgument(
                f"unconsumed={unconsumed}, but only the last {received} batches can be stepped back over"
            )
        return state_of(self._plan(), self._next_place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from a position that `state_dict` gave, in any process and on any rank."""
        self._check_ordered()
        place = place_of(state, self._plan())
        plan = self._plan().variant(place.changes)
        if place.position and plan.indexed and (plan.length or 0) < place.position + self._options.share.least_round:
            place = Place(place.epoch + 1, after_end=True)
        self._restored, self._epoch, self._epoch_was_set, self._runs = place, place.epoch, False, []

    def __len__(self) -> int:
        if self._options.claiming:
            raise TypeError("with a job_name alone, a client's share of an epoch depends on how fast the others read")
        if self._options.parallel and isinstance(self._source, Job):
            raise TypeError("in parallel_epochs, an epoch's length depends on how many workers join it")
        return self._options.share.steps(known_length(self._plan().length))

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

    def _check_ordered(self) -> None:
        if (option := self._options.unordered_by) is not None:
            raise FailedPrecondition(
                f"with {option}, batches come in no fixed order, so there is no position to save or restore"
            )

    def _await(self, job: Job, known: Callable[[], Value | None]) -> Value:
        with Waiter(job, self._options.timeout) as waiter:
            return waiter.until(known)

    def _plan(self) -> Plan:
        source = self._source
        return source if isinstance(source, Plan) else source.plan or self._await(source, lambda: source.plan)

    def _next_place(self) -> Place:
        """A loop that sets the epoch in which its state was saved, after the last batch, must not get that again."""
        restored, epoch = self._restored, self.epoch
        if restored is not None and epoch in (restored.epoch, restored.epoch - restored.after_end):
            return restored
        return Place(epoch)

    def _run_epoch(self) -> Generator[Any, None, None]:
        self._check_usable()
        plan, place, convert, stride = self._plan(), self._next_place(), self._convert, self._options.share.consumers
        if place.epoch != self.epoch:
            logger.info("epoch %d had been read to its end when the state was saved", self.epoch)
            self._epoch, self._epoch_was_set = place.epoch, False
            return
        member = self._source.client.member if isinstance(self._source, Job) else None
        came_late = member is not None and member.came_late and self._epoch is None
        may_be_over = (came_late or place.position > 0) and not self._epoch_was_set
        with self._begin(plan, place) as run:
            while (stretch := run.take()) is not None:
                elements, indices = stretch
                for index in indices:
                    # In a list, so that this generator does not keep the batch alive while it is suspended.
                    made = [elements[index] if convert is None else nest.map_leaves(convert, elements[index])]
                    run.position += stride
                    yield made.pop()
                    if self._closed:
                        self._check_usable()
                del stretch, elements  # or the frame's memory would stay lent during the wait for the next
                self._check_usable()
        if may_be_over and not run.rounds and run.counted < run.position + self._options.share.least_round:
            yield from self._run_epoch()
        else:
            self._report(plan, run)

    @contextlib.contextmanager
    def _begin(self, plan: Plan, place: Place) -> Iterator[Epoch]:
        job, options = self._source if isinstance(self._source, Job) else None, self._options
        waiter, skips, address = Waiter(job, options.timeout) if job else None, SkipLog(), plan.address(place.epoch)

        def pieces(ledger: Ledger, position: int, options: ReadOptions, skips: SkipLog) -> Pieces:
            if job is None or waiter is None:
                return inline_pieces(ledger.plan, address, ledger, skips)
            return remote_pieces(job, options, ledger, position, skips, waiter)

        def pad(position: int) -> Any:
            alone = dataclasses.replace(options, share=Share(), shared=False, prefetch_bytes=1)
            return element_of(pieces(Ledger(plan, address), 0, alone, SkipLog(quiet=True)), position, waiter)

        ledger = Ledger(plan.variant(place.changes), address, place.position, place.cursor)
        in_order = (
            job is None
            or not options.unordered_by
            or (plan.ends_in_client and not (options.shared or options.parallel))
        )
        run = Epoch(
            place,
            ledger if in_order else None,
            pieces(ledger, place.position, options, skips),
            options.share,
            waiter,
            pad,
        )
        self._runs = [*(former for former in self._runs[-1:] if former.finished), run]
        self._epoch, self._epoch_was_set, self._restored, self._skips = place.epoch + 1, False, None, skips
        with waiter or contextlib.nullcontext(), contextlib.closing(run), contextlib.ExitStack() as stack:
            if job is not None and (ranks := job.ranks) is not None:
                ranks.begin(place.epoch)
                stack.callback(lambda: ranks.end(run.finished))
            yield run

    def _report(self, plan: Plan, run: Epoch) -> None:
        epoch, options = run.origin.epoch, self._options
        if options.claiming and not run.rounds and plan.length != 0:
            logger.warning("the job's other clients had claimed all of epoch %d, so this one got none of it", epoch)
        if plan.length not in (None, run.counted, ENDLESS) and not (
            options.parallel or options.claiming or run.origin.changes
        ):
            logger.warning("epoch %d had %d elements, but len() says %d", epoch, run.counted, plan.length)
        if options.share.remainder == "drop" and run.counted > run.position and not plan.reshuffles:
            warnings.warn(
                f'remainder="drop" leaves out the same last {run.counted - run.position} of every epoch, since the '
                'data is not shuffled. Use remainder="uneven" to evaluate, or "pad"',
                stacklevel=3,
            )
