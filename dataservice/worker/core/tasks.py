"""A worker's tasks with their sessions and pools, and what follows any change in them."""

import itertools

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.errors import DataServiceError
from dataservice.executor.verdict import ReadsVerdict
from dataservice.worker.core import commands
from dataservice.worker.core.commands import Commands
from dataservice.worker.core.pool import Pool
from dataservice.worker.core.pools import Pools
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.task import LocalTask


class Tasks:
    def __init__(self, pools: Pools, queue: Commands) -> None:
        self.pools = pools
        self._queue = queue
        self.by_id: dict[int, LocalTask] = {}
        self.sessions: dict[int, dict[int, LocalSession]] = {}
        """By task id and session number."""
        self.calls: dict[int, tuple[LocalSession, pb.GetSplitRequest]] = {}
        """The GetSplit calls that have no answer yet."""
        self._call_numbers = itertools.count()
        self._put_off: dict[tuple[Pool, ...], None] | None = None

    def add(self, task: LocalTask) -> None:
        self.by_id[task.id] = task
        self.sessions[task.id] = {}
        self.pools.add(task, self.sessions[task.id])

    def remove(self, task: LocalTask, error: DataServiceError) -> None:
        for session in list(self.sessions[task.id].values()):
            self.close_session(session, error)
        del self.by_id[task.id]
        del self.sessions[task.id]
        self.pools.remove(task)
        task.has_ended = True
        task.slots.close()

    def all_sessions(self) -> list[LocalSession]:
        return [session for sessions in self.sessions.values() for session in sessions.values()]

    def close_session(self, session: LocalSession, error: DataServiceError | None = None) -> None:
        if not session.is_closed:
            session.close(error)
            del session.siblings[session.number]
            self.pools.of(session.task)[0].close_shards(session, list(session.streams.values()))

    def put_off_advancing(self) -> None:
        """Before several events that have come together. Call `advance_put_off` after the last."""
        self._put_off = {}

    def advance_put_off(self) -> None:
        put_off = self._put_off or ()
        self._put_off = None
        for pools in put_off:
            self.advance(*pools)

    def advance(self, *pools: Pool) -> None:
        """Starts the runs that may start in these pools of one task, and makes the calls that their sessions need."""
        if self._put_off is not None:
            self._put_off[pools] = None
            return
        if pools[0].task.has_ended:
            return
        for pool in pools:
            pool.start_runs(self.pools.most_busy(pool))
        for session in pools[0].sessions.values():
            session.after_scheduling()
            request = session.next_call()
            if request is not None:
                call = next(self._call_numbers)
                self.calls[call] = session, request
                self._queue.append(commands.CallGetSplit(call, request))

    def abandon_overtaken_runs(self, session: LocalSession) -> None:
        for pool in self.pools.of(session.task):
            pool.abandon_overtaken_runs(session)

    def note_wasted_early_work(self, session: LocalSession, verdict: ReadsVerdict) -> None:
        """User code may have cached a changed file, so the executors are then renewed.

        That runs `setup` again, which is too costly for work that merely could not be checked.
        """
        session.task.wasted_sessions.add(session.number)
        if verdict is ReadsVerdict.CHANGED:
            for pool in self.pools.of(session.task):
                pool.renew()
