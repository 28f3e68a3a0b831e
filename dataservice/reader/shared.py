"""Follows a stream together with other clients, so that each split is computed once."""

import collections
import time

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.state.split_log import Recorder, SplitLog
from dataservice.dataset.state.trace import counts_of
from dataservice.reader.delivery import Delivery
from dataservice.reader.errands import Errand, JobClient, Member
from dataservice.reader.follow import Follower, Reading
from dataservice.reader.holding import Holding
from dataservice.wire.messages import address_message, records_of

_MERGE_SECONDS = 0.2
_UNREACHABLE_SECONDS = 2.0
_AVOIDED_SESSIONS = 4
_CLAIM_SECONDS = 0.05  # of the loop's own time
_CLAIMS_AHEAD = 2
_MAX_CLAIM = 4096


class SharingFollower(Follower):
    """It is sent the positions that leave `phase` when divided by `stride`, and the counts of all others."""

    def __init__(
        self,
        reading: Reading,
        split_log: SplitLog,
        recorder: Recorder,
        client: JobClient,
        stride: int = 1,
        phase: int = 0,
    ) -> None:
        super().__init__(reading, split_log, recorder)
        self._client, self._stride, self._phase = client, stride, phase
        self._joined: pb.JoinSessionResponse | None = None
        self._errand = self._new_errand()
        self._avoided: collections.deque[int] = collections.deque(maxlen=_AVOIDED_SESSIONS)
        self._merge_at = 0.0
        self._alone = False

    def _new_errand(self) -> Errand[pb.JoinSessionResponse]:
        return Errand(self._client, "JoinSession", pb.JoinSessionResponse, self._reading.bell, self._links.timeout)

    def _tend(self) -> None:
        """After a fault or a late start, clients are in several sessions. They merge as soon as they can."""
        now = time.monotonic()
        if self._joined is not None and not self._alone and self._misses_a_worker(now):
            self._alone = True
            self._break("another client of the job reads from a worker that this one cannot reach")
        if self._joined is None or self._errand.under_way or (self._client.may_merge and now > self._merge_at):
            self._merge_at = now + _MERGE_SECONDS
            answer = self._errand.poll(self._join_request)
            if answer is not None and (self._joined is None or answer.session != self._joined.session):
                self._leave()
                self._enter_session(answer)

    @property
    def is_steady(self) -> bool:
        merging = self._errand.under_way or (self._client.may_merge and time.monotonic() > self._merge_at)
        return super().is_steady and self._joined is not None and not merging

    def _misses_a_worker(self, now: float) -> bool:
        waiting = self._polled_at and now - self._waiting_since > _UNREACHABLE_SECONDS
        troubles = (link.trouble for link in self._links.by_task.values()) if waiting and self._followed else ()
        return any(trouble and now - trouble[0] > _UNREACHABLE_SECONDS for trouble in troubles)

    def _join_request(self) -> pb.JoinSessionRequest:
        return pb.JoinSessionRequest(
            job_client_id=self._client.id,
            address=address_message(self._address),
            split=self._needed,
            start=self._start(),
            current=self._joined.session if self._joined else 0,
            avoid=() if self._joined else self._avoided,
            alone=self._alone,
            budget_bytes=self._reading.budget,
        )

    def _enter_session(self, answer: pb.JoinSessionResponse) -> None:
        self._joined, self._cursor = answer, min(self._needed, answer.first_split)
        for record in records_of(answer.records):
            self._split_log.add(record)

    def _leave(self) -> None:
        self._say_last(GetElementRequest(switch_session=True))
        super()._leave()

    def _request(self) -> GetElementRequest.Subscribe | None:
        return self._joined and GetElementRequest.Subscribe(
            first_split=self._cursor,
            start=self._joined.start,
            shared_session=self._joined.session,
            job_client_id=self._client.id,
            stride=self._stride,
            phase=self._phase,
        )

    def _break(self, cause: str) -> None:
        super()._break(cause)
        if self._joined is not None:
            self._avoided.append(self._joined.session)
        self._joined, self._errand = None, self._new_errand()

    def _check_place(self, delivery: Delivery, chunk: Chunk) -> None:
        sent = delivery.reply.response.part
        if self._recorded and sent.HasField("start"):
            end = sent.start + sum(counts_of(sent.sizes))
            if end != self._recorder.position + chunk.count:
                raise self._split_log.mismatch("for this client than for another of the job")


