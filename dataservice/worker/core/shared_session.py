"""A session that several clients subscribe to, each at its own pace and for its own share of the elements.

A frame counts against the budget until the first subscriber has passed it. It then waits for the others in the
worker's cache. A client that finds a frame gone is dismissed and joins another session, so a slow client never holds
up the rest.

A subscriber *wants* ranges of splits: everything from its first split on, or the ranges that it has claimed. It is sent
the counts of each wanted split, and only its own elements. A frame that only one subscriber can want is handed over
whole, as in a `PushSession`.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.state.trace import counts_of
from dataservice.errors import DataServiceError, Unavailable
from dataservice.wire.messages import Part, address_of, error_message
from dataservice.wire.pace import RUNS_PER_EXECUTOR
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.streams import HeldFrame
from dataservice.worker.core.task import LocalTask

CACHE_BYTES = 1 << 30

_LEAST_BYTES = 1 << 16  # that a cached frame counts as, which bounds their number


@dataclass(eq=False)
class SharedFrame:
    """A frame that subscribers may still want. It has a pin of its own on the slot."""

    session: "SharedSession"
    first_split: int
    held: HeldFrame
    part: Part
    """The splits that no other frame has given."""
    start: int | None
    """The position of that part in the sequence, if it is known."""
    unacked_splits: int
    """Where clients claim splits, each is wanted only once."""
    was_handed_over: bool = False


def _stop_of(frame: SharedFrame) -> int:
    return frame.part.stop


class FrameCache:
    """The frames of all jobs that one client has passed and another may want. The oldest go first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.bytes = 0
        self._sizes: dict[SharedFrame, int] = {}

    def add(self, frame: SharedFrame) -> None:
        self._sizes[frame] = max(frame.held.slot.resident, _LEAST_BYTES)
        self.bytes += self._sizes[frame]

    def remove(self, frame: SharedFrame) -> None:
        self.bytes -= self._sizes.pop(frame, 0)

    def trim(self) -> None:
        while self.bytes > self._limit:
            oldest = next(iter(self._sizes))
            oldest.session.evict(oldest)


@dataclass(eq=False)
class Subscriber:
    session: "SharedSession"
    number: int
    """The client has chosen it, and uses it in place of the session's number."""
    reader: Reader
    client_id: int
    cursor: int
    """It has acked or skipped the splits below this."""
    stride: int
    phase: int
    claims_splits: bool
    wants: list[tuple[int, int]] = field(default_factory=list)
    """The first split and the end of each range."""
    unacked: dict[int, tuple[SharedFrame, int]] = field(default_factory=dict)
    """By the first split of each part that it was sent, the frame and the part's end."""

    def response(self) -> GetElementResponse:
        return GetElementResponse(task_id=self.session.task.id, session=self.number)

    def unsent(self, frame: SharedFrame) -> list[tuple[int, int]]:
        spans = ((max(first, frame.part.first), min(stop, frame.part.stop)) for first, stop in self.wants)
        return [(first, stop) for first, stop in spans if max(first, self.cursor) < stop and first not in self.unacked]

    def has_seen_all_work(self) -> bool:
        """Whether it has had a frame for each split that it has passed and this task has yet to finish."""
        if self.claims_splits or self.session.needs_placements:
            return False
        root = self.session.root
        lowest_unfinished = min((*root.running, *(work.first for work in root.queue)), default=0)
        return self.wants[0][0] <= lowest_unfinished

    def ack(self, first: int) -> None:
        if first in self.unacked:
            frame, stop = self.unacked.pop(first)
            frame.unacked_splits -= stop - first
            self.cursor = max(self.cursor, stop)
            self.session.subscriber_moved(self, frame)

    def want(self, edges: Sequence[int]) -> None:
        wanted_before = max((stop for _, stop in self.wants), default=0)
        self.wants = list(zip(edges[::2], edges[1::2], strict=False))
        if any(wanted_before <= first < self.session.floor for first, _ in self.wants):
            self.session.dismiss(self)
        else:
            self.session.subscriber_moved(self)


