"""Moves decoded batches to their device in a thread, a few ahead of the loop. The loop's thread reads the epoch."""

import collections
import queue
import threading
from typing import Any

from dataservice.client.epoch import ReadyRange, Take
from dataservice.client.read.meter import Meter
from dataservice.integrations.converter import Converter

_DEPTH = 2


class _Failed:
    """Takes a batch's place in the queues, so that the error is raised in its turn."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class DeviceTransfer:
    """Only the loop's thread calls it. `wait` and `poll` give the epoch's next range, and `poll` never waits."""

    def __init__(self, wait: Take, poll: Take, converter: Converter, meter: Meter) -> None:
        self._wait = wait
        self._poll = poll
        self._converter = converter
        self._meter = meter
        self._range: ReadyRange | None = None
        """What is left of the latest one."""
        self._under_way = 0
        self._has_failed = False
        # Each item is a list of one batch. Whoever takes the batch empties the list, so nobody else keeps it alive.
        self._decoded: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._sent: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._transfer, name="dataservice-transfer", daemon=True)
        self._thread.start()

    def take(self) -> ReadyRange | None:
        """One batch on its device, or None at the end of the epoch."""
        if not self._under_way and not self._submit(self._wait):
            return None
        while self._under_way <= _DEPTH and self._submit(self._poll):
            pass
        sent = self._meter.waiting_for(self._sent.get).pop()
        self._under_way -= 1
        if isinstance(sent, _Failed):
            raise sent.error
        return ReadyRange(None, range(1), collections.deque([self._converter.receive(sent)]))

    def _submit(self, take: Take) -> bool:
        """Decodes the next batch and passes it to the thread. False if there is none."""
        if self._has_failed:
            return False
        try:
            self._range = self._range or take()
            if self._range is None:
                return False
            content, indices, made = self._range
            batch = made.popleft() if made else content[indices[0]]
            self._range = ReadyRange(content, indices[1:], made) if len(indices) > 1 else None
        except Exception as error:
            self._has_failed = True
            batch = _Failed(error)
        self._decoded.put([batch])
        self._under_way += 1
        return True

    def _transfer(self) -> None:
        self._converter.begin_sending()
        while (item := self._decoded.get()) is not None:
            try:
                if not isinstance(item[0], _Failed):
                    item[0] = self._converter.send(item[0])
            except BaseException as error:
                item[0] = _Failed(error)
            self._sent.put(item)

    def close(self) -> None:
        self._range = None
        self._decoded.put(None)
        if self._thread is not threading.current_thread():  # the collector may close an epoch in any thread
            self._thread.join()