class ClaimingFollower(SharingFollower):
    """It is sent only the splits that it has claimed. `turn` names the epoch on the job's claim table."""

    def __init__(
        self, reading: Reading, split_log: SplitLog, client: JobClient, member: Member, turn: int, holding: Holding
    ) -> None:
        super().__init__(reading, split_log, split_log.recorder(split_log.address), client)
        self._member, self._turn, self._recorded = member, turn, False
        self._again, member.furthest = turn <= member.furthest, max(turn, member.furthest)
        self._split_count = split_log.plan.last.split_count
        self._claims: collections.deque[tuple[int, int]] = collections.deque()
        self._claiming = Errand(client, "ClaimSplits", pb.ClaimSplitsResponse, reading.bell, self._links.timeout)
        self._sequence = self._claimed_to = self._size = 0
        self._claimed_at, self._dispatchers_cursor = 0.0, ""
        self._got_any = False
        self._holding = holding
        self._granted: collections.deque[pb.Unread] = collections.deque()
        """The same claims, as the holding knows them."""

    @property
    def _count(self) -> int:
        return ENDLESS if self._split_count is None else self._split_count

    @property
    def ended(self) -> bool:
        unread = self._ready or (self._claims and self._cursor < self._count)
        return self._claimed_to >= self._count and not unread and not self._sequence

    def _tend(self) -> None:
        if self._sequence or (len(self._claims) < _CLAIMS_AHEAD and self._claimed_to < self._count):
            answer = self._claiming.poll(self._claim_request)
            if answer is not None:
                self._take_claim(answer)
        if self._claims and self._cursor < self._count:
            super()._tend()

    def _claim_request(self) -> pb.ClaimSplitsRequest:
        if not self._sequence:
            self._member.move_to(self._turn)
            now, self._sequence = time.monotonic(), self._member.sequence
            quick, self._claimed_at = now - self._claimed_at < _CLAIM_SECONDS, now
            grown = self._size * 2 if quick else self._size // 2
            self._size = max(1, min(grown if self._got_any else 1, _MAX_CLAIM))
            self._holding.asked(self._turn, self._sequence, self._dispatchers_cursor)
        check_in = self._member.check_in()
        check_in.sequence, check_in.epoch = self._sequence, self._turn
        return pb.ClaimSplitsRequest(
            job_client_id=self._client.id,
            check_in=check_in,
            address=address_message(self._address),
            splits=self._size,
            reading_from=self._cursor if self._claims else None,
            begins=not self._claimed_to,
            again=self._again,
        )

    def _take_claim(self, answer: pb.ClaimSplitsResponse) -> None:
        self._member.learn(answer.claim_table)
        if not answer.splits:
            self._claiming.pause()
            return
        self._sequence, self._claimed_to = 0, answer.first_split + answer.splits
        self._dispatchers_cursor = answer.cursor or self._dispatchers_cursor
        granted = None
        if answer.first_split < self._count:
            granted = pb.Unread(
                epoch=self._turn,
                first_split=answer.first_split,
                stop_split=self._claimed_to,
                cursor=self._dispatchers_cursor,
            )
            self._granted.append(granted)
            if not self._claims:
                self._cursor = self._needed = answer.first_split
            self._claims.append((answer.first_split, self._claimed_to))
            self.tell_all(GetElementRequest(claims=self._edges()))
        self._holding.answered(granted)
        self._reading.bell.ring()

    def _edges(self) -> GetElementRequest.Claims:
        return GetElementRequest.Claims(edges=[edge for claim in self._claims for edge in claim])

    def _start(self) -> types_pb2.Start:
        return types_pb2.Start(cursor=self._dispatchers_cursor)

    def _enter_session(self, answer: pb.JoinSessionResponse) -> None:
        self._joined = answer
        if self._claims:
            self._claims[0] = self._cursor, self._claims[0][1]

    def _request(self) -> GetElementRequest.Subscribe | None:
        follow = super()._request()
        if follow is not None:
            follow.claims.CopyFrom(self._edges())
        return follow

    def _use(self, delivery: Delivery) -> None:
        if not self._claims:
            return
        part = delivery.part.within(self._cursor, self._claims[0][1])
        chunk = delivery.chunk(part)
        self._holding.gave(self._granted[0], range(part.first, part.stop), 0, chunk.count, chunk.failure is not None)
        self._ready.append(chunk)
        self._cursor, self._got_any = part.stop, True
        if self._cursor == self._claims[0][1]:
            self._claims.popleft()
            self._granted.popleft()
            self._cursor = self._claims[0][0] if self._claims else self._cursor
            self.tell_all(GetElementRequest(claims=self._edges()))  # the frames up to the next one leave the budget
        self._needed = self._cursor
        self._tend()

    def _leave(self) -> None:
        self._mark = ENDLESS, self._mark[1]  # it has no counts of its own to find a cursor from
        count = self._split_count
        super()._leave()
        self._split_count = count

    def _finish(self) -> None:
        self._member.exhausted = self._turn
        self._holding.ends_at(self._turn, self._count)