class SharedSession(LocalSession):
    def __init__(
        self,
        task: LocalTask,
        siblings: dict[int, LocalSession],
        subscribe: GetElementRequest.Subscribe,
        cache: FrameCache,
    ) -> None:
        address = address_of(subscribe.address)
        super().__init__(task, siblings, subscribe.shared_session, address, subscribe.first_split, subscribe.start)
        self._cache = cache
        self._stage = self.plan.stages[address.stage]
        self.subscribers: dict[int, Subscriber] = {}
        self.idle_since = task.clock()
        self._frames: list[SharedFrame] = []
        """Sorted by their ends."""
        self._client_cursors: dict[int, int] = {}
        """For each job client that has ever subscribed."""
        self._expected_clients = 1
        self._unplaced: dict[int, HeldFrame] = {}
        self._end: pb.GetSplitResponse | None = None

    # Subscribers

    def attach(self, number: int, reader: Reader, subscribe: GetElementRequest.Subscribe) -> None:
        subscriber = self.subscribers[number] = Subscriber(
            session=self,
            number=number,
            reader=reader,
            client_id=subscribe.job_client_id,
            cursor=subscribe.first_split,
            stride=max(1, subscribe.stride),
            phase=subscribe.phase,
            claims_splits=subscribe.HasField("claims"),
        )
        self.compression = reader.compression
        if self._end is not None:
            reader.tell(self._news(number, self._end))
        subscriber.want(subscribe.claims.edges if subscriber.claims_splits else [subscribe.first_split, ENDLESS])

    def detach(self, subscriber: Subscriber, for_good: bool = False) -> None:
        """What a client has not passed is kept for it, unless it has left `for_good`."""
        del self.subscribers[subscriber.number]
        self._client_cursors[subscriber.client_id] = ENDLESS if for_good else subscriber.cursor
        self.idle_since = self.task.clock()
        lost_stops = [stop for frame, stop in subscriber.unacked.values() if frame.was_handed_over]
        self.floor = max([self.floor, *lost_stops])
        self._drop_passed()

    def dismiss(self, subscriber: Subscriber, error: DataServiceError | None = None) -> None:
        response = subscriber.response()
        response.error.CopyFrom(error_message(error or Unavailable("this client is too far behind the others")))
        subscriber.reader.tell(response)
        self.floor_is_news = True
        self.detach(subscriber)

    @property
    def is_spent(self) -> bool:
        """Whether every client that might come has come and gone."""
        gone = list(self._client_cursors.values()).count(ENDLESS)
        return not self.subscribers and gone >= self._expected_clients

    def reader_left(self, reader: Reader) -> bool:
        for subscriber in [one for one in self.subscribers.values() if one.reader is reader]:
            self.detach(subscriber)
        return False

    def readers(self) -> list[Reader]:
        return [subscriber.reader for subscriber in self.subscribers.values()]

    def subscriber_moved(self, subscriber: Subscriber, acked: SharedFrame | None = None) -> None:
        self._client_cursors[subscriber.client_id] = subscriber.cursor
        first_wanted = subscriber.wants[0][0] if subscriber.wants else 0
        self.passed = max(self.passed, subscriber.cursor, first_wanted)
        if subscriber.claims_splits and acked is not None and acked.unacked_splits <= 0:
            self._remove(acked)
        self._push(subscriber)
        self._drop_passed()

    # New frames

    def _deliver(self, first: int) -> None:
        held = self.root.held[first]
        if self.needs_placements:
            self._unplaced[first] = held
        else:
            self._share(first, held, first, self._stage.start_of(first) if self.task.plan.indexed else None)

    def _pass_on(self, response: pb.GetSplitResponse) -> None:
        self._expected_clients = response.readers or self._expected_clients
        for placement in response.placements:
            held = self._unplaced.pop(placement.first_split, None)
            if held is None:
                continue
            if placement.lost:
                self.root.drop(placement.first_split)
            else:
                self._share(placement.first_split, held, placement.from_split, placement.start)
        if response.end_of_splits:
            self._end = response
        if response.skips or response.end_of_splits:
            for subscriber in self.subscribers.values():
                subscriber.reader.tell(self._news(subscriber.number, response))

    def _share(self, first_split: int, held: HeldFrame, from_split: int, start: int | None) -> None:
        part = Part(first_split, held.sizes).within(from_split, ENDLESS)
        held.slot.pin()
        frame = SharedFrame(self, first_split, held, part, start, unacked_splits=part.stop - part.first)
        bisect.insort(self._frames, frame, key=_stop_of)
        for subscriber in self.subscribers.values():
            self._push(subscriber)
        self._drop_passed()

    # Sending

    def _push(self, subscriber: Subscriber) -> None:
        """Sends the next frames, up to a limit. A frame that comes before all unacked ones is always sent."""
        lowest = max(subscriber.cursor, subscriber.wants[0][0]) if subscriber.wants else ENDLESS
        limit = RUNS_PER_EXECUTOR * self.task.executors + 1
        at = bisect.bisect_right(self._frames, lowest, key=_stop_of)
        for frame in self._frames[at : at + 2 * limit]:
            for first, stop in subscriber.unsent(frame):
                if len(subscriber.unacked) >= limit and first > min(subscriber.unacked):
                    return
                subscriber.unacked[first] = frame, stop
                self._send(subscriber, frame, frame.part.within(first, stop))

    def _send(self, subscriber: Subscriber, frame: SharedFrame, part: Part) -> None:
        response = _describe(subscriber, frame, part)
        is_whole = part.sizes == frame.held.sizes and subscriber.stride == 1
        is_only_client = self._expected_clients == 1 and len(self.subscribers) == 1
        if is_whole and (subscriber.claims_splits or is_only_client):
            subscriber.reader.hand_over(response, frame.held.slot)
            frame.was_handed_over = True
            self._forget(frame)
            if not subscriber.claims_splits:
                self.floor = max(self.floor, part.stop)
        elif response.part.picked or frame.held.has_notes:
            subscriber.reader.show(response, frame.held.slot, None)
        else:
            subscriber.reader.tell(response)

    @property
    def _has_sent_all(self) -> bool:
        subscribers = self.subscribers.values()
        return not self._unplaced and not any(one.unsent(frame) for one in subscribers for frame in self._frames)

    # Dropping frames

    def _drop_passed(self) -> None:
        passed_by_all = self._passed_by_all()
        while self._frames and self._frames[0].part.stop <= passed_by_all:
            self.floor = max(self.floor, self._frames[0].part.stop)
            self._remove(self._frames[0])
        for first, held in list(self.root.held.items()):
            if first + held.splits <= self.passed and first not in self._unplaced:
                self._move_to_cache(first, held)
        self._cache.trim()
        self._after_change()

    def _passed_by_all(self) -> int:
        """No client that has come, or is still expected, wants a split below this."""
        subscribers = self.subscribers.values()
        if any(one.claims_splits for one in subscribers) or len(self._client_cursors) < self._expected_clients:
            return 0
        furthest_first = sorted(self._client_cursors.values(), reverse=True)
        return min([furthest_first[self._expected_clients - 1], self.passed, *(one.cursor for one in subscribers)])

    def _move_to_cache(self, first: int, held: HeldFrame) -> None:
        self.root.drop(first)
        at = bisect.bisect_left(self._frames, first + held.splits, key=_stop_of)
        if at < len(self._frames) and self._frames[at].held is held:
            self._cache.add(self._frames[at])

    def evict(self, frame: SharedFrame) -> None:
        self.floor = max(self.floor, frame.part.stop)
        self._remove(frame)
        for subscriber in list(self.subscribers.values()):
            if subscriber.number in self.subscribers and subscriber.unsent(frame):
                self.dismiss(subscriber)

    def _remove(self, frame: SharedFrame) -> None:
        self.root.drop(frame.first_split)
        self._forget(frame)

    def _forget(self, frame: SharedFrame) -> None:
        at = bisect.bisect_left(self._frames, frame.part.stop, key=_stop_of)
        if frame in self._frames[at : at + 2]:
            self._frames.pop(self._frames.index(frame, at))
            self._cache.remove(frame)
            frame.held.slot.unpin()

    def close(self, error: DataServiceError | None) -> None:
        super().close(error)
        self._unplaced.clear()
        for frame in list(self._frames):
            self._forget(frame)
        for subscriber in list(self.subscribers.values()):
            self.dismiss(subscriber, error)


def _describe(subscriber: Subscriber, frame: SharedFrame, part: Part) -> GetElementResponse:
    """The message that says which splits of the frame are meant, and which of their elements are the subscriber's."""
    response = subscriber.response()
    response.records = frame.held.records
    message = response.part
    message.first_split, message.sizes, message.first_element, message.ends_frame = part
    others_first = 0
    if frame.start is not None:
        message.start = frame.start + part.first_element - frame.part.first_element
        others_first = (subscriber.phase - message.start) % subscriber.stride
    message.first_picked = part.first_element + others_first
    message.stride = subscriber.stride
    message.picked = len(range(others_first, sum(counts_of(part.sizes)), subscriber.stride))
    return response
