"""Brings an executor the elements of earlier stages that its run needs."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from dataservice._protos.executor_pb2 import Command
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.inputs import Inputs
from dataservice.errors import DataServiceError
from dataservice.executor.fetch_plan import FetchPlan
from dataservice.rpc.connection import Connection, connect

_IDLE_SECONDS = 30.0
_WATCH_SECONDS = 0.25


class _Watchdog:
    """Closes the connection that the executor waits on, if that stays silent."""

    def __init__(self) -> None:
        self.watched: tuple[Connection, float] | None = None
        self._thread: threading.Thread | None = None

    def watch(self, connection: Connection, timeout: float) -> None:
        self.watched = connection, timeout
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="dataservice-watchdog", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            before = self.watched
            time.sleep(_WATCH_SECONDS)
            if before is not None and before is self.watched:
                before[0].watch(before[1])


_watchdog = _Watchdog()


class Fetcher:
    """For one task. It keeps its connections to the workers that hold inputs, and makes each within `connecting`."""

    def __init__(self, connecting: Callable[[], AbstractContextManager[None]]) -> None:
        self._connecting = connecting
        self._connections: dict[int, Connection] = {}
        self._used_at: dict[int, float] = {}

    def fetch(self, stage: Stage, run: Command.Run) -> Inputs:
        if not stage.boundaries:
            return Inputs()
        plan = FetchPlan(stage, run)
        self._close_idle_connections(in_use=list(plan.by_task))
        try:
            self._exchange(plan, run)
        except DataServiceError:
            self.close()  # answers may still be on their way
            raise
        finally:
            _watchdog.watched = None
        return plan.inputs

    def _close_idle_connections(self, in_use: list[int]) -> None:
        """Their workers may have gone, which only a use would show."""
        now = time.monotonic()
        self._used_at |= dict.fromkeys(in_use, now)
        for task_id in [task_id for task_id, used_at in self._used_at.items() if now - used_at > _IDLE_SECONDS]:
            del self._used_at[task_id]
            if task_id in self._connections:
                self._connections.pop(task_id).finish()

    def _exchange(self, plan: FetchPlan, run: Command.Run) -> None:
        plan.check_holders()
        for task_id, fetch in plan.by_task.items():
            if task_id not in self._connections:
                with self._connecting():
                    self._connections[task_id] = connect(plan.holders[task_id], run.transport, run.compression)
            self._connections[task_id].send(fetch.request)
        for task_id, fetch in plan.by_task.items():
            connection = self._connections[task_id]
            _watchdog.watch(connection, run.timeout_seconds)
            while fetch.unanswered:
                fetch.on_reply(*connection.receive())

    def return_slots(self) -> None:
        for connection in self._connections.values():
            connection.flush()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].finish()
