"""One thread that takes the frequent, short messages of all executors and local readers to the core.

With a thread for each link, every count and ack would wake one, and hand the GIL back and forth. Here a link's own
thread lends its link to the poller, and gets it back for a message that is long or may take a wait, and at the end.
"""

import contextlib
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dataservice._native.link import Link
from dataservice.worker.core.supervisor import Supervisor
from dataservice.worker.core_lock import CoreLock

_MANY_EXECUTORS = 32
_GATHER_SECONDS = 0.002
"""With so many busy executors, messages come so often that taking several at once is worth this delay."""

Deliver: TypeAlias = Callable[[Supervisor, bytes], bool]
"""Gives a message to the core, without any I/O. Returns False to leave the message to the link's own thread."""


class _Lent(NamedTuple):
    link: Link
    deliver: Deliver
    returned: "queue.SimpleQueue[bytes | None]"


class Poller:
    def __init__(self, core: CoreLock) -> None:
        self._core = core
        self._selector = selectors.DefaultSelector()
        self._stop, self._stopped = socket.socketpair()
        self._selector.register(self._stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._poll, name="poller", daemon=True)
        self._thread.start()

    def receive(self, link: Link, deliver: Deliver) -> bytes:
        """Waits for the link's next message that the poller does not deliver. Raises as `Link.receive` does."""
        lent = _Lent(link, deliver, queue.SimpleQueue())
        descriptor = link.hold_descriptor()
        try:
            self._selector.register(descriptor, selectors.EVENT_READ, lent)
            head = lent.returned.get()
        finally:
            link.release_descriptor()
        return link.receive()[0] if head is None else head

    def _poll(self) -> None:
        while True:
            arrived = []
            for key, _ in self._selector.select():
                if key.data is None:
                    return
                arrived.append((key, key.data.link.receive_at_once()))
            with self._core as supervisor:
                supervisor.tasks.put_off_advancing()
                left = [(key, head) for key, head in arrived if head is None or not key.data.deliver(supervisor, head)]
                supervisor.tasks.advance_put_off()
                is_crowded = supervisor.busy_executors >= _MANY_EXECUTORS
            for key, head in left:
                self._selector.unregister(key.fd)
                key.data.returned.put(head)
            is_worth_gathering = is_crowded and len(arrived) < _MANY_EXECUTORS // 2
            if is_worth_gathering and not self._has_waiting_message({key.fd for key, _ in arrived}):
                time.sleep(_GATHER_SECONDS)

    def _has_waiting_message(self, descriptors: set[int]) -> bool:
        """The poller takes one message from each link at a time, so a delay now would limit that link's rate."""
        return any(key.fd in descriptors for key, _ in self._selector.select(0))

    def close(self) -> None:
        """Once every link has been given back."""
        self._stop.close()
        self._thread.join()
        with contextlib.closing(self._selector):
            self._stopped.close()
