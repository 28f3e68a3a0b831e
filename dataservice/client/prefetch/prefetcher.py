"""A loader's one way to run ahead of its loop. The package's docstring has the theory of operation."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from functools import partial

from dataservice.client.epoch import Epoch, Make, ReadyRange, Take
from dataservice.client.job import Job
from dataservice.client.prefetch.device_transfer import DeviceTransfer
from dataservice.client.prefetch.ready_ranges import ReadyRanges
from dataservice.client.read.meter import Meter
from dataservice.client.read.options import ReadOptions
from dataservice.dataset.state.resume import Place
from dataservice.integrations.converter import Converter

_ANSWER_SECONDS = 0.1


class Prefetcher:
    """A prefetcher holds at most one epoch that the loop has not come to. A wrong guess costs only its work."""

    def __init__(self, converter: Converter, meter: Meter) -> None:
        self._converter = converter
        self._meter = meter
        self._lock = threading.Lock()
        self._upcoming: Epoch | None = None
        self._upcoming_is_restored = False
        """Whether a saved state leads to that epoch. Otherwise it is a guess, and was opened early."""
        self._latest_epoch: int | None = None
        self._epoch_step = 1
        """0 after two runs of one epoch, as in a validation that always sets the same epoch."""

    # Within an epoch

    @contextlib.contextmanager
    def reading(self, run: Epoch, may_open_next: Callable[[], bool]) -> Iterator[tuple[Take, Make]]:
        """Gives the loop its two functions: one takes the next range, and one makes an element of it."""
        converter = self._converter
        converter.begin()
        # Inline, user code draws from the loop's global generators, so nothing may run beside the loop.
        to_device = converter.sends_ahead and run.readers is not None
        make = operator.getitem if to_device else converter.maker()
        with contextlib.ExitStack() as stack:
            ranges = None
            if run.readers is not None and not _reads_on_demand(run):
                make_ahead = make if to_device or converter.suits_any_thread else None
                ranges = ReadyRanges(run, run.readers, make_ahead, run.options.ends_in_client(run.plan))
                stack.callback(ranges.close)
            pull = partial(self._pull, run, ranges, may_open_next)
            take: Take = partial(self._meter.waiting_for, partial(pull, True))
            poll: Take = partial(pull, False)
            if ranges is not None:
                take = partial(ranges.take, take)
                poll = partial(ranges.take, poll)
            if to_device:
                transfer = DeviceTransfer(take, poll, converter, self._meter)
                stack.callback(transfer.close)
                take = transfer.take
            yield take, make

    def _pull(
        self, run: Epoch, ranges: ReadyRanges | None, may_open_next: Callable[[], bool], block: bool
    ) -> ReadyRange | None:
        if ranges is not None:
            ready = ranges.pull(block)
        elif block:
            ready = run.next_range()
        else:
            ready = run.range_without_wait()
        if run.nears_end and may_open_next():
            is_subscribed = self.open_next(run)
            if ranges is not None and not is_subscribed:
                ranges.take_slow_path_next()
        return ready

    # Between epochs

    def open_next(self, run: Epoch) -> bool:
        """Opens the epoch that is likely to follow `run`. Returns False if it must be called again to get that far.

        Clients that share a job must first ask the dispatcher. Only after the last batch does it wait for the answer.
        """
        with self._lock:
            if self._upcoming is None and self._latest_epoch is not None:
                self._upcoming = run.sibling(Place(self._latest_epoch + self._epoch_step))
                self._upcoming_is_restored = False
            upcoming = self._upcoming
            if upcoming is None or self._upcoming_is_restored:
                return True
            try:
                upcoming.open_early(_ANSWER_SECONDS if run.finished else 0)
            except BaseException:  # an interrupt has ended its generators, and it would pass for empty
                self._drop_upcoming()
                raise
            return upcoming.is_under_way

    def restored_epoch(self, begin: Callable[[], Epoch]) -> Epoch:
        """The epoch of a loaded state, which had to be begun to see whether anything is left of it."""
        if self._upcoming is None or not self._upcoming_is_restored:
            self._drop_upcoming()
            self._upcoming = begin()
            self._upcoming_is_restored = True
        return self._upcoming

    def forget_restored_epoch(self) -> None:
        if self._upcoming_is_restored:
            self._drop_upcoming()

    def take_upcoming(self, place: Place, job: Job | None, options: ReadOptions) -> Epoch | None:
        """As each epoch begins. Gives the upcoming epoch, if it is this one and its work is still valid."""
        with self._lock:
            is_repeat = place.epoch == self._latest_epoch and not place.position
            self._epoch_step = 0 if is_repeat else 1
            self._latest_epoch = place.epoch
            run = self._upcoming
            self._upcoming = None
        if run is None:
            return None
        is_usable = False
        try:
            is_usable = run.is_for(job, options) and self._starts_at(run, place)
        finally:
            if not is_usable:
                run.close()
        return run if is_usable else None

    def _starts_at(self, run: Epoch, place: Place) -> bool:
        if self._upcoming_is_restored:
            return run.origin is place
        return run.origin == place and run.confirm_early_work()

    def _drop_upcoming(self) -> None:
        run = self._upcoming
        self._upcoming = None
        if run is not None:
            with contextlib.suppress(ValueError):  # another thread is opening it
                run.close()

    def close(self) -> None:
        """Safe in a finalizer."""
        self._latest_epoch = None
        self._drop_upcoming()


def _reads_on_demand(run: Epoch) -> bool:
    """Claims and copies go to whichever loop is ready for them. A stage in the client would copy past its budget."""
    options = run.options
    has_budgeted_stage = options.ends_in_client(run.plan) and options.prefetch_bytes is not None
    return options.claiming or options.parallel or has_budgeted_stage
