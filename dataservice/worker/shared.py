"""A session that several clients follow, each at its own pace and for its own share of the elements.

A frame counts against the budget until the first of them has passed it. It then waits for the others in the
worker's cache. A client that finds a frame gone joins another session, so a slow one never holds up the rest.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.dataset.state.trace import counts_of
from dataservice.errors import DataServiceError, Unavailable
from dataservice.wire.messages import Part, error_message
from dataservice.wire.pace import RUNS_PER_EXECUTOR
from dataservice.worker.session import Reader, Session
from dataservice.worker.streams import Held
from dataservice.worker.task import Task

CACHE_BYTES = 1 << 30

_LEAST_BYTES = 1 << 16  # that a frame counts as, which bounds their number


@dataclass(eq=False)
class Kept:
    """It has a pin of its own on the frame's slot."""

    session: "Shared"
    key: int
    held: Held
    part: Part
    start: int | None
    untaken: int
    """Splits. Where clients claim them, each is wanted only once."""
    handed_over: bool = False


class Cache:
    """The frames of all jobs that one client has passed and another may want. The oldest go first."""

    def __init__(self, limit: int) -> None:
        self._limit, self.bytes = limit, 0
        self._sizes: dict[Kept, int] = {}

    def add(self, kept: Kept) -> None:
        self._sizes[kept] = max(kept.held.slot.resident, _LEAST_BYTES)
        self.bytes += self._sizes[kept]

    def remove(self, kept: Kept) -> None:
        self.bytes -= self._sizes.pop(kept, 0)

    def trim(self) -> None:
        while self.bytes > self._limit:
            oldest = next(iter(self._sizes))
            oldest.session.evict(oldest)


@dataclass(eq=False)
class Follower:
    session: "Shared"
    tag: int
    reader: Reader
    client_id: int
    cursor: int
    stride: int
    phase: int
    claims: bool
    wants: list[tuple[int, int]] = field(default_factory=list)
    sent: dict[int, tuple[Kept, int]] = field(default_factory=dict)
    """By the first split of each part that it has yet to take, with the part's end."""

    def response(self) -> GetElementResponse:
        return GetElementResponse(task_id=self.session.task.id, session=self.tag)

    def unsent(self, kept: Kept) -> list[tuple[int, int]]:
        spans = ((max(first, kept.part.first), min(stop, kept.part.stop)) for first, stop in self.wants)
        return [(first, stop) for first, stop in spans if max(first, self.cursor) < stop and first not in self.sent]

    def has_seen_all_work(self) -> bool:
        """Whether it has had a frame for each split that it has passed and this task has yet to finish."""
        root = self.session.root
        lowest = min((*root.running, *(work.first for work in root.queue)), default=0)
        return not self.claims and not self.session.placed and self.wants[0][0] <= lowest

    def taken(self, first: int) -> None:
        if first in self.sent:
            kept, stop = self.sent.pop(first)
            kept.untaken -= stop - first
            self.cursor = max(self.cursor, stop)
            self.session.moved(self, kept)

    def claim(self, edges: Sequence[int]) -> None:
        known = max((stop for _, stop in self.wants), default=0)
        self.wants = list(zip(edges[::2], edges[1::2], strict=False))
        if any(known <= first < self.session.floor for first, _ in self.wants):
            self.session.dismiss(self)
        else:
            self.session.moved(self)


