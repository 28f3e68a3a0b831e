"""A client's connections to the workers of its job, and the routing of what they bring."""

import collections
import threading
import time
from dataclasses import dataclass, field

from dataservice._protos.dispatcher_pb2 import TaskInfo
from dataservice.client.read.core.commands import Call
from dataservice.client.read.core.reader import JobView, WorkerView
from dataservice.client.read.wakeup import Wakeup
from dataservice.errors import Cancelled, DataLoss, DataServiceError, Internal, Unauthenticated, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.connection import Connection, Reply, connect

_SHORTEST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 1.0


@dataclass
class Inbox:
    """The replies of one session that its reader has yet to see."""

    wakeup: Wakeup
    replies: collections.deque[tuple[Connection, Reply]] = field(default_factory=collections.deque)


class TaskLink:
    """Keeps one task connected, and receives from it, in a thread of its own."""

    def __init__(self, task: TaskInfo, links: "Links") -> None:
        self.task = task
        self._links = links
        self.connection: Connection | None = None
        self.trouble: tuple[float, DataServiceError] | None = None
        """Since when it has been without a connection, and why."""
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._run, name="dataservice-receive", daemon=True)

    def view(self) -> WorkerView:
        trouble = self.trouble
        return WorkerView(self.task.task_id, self.task.copy, self.connection, trouble[0] if trouble else None)

    def _run(self) -> None:
        delay = _SHORTEST_RETRY_SECONDS
        refused_at = None
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                self._receive(connect(self.task.endpoints, self._links.transport, self._links.compression))
                refused_at = None
            except (Unavailable, DataLoss) as error:
                self._note_trouble(self.trouble[0] if self.trouble else began, error)
            except Unauthenticated as error:
                # Only a worker with our token can join, so this is a stranger on a dead one's port, unless it lasts.
                refused_at = refused_at or began
                self._note_trouble(refused_at, error)
                if began - refused_at > 2 * self._links.timeout:
                    self._links.fail(error)
                    return
            except Exception as error:
                self._links.fail(error if isinstance(error, DataServiceError) else Internal(repr(error)))
                return
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS) if self.trouble else _SHORTEST_RETRY_SECONDS
            self._closed.wait(delay)

    def _note_trouble(self, since: float, error: DataServiceError) -> None:
        is_new = self.trouble is None
        self.trouble = since, error
        if is_new:
            self._links.changed()

    def _receive(self, connection: Connection) -> None:
        self.connection = connection
        self.trouble = None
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
    """The job's thread calls `update` and `close`. The other threads only read, and watch `version`."""

    def __init__(self, dispatcher: Channel, transport: str, compression: str | None) -> None:
        self.dispatcher = dispatcher
        self.transport = transport
        self.compression = compression
        self.by_task: dict[int, TaskLink] = {}
        self.inboxes: dict[int, Inbox] = {}
        """By session."""
        self.wakeups: set[Wakeup] = set()
        """One for each open epoch."""
        self.version = object()
        """Replaced whenever `view()` changes."""
        self.failure: DataServiceError | None = None
        self.last_loss = ""
        self.incarnation = 0
        self.timeout = 10.0

    def view(self) -> JobView:
        return JobView([link.view() for link in self.by_task.values()], self.incarnation, self.last_loss)

    def tasks(self) -> list[TaskInfo]:
        return [link.task for link in self.by_task.values()]

    def is_receiving_thread(self, thread: threading.Thread) -> bool:
        return any(link.thread is thread for link in self.by_task.values())

    def update(self, tasks: list[TaskInfo]) -> None:
        before = self.by_task
        self.by_task = {task.task_id: before.get(task.task_id) or TaskLink(task, self) for task in tasks}
        for task_id in before.keys() - self.by_task.keys():
            before[task_id].close()
        for task_id in self.by_task.keys() - before.keys():
            self.by_task[task_id].thread.start()
        self.changed()

    def note_incarnation(self, incarnation: int) -> None:
        if incarnation != self.incarnation:
            self.incarnation = incarnation
            self.changed()

    def route(self, connection: Connection, reply: Reply) -> None:
        inbox = self.inboxes.get(reply.response.session)
        if inbox is not None:
            inbox.replies.append((connection, reply))
            on_reply = inbox.wakeup.on_reply
            if on_reply is None or not on_reply():
                inbox.wakeup.set()

    def call(self, call: Call, wakeup: Wakeup) -> None:
        """Begins a call to the dispatcher."""

        def done(answer: object) -> None:
            call.receiver.on_answer(answer)
            wakeup.set()

        try:
            self.dispatcher.begin(call.method, call.request, call.response_type, self.timeout, done)
        except Cancelled as error:  # the job has moved or ended, and the loop learns why when it waits
            done(error)

    def changed(self) -> None:
        self.version = object()
        for wakeup in list(self.wakeups):
            wakeup.set()

    def fail(self, error: DataServiceError) -> None:
        self.failure = self.failure or error
        self.changed()

    def close_silent_connections(self) -> None:
        for link in self.by_task.values():
            if (connection := link.connection) is not None:
                connection.watch(self.timeout)

    def close(self, seconds: float) -> None:
        """A thread that is still connecting ends by itself."""
        links = list(self.by_task.values())
        deadline = time.monotonic() + seconds
        self.update([])
        for inbox in list(self.inboxes.values()):
            inbox.replies.clear()
        for link in links:
            link.thread.join(max(0.0, deadline - time.monotonic()))
