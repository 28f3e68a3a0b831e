"""A client's connections to the tasks of its job, and the routing of what they bring."""

import collections
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dataservice._protos.dispatcher_pb2 import TaskInfo
from dataservice.errors import DataLoss, DataServiceError, Internal, Unauthenticated, Unavailable
from dataservice.rpc.connection import Connection, Reply, connect

RECEIVING_THREAD = "dataservice-receive"

_RETRY_SECONDS = (0.05, 1.0)


class Bell:
    """Wakes a reader. Ringing is safe anywhere, even in a finalizer or a signal handler."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.rung = False
        """For a reader that is not waiting. It resets this itself."""
        self.deputy: Callable[[], bool] | None = None
        """Deals with replies in the thread that brought them, or returns False to have the reader told."""

    def ring(self) -> None:
        self.rung = True
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self._rings.get(timeout=seconds)
        except queue.Empty:
            return


@dataclass
class Inbox:
    bell: Bell
    replies: collections.deque[tuple[Connection, Reply]] = field(default_factory=collections.deque)


class TaskLink:
    """Keeps one task connected, and receives from it, in a thread of its own."""

    def __init__(self, task: TaskInfo, links: "Links") -> None:
        self.task, self._links = task, links
        self.connection: Connection | None = None
        self.trouble: tuple[float, DataServiceError] | None = None
        """Since when it has been without a connection, and why."""
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name=RECEIVING_THREAD, daemon=True)

    def _run(self) -> None:
        delay, refused_at = _RETRY_SECONDS[0], None
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                self._receive(connect(self.task.endpoints, self._links.transport, self._links.compression))
                refused_at = None
            except (Unavailable, DataLoss) as error:
                self.trouble = (self.trouble[0] if self.trouble else began), error
            except Unauthenticated as error:
                # Only a worker with our token can join, so this is a stranger on a dead one's port, unless it lasts.
                refused_at = refused_at or began
                self.trouble = refused_at, error
                if began - refused_at > 2 * self._links.timeout:
                    self._links.fail(error)
                    return
            except Exception as error:
                self._links.fail(error if isinstance(error, DataServiceError) else Internal(repr(error)))
                return
            delay = min(2 * delay, _RETRY_SECONDS[1]) if self.trouble else _RETRY_SECONDS[0]
            self._closed.wait(delay)

    def _receive(self, connection: Connection) -> None:
        self.connection, self.trouble = connection, None
        self._links.changed()
        try:
            while not self._closed.is_set():
                self._route(connection, connection.receive())
        except (Unavailable, DataLoss) as error:
            self._links.last_loss = f"the connection to the worker at {self.task.worker_address} broke: {error}"
        finally:
            self.connection = None
            connection.finish()
            self._links.changed()

    def _route(self, connection: Connection, reply: Reply) -> None:
        if reply.response.goodbye:
            self._closed.set()
            connection.retired = True
        else:
            self._links.route(connection, reply)

    def close(self) -> None:
        self._closed.set()
        if (connection := self.connection) is not None:
            connection.close()


class Links:
    """One thread calls `update` and `close`. The others only read, and watch `version`."""

    def __init__(self, transport: str, compression: str | None) -> None:
        self.transport, self.compression = transport, compression
        self.by_task: dict[int, TaskLink] = {}
        self.inboxes: dict[int, Inbox] = {}
        """By session."""
        self.bells: set[Bell] = set()
        self.version = object()
        self.failure: DataServiceError | None = None
        self.last_loss = ""
        self.incarnation = 0
        """Of the dispatcher that named the tasks."""
        self.timeout = 10.0

    def update(self, tasks: list[TaskInfo]) -> None:
        before = self.by_task
        self.by_task = {task.task_id: before.get(task.task_id) or TaskLink(task, self) for task in tasks}
        for task_id in before.keys() - self.by_task.keys():
            before[task_id].close()
        for task_id in self.by_task.keys() - before.keys():
            self.by_task[task_id].thread.start()
        self.changed()

    def route(self, connection: Connection, reply: Reply) -> None:
        inbox = self.inboxes.get(reply.response.session)
        if inbox is not None:
            inbox.replies.append((connection, reply))
            deputy = inbox.bell.deputy
            if deputy is None or not deputy():
                inbox.bell.ring()

    def changed(self) -> None:
        self.version = object()
        for bell in list(self.bells):
            bell.ring()

    def fail(self, error: DataServiceError) -> None:
        self.failure = self.failure or error
        self.changed()

    def tend(self) -> None:
        for link in self.by_task.values():
            if (connection := link.connection) is not None:
                connection.watch(self.timeout)

    def close(self, seconds: float) -> None:
        """A thread that is still connecting ends by itself."""
        links, deadline = list(self.by_task.values()), time.monotonic() + seconds
        self.update([])
        for inbox in list(self.inboxes.values()):
            inbox.replies.clear()
        for link in links:
            link.thread.join(max(0.0, deadline - time.monotonic()))
