"""Makes an epoch's next elements in the threads that receive frames, so that a busy loop finds them ready.

Faults, waits and whatever may run user code are left to the loop.
"""

import collections
import math
from collections.abc import Sequence

from dataservice import tensors
from dataservice.client.epoch import Epoch, Make, Stretch, Take
from dataservice.client.waiter import Waiter
from dataservice.reader.delivery import Receipt

_MADE_AHEAD = 64  # of a frame. A loop that takes more is quick enough to keep our code in its caches
_READIED_BY_LOOP = 8
# A stage that runs in the client copies its frames, so it goes ahead by two elements, or further within these.
_COPIED_ELEMENTS = 2
_COPIED_BYTES = 24 << 20
_COPIED_STRETCHES = 64


class Anticipation:
    """A frame's receipt goes when the loop comes to its elements, so until then they count against the budget.

    `make` is None if only the loop may make elements.
    """

    def __init__(self, run: Epoch, waiter: Waiter, make: Make | None, in_client: bool) -> None:
        self._run, self._bell, self._followers = run, waiter.bell, waiter.followers
        self._make, self._in_client = make, in_client
        self._ready: collections.deque[tuple[Stretch, Sequence[Receipt]]] = collections.deque()
        self._receipts: list[Receipt] = []
        """For frames that are in no stretch yet."""
        self._loop_waits = False

    def take(self, otherwise: Take) -> Stretch | None:
        """`otherwise` must lead to `wait`."""
        if self._bell.rung or not self._ready:
            return otherwise()
        stretch, receipts = self._ready.popleft()
        for post, message in receipts:
            post(message, True)
        return stretch

    def wait(self, block: bool = True) -> Stretch | None:
        """Without `block`, None means only that nothing is ready."""
        self._loop_waits = True
        try:
            with self._run.turn:
                self._loop_waits = self._bell.rung = False
                stretch = self._next_stretch(block)
                if stretch is not None:
                    if self._bell.deputy is None:  # making the first may import torch, which takes long
                        stretch, self._bell.deputy = self._made(stretch, 1), self._deputize
                    if not self._followers.are_steady:
                        self._bell.rung = True
                    elif not self._in_client and self._run.may_pull_ahead:  # such as what came in the epoch before
                        is_neutral = not (self._followers.saw_pickles or tensors.is_in_inference_mode())
                        self._make_ready(_READIED_BY_LOOP, _MADE_AHEAD if is_neutral else 0)
                return stretch
        finally:
            self._run.end_turn()

    def wait_next_time(self) -> None:
        """Has `take` call `otherwise`, even for a stretch that is ready."""
        self._bell.rung = True

    def _next_stretch(self, block: bool) -> Stretch | None:
        stretch, receipts = self._ready.popleft() if self._ready else (None, self._receipts)
        for post, message in receipts:
            post(message, True)
        if stretch is None:
            self._receipts = []
            return self._run.next_stretch() if block else self._run.ready_stretch()
        for follower in self._followers.running:
            follower.attend()
        return stretch

    def _deputize(self) -> bool:
        """In a thread that has received something. Returns whether the loop need not hear of it."""
        if not self._run.turn.acquire(blocking=False):
            return False
        try:
            if not (self._run.may_pull_ahead and self._followers.are_steady):
                return False
            only_frames = self._followers.file_frames()
            self._make_ready(math.inf, _MADE_AHEAD)
            return only_frames
        finally:
            self._run.turn.release()
            self._run.end_turn()

    def _make_ready(self, most: float, made: int) -> None:
        run, followers = self._run, self._followers
        while len(self._ready) < most and not self._loop_waits:
            if (stretch := run.counted_stretch()) is not None:
                self._ready.append((self._made(stretch, made), self._receipts))
                self._receipts = []
                continue
            if not (self._may_copy() if self._in_client else followers.have_plain_chunk):
                return
            followers.receipts = self._receipts
            pulled = run.pull_ahead()
            followers.receipts = None
            if not pulled:
                return

    def _may_copy(self) -> bool:
        run, ready = self._run, list(self._ready)
        elements = sum(len(stretch.indices) for stretch, _ in ready)
        size = elements * self._followers.bytes / max(1, run.counted - run.origin.position)  # too high, if anything
        has_room = elements < _COPIED_ELEMENTS or (size < _COPIED_BYTES and len(ready) < _COPIED_STRETCHES)
        return has_room and not self._followers.saw_pickles

    def _made(self, stretch: Stretch, most: int) -> Stretch:
        """Only a chunk's first stretch, since two threads cannot read one frame at once."""
        content, indices, _ = stretch
        if (make := self._make) is None or not most or indices.start >= indices.step:
            return stretch
        try:
            made = [make(content, index) for index in indices[most - 1 :: -1]]
        except Exception:  # the loop makes them, and gets any error at its place
            self._make = None
            return stretch
        return Stretch(content if len(indices) > most else None, indices, made)

    def close(self) -> None:
        self._bell.deputy, self._loop_waits = None, True
        self._ready.clear()