class Shared(Session):
    def __init__(self, task: Task, address: Address, follow: GetElementRequest.Subscribe, cache: Cache) -> None:
        super().__init__(task, follow.shared_session, address, follow.first_split, follow.start)
        self._cache, self._stage = cache, task.plan.variant(follow.start.changes).stages[address.stage]
        self.followers: dict[int, Follower] = {}
        self.idle_since = task.clock()
        self._frames: list[Kept] = []
        self._marks: dict[int, int] = {}
        """The cursor of each job client that has ever followed."""
        self._readers = 1
        self._unplaced: dict[int, Held] = {}
        self._end: pb.GetSplitResponse | None = None

    # Followers

    def attach(self, tag: int, reader: Reader, follow: GetElementRequest.Subscribe) -> Follower:
        stride, claims = max(1, follow.stride), follow.HasField("claims")
        follower = Follower(self, tag, reader, follow.job_client_id, follow.first_split, stride, follow.phase, claims)
        self.followers[tag] = self.task.followers[tag] = follower
        self.compression = reader.compression
        if self._end is not None:
            self._tell(follower, self._end)
        follower.claim(follow.claims.edges if claims else [follow.first_split, ENDLESS])
        return follower

    def detach(self, follower: Follower, for_good: bool = False) -> None:
        """What a client has not passed is kept for it, unless it has left `for_good`."""
        del self.followers[follower.tag], self.task.followers[follower.tag]
        self._marks[follower.client_id], self.idle_since = ENDLESS if for_good else follower.cursor, self.task.clock()
        self.floor = max([self.floor, *(stop for kept, stop in follower.sent.values() if kept.handed_over)])
        self._drop_passed()

    def dismiss(self, follower: Follower, error: DataServiceError | None = None) -> None:
        response = follower.response()
        response.error.CopyFrom(error_message(error or Unavailable("this client is too far behind the others")))
        follower.reader.tell(response)
        self.floor_is_news = True
        self.detach(follower)

    @property
    def spent(self) -> bool:
        """Every client that might come has come and gone."""
        return not self.followers and list(self._marks.values()).count(ENDLESS) >= self._readers

    def reader_left(self, reader: Reader) -> bool:
        for follower in [follower for follower in self.followers.values() if follower.reader is reader]:
            self.detach(follower)
        return False

    def audience(self) -> list[Reader]:
        return [follower.reader for follower in self.followers.values()]

    def moved(self, follower: Follower, taken: Kept | None = None) -> None:
        self._marks[follower.client_id] = follower.cursor
        reached = max(follower.cursor, follower.wants[0][0] if follower.wants else 0)
        self.passed = max(self.passed, reached)
        if follower.claims and taken is not None and taken.untaken <= 0:
            self._remove(taken)
        self._push(follower)
        self._drop_passed()

    # Frames

    def _deliver(self, first: int) -> None:
        held = self.root.held[first]
        if self.placed:
            self._unplaced[first] = held
        else:
            self._keep(first, held, first, self._stage.start_of(first) if self.task.plan.indexed else None)

    def _pass_on(self, response: pb.GetSplitResponse) -> None:
        self._readers = response.readers or self._readers
        for placement in response.placements:
            held = self._unplaced.pop(placement.first_split, None)
            if held is not None and placement.lost:
                self.root.drop(placement.first_split)
            elif held is not None:
                self._keep(placement.first_split, held, placement.from_split, placement.start)
        self._end = response if response.end_of_splits else self._end
        for follower in self.followers.values() if response.skips or response.end_of_splits else ():
            self._tell(follower, response)

    def _tell(self, follower: Follower, response: pb.GetSplitResponse) -> None:
        follower.reader.tell(self.news(follower.tag, response))

    def _keep(self, key: int, held: Held, first: int, start: int | None) -> None:
        part = Part(key, held.sizes).within(first, ENDLESS)
        held.slot.pins += 1
        kept = Kept(self, key, held, part, start, part.stop - part.first)
        bisect.insort(self._frames, kept, key=lambda kept: kept.part.stop)
        for follower in self.followers.values():
            self._push(follower)
        self._drop_passed()

    def _push(self, follower: Follower) -> None:
        lowest = max(follower.cursor, follower.wants[0][0]) if follower.wants else ENDLESS
        limit = RUNS_PER_EXECUTOR * self.task.executors + 1
        at = bisect.bisect_right(self._frames, lowest, key=lambda kept: kept.part.stop)
        for kept in self._frames[at : at + 2 * limit]:
            for first, stop in follower.unsent(kept):
                if len(follower.sent) >= limit and first > min(follower.sent):
                    return
                follower.sent[first] = kept, stop
                self._send(follower, kept, kept.part.within(first, stop))

    def _send(self, follower: Follower, kept: Kept, part: Part) -> None:
        response, count, lead = follower.response(), sum(counts_of(part.sizes)), 0
        message, response.records = response.part, kept.held.records
        if kept.start is not None:
            message.start = kept.start + part.first_element - kept.part.first_element
            lead = (follower.phase - message.start) % follower.stride
        message.first_split, message.sizes, message.first_element, message.ends_frame = part
        message.first_picked, message.stride = part.first_element + lead, follower.stride
        message.picked = len(range(lead, count, follower.stride))
        whole = part.sizes == kept.held.sizes and follower.stride == 1
        if whole and (follower.claims or (self._readers == 1 and len(self.followers) == 1)):
            follower.reader.hand_over(response, kept.held.slot)
            kept.handed_over = True
            self._forget(kept)
            self.floor = self.floor if follower.claims else max(self.floor, part.stop)
        else:
            follower.reader.share(response, kept.held.slot, kept.held.noted)

    def _drop_passed(self) -> None:
        marks = sorted(self._marks.values(), reverse=True)
        cursors = [ENDLESS if follower.claims else follower.cursor for follower in self.followers.values()]
        claimed = any(follower.claims for follower in self.followers.values())
        below = 0 if claimed or len(marks) < self._readers else min([marks[self._readers - 1], self.passed, *cursors])
        while self._frames and self._frames[0].part.stop <= below:
            self.floor = max(self.floor, self._frames[0].part.stop)
            self._remove(self._frames[0])
        for key, held in list(self.root.held.items()):
            if key + held.splits <= self.passed and key not in self._unplaced:
                self.root.drop(key)
                at = bisect.bisect_left(self._frames, key + held.splits, key=lambda kept: kept.part.stop)
                if at < len(self._frames) and self._frames[at].held is held:
                    self._cache.add(self._frames[at])
        self._cache.trim()
        self._settle()

    def evict(self, kept: Kept) -> None:
        self.floor = max(self.floor, kept.part.stop)
        self._remove(kept)
        for follower in list(self.followers.values()):
            if follower.tag in self.followers and follower.unsent(kept):
                self.dismiss(follower)

    def _remove(self, kept: Kept) -> None:
        self.root.drop(kept.key)
        self._forget(kept)

    def _forget(self, kept: Kept) -> None:
        at = bisect.bisect_left(self._frames, kept.part.stop, key=lambda kept: kept.part.stop)
        if kept in self._frames[at : at + 2]:
            self._frames.pop(self._frames.index(kept, at))
            self._cache.remove(kept)
            kept.held.slot.unpin()

    @property
    def _all_sent(self) -> bool:
        followers = self.followers.values()
        return not self._unplaced and not any(one.unsent(kept) for one in followers for kept in self._frames)

    def close(self, error: DataServiceError | None) -> None:
        super().close(error)
        self._unplaced.clear()
        for kept in list(self._frames):
            self._forget(kept)
        for follower in list(self.followers.values()):
            self.dismiss(follower, error)
