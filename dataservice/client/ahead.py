"""Takes an epoch's elements in a thread, a few ahead of the loop, to move them to their device meanwhile."""

import queue
import threading
from collections.abc import Callable, Generator
from typing import Any

from dataservice.client.epoch import Epoch, Stretch
from dataservice.integrations.handover import Handover
from dataservice.reader.meter import Meter

_DEPTH = 2


def elements_ahead(
    run: Epoch, take: Callable[[], Stretch | None], handover: Handover, meter: Meter
) -> Generator[list[Any], None, None]:
    """What `run.elements` yields. An error comes at its place."""
    ready: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
    room: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def work() -> None:
        try:
            elements = run.elements(handover, take)
            while room.get() and (made := next(elements, None)) is not None:
                ready.put(made)
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    for _ in range(_DEPTH):
        room.put(True)
    thread = threading.Thread(target=work, name="dataservice-ahead", daemon=True)
    thread.start()
    try:
        while (sent := meter.waiting_for(ready.get)) is not None:
            if isinstance(sent, BaseException):
                raise sent
            room.put(True)
            yield [handover.receive(sent.pop())]
    finally:
        run.abandon()
        room.put(False)
        if thread is not threading.current_thread():
            thread.join()
