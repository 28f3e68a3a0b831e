"""The frames of a shared session, in the groups in which subscribers hear of them.

Every rank must hear the counts of every frame. With a message for each frame and rank, a frame's cost would grow with
the ranks. So frames that lie within one round wait for each other, and become one *group*. A rank has at most one
element in a round, so one message gives it the counts of the whole group and its own frame. No rank could have used
its element before the round was counted. Any other frame is a group by itself.
"""

import bisect
from collections.abc import Callable

from dataservice.dataset.state.trace import counts_of
from dataservice.wire.messages import Part
from dataservice.worker.core.streams import HeldFrame

_LEAST_BYTES = 1 << 16  # that a cached group counts as, which bounds their number


class SharedFrame:
    """It has a pin of its own on the slot, until `release`. `start` is its first position, if that is known."""

    def __init__(self, first_split: int, held: HeldFrame, from_split: int, start: int | None) -> None:
        self.first_split = first_split
        self.held = held
        whole = Part(first_split, held.sizes)
        self.part = whole if from_split <= first_split else whole.within(from_split, whole.stop)
        """The splits that no other frame has given."""
        self.count = sum(counts_of(self.part.sizes))
        self.start = start
        self.is_kept = True
        held.slot.pin()

    def release(self) -> None:
        if self.is_kept:
            self.is_kept = False
            self.held.slot.unpin()

    def follows(self, other: "SharedFrame") -> bool:
        is_next = self.first_split == self.part.first == other.part.stop
        return is_next and other.start is not None and self.start == other.start + other.count


class FrameGroup:
    """Consecutive frames. `evict` is called if the cache has no room for them."""

    def __init__(self, frames: list[SharedFrame], evict: "Callable[[FrameGroup], None]") -> None:
        self.frames = frames
        self.evict = evict
        first = frames[0]
        self.part = first.part._replace(sizes=b"".join([frame.part.sizes for frame in frames]))
        self.stop = self.part.stop
        self.start = first.start
        self.records = b"".join([frame.held.records for frame in frames])
        self._bases = [0]
        """For each frame, how many elements the frames before it have. The last entry counts all."""
        for frame in frames:
            self._bases.append(self._bases[-1] + frame.held.elements)
        self.unacked_splits = self.stop - self.part.first
        """Where clients claim splits, each is wanted only once."""
        self.unacked_messages = 0
        self.is_kept = True

    def frame_at(self, element: int) -> tuple[SharedFrame, int]:
        """The frame that has this element, or else the last. Also how many elements the frames before it have."""
        at = bisect.bisect_right(self._bases, element, hi=len(self.frames)) - 1
        return self.frames[at], self._bases[at]


def stop_of(group: FrameGroup) -> int:
    return group.stop


class OpenRounds:
    """The frames that wait for the rest of their round.

    `is_coming` says whether this worker will have a frame that starts at a split, and `is_coming_before` whether it
    will have one that ends there.
    """

    def __init__(self, is_coming: Callable[[int], bool], is_coming_before: Callable[[int], bool]) -> None:
        self._is_coming = is_coming
        self._is_coming_before = is_coming_before
        self.ranks = 1
        self.phase = 0
        """Of the first position of each round."""
        self._frames: dict[int, list[SharedFrame]] = {}
        """By the first position of the round."""

    def __bool__(self) -> bool:
        return bool(self._frames)

    def _round_of(self, position: int) -> int:
        return position - (position - self.phase) % self.ranks

    def add(self, frame: SharedFrame) -> list[list[SharedFrame]]:
        """Returns the groups that are ready."""
        if frame.start is None or self.ranks == 1:
            return [[frame]]
        first = self._round_of(frame.start)
        last = self._round_of(frame.start + max(frame.count, 1) - 1)
        groups = []
        if first == last and not frame.held.has_notes:
            bisect.insort(self._frames.setdefault(first, []), frame, key=_first_split_of)
        else:
            groups.append([frame])
        for start in {first, last}:
            if start in self._frames and not self._expects_more(start):
                groups += self._close(start)
        return groups

    def _expects_more(self, start: int) -> bool:
        frames = self._frames[start]
        for frame in reversed(frames):
            if (frame.start or 0) + frame.count < start + self.ranks and self._is_coming(frame.part.stop):
                return True
        return frames[0].start != start and self._is_coming_before(frames[0].first_split)

    @property
    def lowest_split(self) -> int:
        return self._frames[min(self._frames)][0].first_split

    def close_lowest(self) -> list[list[SharedFrame]]:
        return self._close(min(self._frames))

    def _close(self, start: int) -> list[list[SharedFrame]]:
        groups: list[list[SharedFrame]] = []
        for frame in self._frames.pop(start):
            if groups and frame.follows(groups[-1][-1]):
                groups[-1].append(frame)
            else:
                groups.append([frame])
        return groups

    def clear(self) -> None:
        while self._frames:
            for frame in self._frames.popitem()[1]:
                frame.release()


def _first_split_of(frame: SharedFrame) -> int:
    return frame.first_split


class FrameCache:
    """The groups of all jobs that one client has passed and another may want. The oldest go first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.bytes = 0
        self._sizes: dict[FrameGroup, int] = {}

    def add(self, group: FrameGroup) -> None:
        self._sizes[group] = max(sum(frame.held.slot.resident for frame in group.frames if frame.is_kept), _LEAST_BYTES)
        self.bytes += self._sizes[group]

    def remove(self, group: FrameGroup) -> None:
        self.bytes -= self._sizes.pop(group, 0)

    def trim(self) -> None:
        while self.bytes > self._limit:
            oldest = next(iter(self._sizes))
            oldest.evict(oldest)
