"""The public Loader: an iterable that runs one epoch after another."""

import atexit
import contextlib
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, TypeVar

from dataservice import arguments, nest
from dataservice.client.epoch import MAX_UNCONSUMED, Epoch
from dataservice.client.job import Job
from dataservice.client.pieces import ReadOptions
from dataservice.client.stats import Stats
from dataservice.client.waiter import Waiter
from dataservice.dataset.dataset import known_length
from dataservice.dataset.plan import Plan
from dataservice.dataset.resume import Place, place_of, state_of
from dataservice.dataset.scope import ENDLESS
from dataservice.errors import Cancelled, FailedPrecondition, InvalidArgument
from dataservice.reader.errands import COPY_BITS
from dataservice.reader.meter import Meter

logger = logging.getLogger("dataservice")

_MAX_CLAIMED_EPOCH = 1 << 40

Value = TypeVar("Value")

_iterators: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    """Later, the modules that their clean-up needs may be gone."""
    for iterator in list(_iterators):
        with contextlib.suppress(ValueError):  # it is running in another thread
            iterator.close()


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
        self._ahead: Epoch | None = None
        """The restored epoch, if it had to be begun to see whether anything is left of it."""
        self._run: Epoch | None = None
        """The one that the loop is in."""
        self._closed, self._process = False, os.getpid()
        self._job = source if isinstance(source, Job) else None
        self._meter = self._job.meter if self._job else Meter()
        self._finalizer = weakref.finalize(self, _close, source, self._process) if isinstance(source, Job) else None

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run. After a resume, it may wait for the first batch to know."""
        if self._restored is not None and self._restored.position and not self._epoch_was_set:
            self._pass_finished_epoch(self._restored)
        if self._epoch is not None:
            return self._epoch
        if (job := self._job) is not None and self._options.claiming:  # a newcomer joins the open one
            return self._await(job, lambda: job.client.member.epoch if job.client.member else None) >> COPY_BITS
        return self._plan().options.epoch or 0

    def _pass_finished_epoch(self, restored: Place) -> None:
        """A state does not say whether its batch was the last, where only the next one would show that."""
        plan = self._plan()
        run = self._ahead = self._ahead or Epoch(plan, restored, self._job, self._options)
        if not plan.indexed and plan.length != ENDLESS:
            run.count_round()
        if run.is_over:
            self._restore(Place(restored.epoch + 1, after_end=True))

    def _restore(self, place: Place | None) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._restored, self._ahead = place, None
        if place is not None:
            self._epoch, self._epoch_was_set, self._run = place.epoch, False, None

    def set_epoch(self, n: int) -> None:
        """Makes the next iterator run epoch `n`. A position that was restored in that epoch stays."""
        highest = _MAX_CLAIMED_EPOCH if self._options.claiming else arguments.MAX_COUNT
        self._epoch, self._epoch_was_set = arguments.integer("the epoch", n, 0, highest), True

    def state_dict(self, unconsumed: int = 0) -> dict[str, Any]:
        """The position after the latest batch that the loop has received, or `unconsumed` batches before that."""
        self._check_ordered()
        steps, run = arguments.integer("unconsumed", unconsumed, 0, MAX_UNCONSUMED), self._run
        while run is not None and steps > run.rounds:
            steps, run = steps - run.rounds, run.before
        if run is None and unconsumed:
            raise InvalidArgument(
                f"unconsumed={unconsumed}, but only the last {unconsumed - steps} batches can be stepped back over"
            )
        place = None if run is None else run.place(steps)
        moved = self._epoch_was_set and not unconsumed and not (run and run.open)
        if place is None or (moved and not (place.after_end and place.epoch == self._epoch)):
            place = self._next_place()
        return state_of(self._plan(), place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from a position that `state_dict` gave, in any process and on any rank."""
        self._check_ordered()
        self._restore(place_of(state, self._plan()))

    def __len__(self) -> int:
        if self._options.claiming:
            raise TypeError("with a job_name alone, a client's share of an epoch depends on how fast the others read")
        if self._options.parallel and self._job is not None:
            raise TypeError("in parallel_epochs, an epoch's length depends on how many workers join it")
        return self._options.share.steps(known_length(self._plan().length))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._check_usable()
        _iterators.add(iterator := self._run_epoch())
        return iterator

    def stats(self) -> dict[str, Any]:
        """Where the time has gone since the loader began, with a "verdict". docs/tuning.md lists the keys."""
        job, meter = self._job, self._meter
        plan = self._source if isinstance(self._source, Plan) else self._source.plan
        usage, budgeted = meter.usage(), self._options.prefetch_bytes is not None
        startup = usage.waited_seconds if meter.startup_seconds is None else meter.startup_seconds
        stats = Stats(plan, usage, startup, job.work() if job else None, budgeted)
        return stats.as_dict() | {"skipped": self._run.skips.total if self._run else 0}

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
        if os.getpid() != self._process and self._job is not None:
            raise FailedPrecondition("a Loader cannot be used in a forked process. Call distribute() after the fork")

    def _check_ordered(self) -> None:
        if (option := self._options.unordered_by) is not None:
            raise FailedPrecondition(
                f"with {option}, batches come in no fixed order, so there is no position to save or restore"
            )

    def _await(self, job: Job, known: Callable[[], Value | None]) -> Value:
        with contextlib.closing(Waiter(job, self._options.timeout)) as waiter:
            return waiter.until(known)

    def _plan(self) -> Plan:
        source = self._source
        return source if isinstance(source, Plan) else source.plan or self._await(source, lambda: source.plan)

    def _next_place(self) -> Place:
        """A loop that sets the epoch in which its state was saved, after the last batch, must not get that again."""
        restored, epoch = self._restored, self.epoch if self._epoch is None else self._epoch
        if restored is not None and epoch in (restored.epoch, restored.epoch - restored.after_end):
            return restored
        return Place(epoch)

    def _run_epoch(self) -> Generator[Any, None, None]:
        self._check_usable()
        plan, epoch, convert, stride = self._plan(), self.epoch, self._convert, self._options.share.consumers
        if (place := self._next_place()).epoch != epoch:
            logger.info("epoch %d had been read to its end when the state was saved", epoch)
            self._restore(place)
            return
        member = self._job.client.member if self._job else None
        came_late = member is not None and member.came_late and self._epoch is None
        with self._begin(plan, place) as run, self._meter.following(run):
            while (stretch := self._meter.waiting_for(run.take)) is not None:
                elements, indices = stretch
                for index in indices:
                    # In a list, so that this generator does not keep the batch alive while it is suspended.
                    made = [elements[index] if convert is None else nest.map_leaves(convert, elements[index])]
                    run.position += stride
                    yield made.pop()
                    self._run = run
                    if self._closed:
                        self._check_usable()
                del stretch, elements  # or the frame's memory would stay lent during the wait for the next
                self._check_usable()
        if came_late and not run.rounds:
            yield from self._run_epoch()
        else:
            self._report(plan, run)

    @contextlib.contextmanager
    def _begin(self, plan: Plan, place: Place) -> Iterator[Epoch]:
        former, ranks = self._run, self._job.ranks if self._job else None
        if self._ahead is not None and self._ahead.origin is place:
            run, self._ahead = self._ahead, None
        else:
            run = Epoch(plan, place, self._job, self._options)
        if former is not None and (former.finished or former.is_over):
            run.before, former.before = former, None
        self._epoch, self._epoch_was_set, self._run = place.epoch + 1, False, run
        self._restore(None)
        former = former if former is not None and former.open else None
        if ranks is not None:
            ranks.begin(place.epoch)
        try:
            yield run
        finally:
            run.close()
            if former is not None and former.open and run.rounds < former.rounds and self._run is run:
                self._run = former  # this was a peek from within that loop
            if ranks is not None:
                ranks.end(place.epoch)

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
