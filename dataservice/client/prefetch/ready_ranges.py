"""Makes an epoch's next elements in the threads that receive frames, so that a busy loop finds them ready.

Between two steps the processor's caches go cold, so every call in `next()` costs several microseconds. The loop's quick
path is therefore only `ReadyRanges.take`.
"""

import collections
import math
from collections.abc import Sequence

from dataservice import pickling, tensors
from dataservice.client.epoch import Epoch, Make, ReadyRange, Take
from dataservice.client.read.driver import DeferredAck, EpochReaders

_MADE_AHEAD = 64  # of a frame. A loop that takes more is quick enough to keep our code in its caches
_READIED_BY_LOOP = 8
# A stage that runs in the client copies its frames, so it goes ahead by two elements, or further within these.
_COPIED_ELEMENTS = 2
_COPIED_BYTES = 24 << 20
_COPIED_RANGES = 64


class ReadyRanges:
    """A frame's ack goes when the loop comes to its elements, so until then they count against the budget.

    Args:
        run: The epoch.
        readers: Its readers.
        make: Makes the loop's element. None if only the loop's thread may do that.
        ends_in_client: Whether the last stage runs in this process.
    """

    def __init__(self, run: Epoch, readers: EpochReaders, make: Make | None, ends_in_client: bool) -> None:
        self._run = run
        self._readers = readers
        self._wakeup = readers.wakeup
        self._make = make
        self._ends_in_client = ends_in_client
        self._ready: collections.deque[tuple[ReadyRange, Sequence[DeferredAck]]] = collections.deque()
        self._loop_wants_lock = False

    # The loop's thread

    def take(self, otherwise: Take) -> ReadyRange | None:
        """The quick path. `otherwise` must lead to `pull`."""
        if self._wakeup.is_set or not self._ready:
            return otherwise()
        ready, acks = self._ready.popleft()
        for post, message in acks:  # as `_post` does, but without its call
            post(message, True)
        return ready

    def pull(self, block: bool) -> ReadyRange | None:
        """The slow path, which also deals with other events. Without `block`, None means that none is ready."""
        self._loop_wants_lock = True
        try:
            with self._run.pull_lock:
                self._loop_wants_lock = False
                self._wakeup.is_set = False
                ready = self._next_range(block)
                if ready is None:
                    return None
                if self._wakeup.on_reply is None:  # making the first element may import torch, which takes long
                    ready = self._with_elements(ready, 1)
                    self._wakeup.on_reply = self._on_reply
                self._prepare_next_take()
                return ready
        finally:
            self._run.close_if_asked()

    def take_slow_path_next(self) -> None:
        self._wakeup.is_set = True

    def _next_range(self, block: bool) -> ReadyRange | None:
        if not self._ready:
            _post(self._take_deferred_acks())
            return self._run.next_range() if block else self._run.range_without_wait()
        ready, acks = self._ready.popleft()
        _post(acks)
        self._readers.deliver_events()
        return ready

    def _prepare_next_take(self) -> None:
        """Frames may have come while no callback was there for them, as in the epoch before."""
        if not self._readers.are_steady:
            self.take_slow_path_next()
        elif not self._ends_in_client and self._run.may_pull_ahead:
            depends_on_moment = self._readers.saw_pickles or tensors.is_in_inference_mode()
            self._fill(_READIED_BY_LOOP, 0 if depends_on_moment else _MADE_AHEAD)

    def close(self) -> None:
        self._wakeup.on_reply = None
        self._loop_wants_lock = True
        self._ready.clear()

    # A receiving thread

    def _on_reply(self) -> bool:
        """Returns whether the loop need not hear of the reply."""
        if not self._run.pull_lock.acquire(blocking=False):
            return False
        forbidden = pickling.is_forbidden.set(True)
        try:
            if not (self._run.may_pull_ahead and self._readers.are_steady):
                return False
            were_only_frames = self._readers.deliver_frames()
            self._fill(math.inf, _MADE_AHEAD)
            return were_only_frames
        finally:
            pickling.is_forbidden.reset(forbidden)
            self._run.pull_lock.release()
            self._run.close_if_asked()

    # Whichever thread holds the epoch's lock

    def _take_deferred_acks(self) -> list[DeferredAck]:
        acks = self._readers.deferred_acks
        self._readers.deferred_acks = []
        return acks

    def _fill(self, most_ranges: float, most_elements: int) -> None:
        while len(self._ready) < most_ranges and not self._loop_wants_lock:
            ready = self._run.counted_range()
            if ready is not None:
                self._ready.append((self._with_elements(ready, most_elements), self._take_deferred_acks()))
            elif not self._pull_ahead():
                return

    def _pull_ahead(self) -> bool:
        if not (self._may_copy() if self._ends_in_client else self._readers.have_plain_chunk):
            return False
        self._readers.is_running_ahead = True
        try:
            return self._run.pull_ahead()
        finally:
            self._readers.is_running_ahead = False

    def _may_copy(self) -> bool:
        if self._readers.saw_pickles:
            return False
        ranges = list(self._ready)  # the loop may be taking one
        elements = sum(len(ready.indices) for ready, _ in ranges)
        counted = max(1, self._run.counted - self._run.origin.position)
        size = elements * self._readers.bytes / counted  # too high, if anything
        return elements < _COPIED_ELEMENTS or (size < _COPIED_BYTES and len(ranges) < _COPIED_RANGES)

    def _with_elements(self, ready: ReadyRange, most: int) -> ReadyRange:
        """Makes the first elements, but only of a chunk's first range, since two threads cannot read one frame."""
        content, indices, _ = ready
        make = self._make
        is_first_of_chunk = indices.start < indices.step
        if make is None or not most or not is_first_of_chunk:
            return ready
        try:
            made = collections.deque([make(content, index) for index in indices[:most]])
        except Exception:  # the loop makes them, and gets any error at its place
            self._make = None
            return ready
        return ReadyRange(content if len(indices) > most else None, indices, made)


def _post(acks: Sequence[DeferredAck]) -> None:
    for post, message in acks:
        post(message, True)
