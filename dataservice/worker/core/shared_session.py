"""A session that several clients subscribe to, each at its own pace and for its own share of the elements.

A frame counts against the budget until the first subscriber has passed it. It then waits for the others in the
worker's cache. A client that finds a frame gone is dismissed and joins another session, so a slow client never holds
up the rest.

A subscriber *wants* ranges of splits: everything from its first split on, or the ranges that it has claimed. It is sent
the counts of each wanted split, and only its own elements, group by group (`frame_groups.py`). A frame that only one
subscriber can want is handed over whole, as in a `PushSession`.
"""

import bisect
import collections
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.state.trace import counts_of
from dataservice.errors import DataServiceError, Unavailable
from dataservice.wire.messages import Part, address_of, error_message
from dataservice.wire.pace import RUNS_PER_EXECUTOR
from dataservice.worker.core.frame_groups import FrameCache, FrameGroup, OpenRounds, SharedFrame, stop_of
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.streams import HeldFrame
from dataservice.worker.core.task import LocalTask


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
    unacked: dict[int, tuple[FrameGroup, int]] = field(default_factory=dict)
    """By the first split of each part that it was sent, the group and the part's end."""
    backlog: list[FrameGroup] = field(default_factory=list)
    """The groups that it may yet be sent, sorted by their ends."""
    owned_below: int = 0
    """The end of the last group of which it was handed a frame."""

    def response(self) -> GetElementResponse:
        return GetElementResponse(task_id=self.session.task.id, session=self.number)

    def unsent(self, group: FrameGroup) -> list[tuple[int, int]]:
        spans = []
        for first, stop in self.wants:
            first = max(first, group.part.first)
            stop = min(stop, group.stop)
            while first in self.unacked:
                first = self.unacked[first][1]
            if max(first, self.cursor) < stop:
                spans.append((first, stop))
        return spans

    def has_seen_all_work(self) -> bool:
        """Whether it has had a frame for each split that it has passed and this task has yet to finish."""
        if self.claims_splits or self.session.needs_placements:
            return False
        root = self.session.root
        lowest_unfinished = min((*root.running, *(work.first for work in root.queue)), default=0)
        return self.wants[0][0] <= lowest_unfinished

    def ack(self, first: int) -> None:
        if first in self.unacked:
            group, stop = self.unacked.pop(first)
            group.unacked_splits -= stop - first
            group.unacked_messages -= 1
            self.cursor = max(self.cursor, stop)
            self.session.subscriber_acked(self, group)

    def want(self, edges: Sequence[int]) -> None:
        wanted_before = max((stop for _, stop in self.wants), default=0)
        self.wants = list(zip(edges[::2], edges[1::2], strict=False))
        if any(wanted_before <= first < self.session.floor for first, _ in self.wants):
            self.session.dismiss(self)
        else:
            self.session.subscriber_wants_more(self)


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
        self._open_rounds = OpenRounds(self._is_coming, self._is_coming_before)
        self._groups: list[FrameGroup] = []
        """Sorted by their ends."""
        self._in_budget: list[tuple[int, int, FrameGroup]] = []
        """A heap of the groups that no subscriber has passed, by their ends."""
        self._group_numbers = itertools.count()
        self._phases: collections.Counter[int] = collections.Counter()
        """How many subscribers each phase has."""
        self._nodes: dict[int, int | None] = {}
        """By phase."""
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
        self._phases[subscriber.phase] += 1
        self._nodes[subscriber.phase] = reader.numa_node(subscribe)
        if not self._open_rounds:
            self._open_rounds.ranks = subscriber.stride
            self._open_rounds.phase = subscribe.round_phase
        if self._end is not None:
            reader.tell(self._news(number, self._end))
        subscriber.want(subscribe.claims.edges if subscriber.claims_splits else [subscribe.first_split, ENDLESS])

    def detach(self, subscriber: Subscriber, for_good: bool = False) -> None:
        """What a client has not passed is kept for it, unless it has left `for_good`."""
        del self.subscribers[subscriber.number]
        self._client_cursors[subscriber.client_id] = ENDLESS if for_good else subscriber.cursor
        self.idle_since = self.task.clock()
        self._phases[subscriber.phase] -= 1
        subscriber.backlog.clear()
        for group, _ in subscriber.unacked.values():
            group.unacked_messages -= 1
        if subscriber.owned_below > subscriber.cursor:
            self.floor = max(self.floor, subscriber.owned_below)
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

    @property
    def _round_length(self) -> int:
        return self._open_rounds.ranks

    def node_of(self, split: int) -> int | None:
        """A run of several batches feeds several ranks, and goes to the node of the first."""
        if not self.plan.indexed:
            return None
        return self._nodes.get(self._stage.start_of(split) % self._open_rounds.ranks)

    def subscriber_wants_more(self, subscriber: Subscriber) -> None:
        first, stop = (subscriber.wants[0][0], subscriber.wants[-1][1]) if subscriber.wants else (0, 0)
        later = self._groups[bisect.bisect_right(self._groups, max(subscriber.cursor, first), key=stop_of) :]
        subscriber.backlog = [group for group in later if group.part.first < stop]
        self._client_cursors[subscriber.client_id] = subscriber.cursor
        self.passed = max(self.passed, subscriber.cursor, first)
        self._push(subscriber)
        self._drop_passed()

    def subscriber_acked(self, subscriber: Subscriber, group: FrameGroup) -> None:
        self._client_cursors[subscriber.client_id] = subscriber.cursor
        is_first_or_last = subscriber.cursor > self.passed or not group.unacked_messages
        self.passed = max(self.passed, subscriber.cursor)
        if subscriber.claims_splits and group.unacked_splits <= 0:
            self._remove(group)
        if subscriber.backlog:
            self._push(subscriber)
        if is_first_or_last:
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
        self._publish(self._open_rounds.add(SharedFrame(first_split, held, from_split, start)))

    def _is_coming(self, split: int) -> bool:
        root = self.root
        return split in root.running or split in self._unplaced or bool(root.queue and root.queue[0].first == split)

    def _is_coming_before(self, split: int) -> bool:
        return any(first + splits == split for first, splits in self.root.running.items())

    def after_scheduling(self) -> None:
        """An open round counts against the budget. If nothing can start, only its acks make room for the rest of it."""
        root = self.root
        while self._open_rounds and self._is_lowest_round_awaited():
            if (root.running or self._unplaced) and not (root.queue and not self.run_length(root)):
                return
            self._publish(self._open_rounds.close_lowest())

    def tick(self) -> None:
        """The rest of a round may be late, and come from another worker."""
        while self._open_rounds and (self.task.is_draining or self._is_lowest_round_awaited()):
            self._publish(self._open_rounds.close_lowest())

    def _is_lowest_round_awaited(self) -> bool:
        """Whether the leading subscriber has passed all that this worker has before that round."""
        return not self._in_budget or self._in_budget[0][0] > self._open_rounds.lowest_split

    def _publish(self, groups: list[list[SharedFrame]]) -> None:
        for frames in groups:
            group = FrameGroup(frames, self._evict)
            bisect.insort(self._groups, group, key=stop_of)
            heapq.heappush(self._in_budget, (group.stop, next(self._group_numbers), group))
            for subscriber in list(self.subscribers.values()):
                bisect.insort(subscriber.backlog, group, key=stop_of)
                self._push(subscriber)
        if groups:
            self._drop_passed()

    # Sending

    def _push(self, subscriber: Subscriber) -> None:
        """Sends the next groups, up to a limit. A group that comes before all unacked ones is always sent."""
        limit = RUNS_PER_EXECUTOR * self.task.executors + 1
        while subscriber.backlog:
            group = subscriber.backlog[0]
            for first, stop in subscriber.unsent(group) if group.is_kept else ():
                if len(subscriber.unacked) >= limit and first > min(subscriber.unacked):
                    return
                if not self._send(subscriber, group, first, stop):
                    self.floor = max(self.floor, group.stop)
                    self.dismiss(subscriber)
                    return
            del subscriber.backlog[0]

    def _send(self, subscriber: Subscriber, group: FrameGroup, first: int, stop: int) -> bool:
        """Returns False if the subscriber's frame has been handed over before."""
        is_whole = (first, stop) == (group.part.first, group.stop)
        part = group.part if is_whole else group.part.within(first, stop)
        response, frame = _describe(subscriber, group, part)
        held = frame.held
        picked = response.part.picked
        if picked and not frame.is_kept:
            return False
        subscriber.unacked[first] = group, stop
        group.unacked_messages += 1
        if is_whole and frame.part.first == frame.first_split and self._is_only_reader(subscriber, held, picked):
            subscriber.reader.hand_over(response, held.slot)
            subscriber.owned_below = max(subscriber.owned_below, stop)
            frame.release()
            if subscriber.stride == 1:
                self._forget(group)
            if subscriber.stride == 1 and not subscriber.claims_splits:
                self.floor = max(self.floor, stop)
        elif picked or held.has_notes:
            subscriber.reader.show(response, held.slot, None)
        else:
            subscriber.reader.tell(response)
        return True

    def _is_only_reader(self, subscriber: Subscriber, held: HeldFrame, picked: int) -> bool:
        if subscriber.stride == 1:
            return subscriber.claims_splits or self._expected_clients == len(self.subscribers) == 1
        has_no_replica = self._phases[subscriber.phase] == 1 and self._expected_clients == subscriber.stride
        is_all_its_own = picked == held.elements == 1 and not held.has_notes
        return has_no_replica and is_all_its_own and subscriber.reader.may_borrow(self.task.id, held.slot)

    @property
    def _has_sent_all(self) -> bool:
        unsent = (one.unsent(group) for one in self.subscribers.values() for group in one.backlog if group.is_kept)
        return not (self._unplaced or self._open_rounds or any(unsent))

    # Dropping frames

    def _drop_passed(self) -> None:
        passed_by_all = self._passed_by_all()
        while self._groups and self._groups[0].stop <= passed_by_all:
            self.floor = max(self.floor, self._groups[0].stop)
            self._remove(self._groups[0])
        while self._in_budget and self._in_budget[0][0] <= self.passed:
            group = heapq.heappop(self._in_budget)[2]
            self._take_off_budget(group)
            if group.is_kept:
                self._cache.add(group)
        self._cache.trim()
        self._after_change()

    def _passed_by_all(self) -> int:
        """No client that has come, or is still expected, wants a split below this."""
        subscribers = self.subscribers.values()
        if any(one.claims_splits for one in subscribers) or len(self._client_cursors) < self._expected_clients:
            return 0
        furthest_first = sorted(self._client_cursors.values(), reverse=True)
        return min([furthest_first[self._expected_clients - 1], self.passed, *(one.cursor for one in subscribers)])

    def _take_off_budget(self, group: FrameGroup) -> None:
        for frame in group.frames:
            if self.root.held.get(frame.first_split) is frame.held:
                self.root.drop(frame.first_split)

    def _evict(self, group: FrameGroup) -> None:
        self.floor = max(self.floor, group.stop)
        self._remove(group)
        for subscriber in list(self.subscribers.values()):
            if subscriber.number in self.subscribers and subscriber.unsent(group):
                self.dismiss(subscriber)

    def _remove(self, group: FrameGroup) -> None:
        self._take_off_budget(group)
        self._forget(group)

    def _forget(self, group: FrameGroup) -> None:
        if group.is_kept:
            group.is_kept = False
            del self._groups[self._groups.index(group, bisect.bisect_left(self._groups, group.stop, key=stop_of))]
            self._cache.remove(group)
            for frame in group.frames:
                frame.release()

    def close(self, error: DataServiceError | None) -> None:
        super().close(error)
        self._unplaced.clear()
        self._open_rounds.clear()
        self._in_budget.clear()
        for group in list(self._groups):
            self._forget(group)
        for subscriber in list(self.subscribers.values()):
            self.dismiss(subscriber, error)


def _describe(subscriber: Subscriber, group: FrameGroup, part: Part) -> tuple[GetElementResponse, SharedFrame]:
    """The message that names the splits and the subscriber's elements in them, and the frame of those elements."""
    response = subscriber.response()
    if group.records:
        response.records = group.records
    message = response.part
    message.first_split, message.sizes, message.first_element, message.ends_frame = part
    others_first = 0
    if group.start is not None:
        message.start = start = group.start + part.first_element - group.part.first_element
        others_first = (subscriber.phase - start) % subscriber.stride
    frame, elements_before = group.frame_at(part.first_element + others_first)
    message.elements_before = elements_before
    message.first_picked = part.first_element + others_first - elements_before
    message.stride = subscriber.stride
    message.picked = len(range(others_first, sum(counts_of(part.sizes)), subscriber.stride))
    return response, frame
