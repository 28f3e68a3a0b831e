"""Takes an epoch's elements in a thread, a few ahead of the loop, to move them to their device meanwhile."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

from dataservice.client.epoch import Epoch, Stretch, Take
from dataservice.integrations.handover import Handover
from dataservice.reader.meter import Meter

_DEPTH = 2


class _Sent:
    """One element, which it lets go of as the loop gets it."""

    def __init__(self, element: Any, handover: Handover) -> None:
        self._held, self._handover = [element], handover

    def __getitem__(self, index: int) -> Any:
        return self._handover.receive(self._held.pop())


@contextlib.contextmanager
def taking_ahead(run: Epoch, take: Take, handover: Handover, meter: Meter) -> Iterator[Take]:
    """Gives what `take` does, handed over, and one element at a time. An error comes at its place."""
    ready: queue.SimpleQueue[Stretch | BaseException | None] = queue.SimpleQueue()
    room: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def work() -> None:
        try:
            has_room = room.get()
            while has_room and (stretch := take()) is not None:
                for index in stretch.indices:
                    ready.put(Stretch(_Sent(handover.send(stretch.content[index]), handover), range(1), []))
                    if not (has_room := room.get()):
                        break
                del stretch  # or the frame's memory would stay lent during the wait for the next
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def take_sent() -> Stretch | None:
        sent = meter.waiting_for(ready.get)
        if isinstance(sent, BaseException):
            raise sent
        room.put(True)
        return sent

    for _ in range(_DEPTH):
        room.put(True)
    thread = threading.Thread(target=work, name="dataservice-ahead", daemon=True)
    thread.start()
    try:
        yield take_sent
    finally:
        run.abandon()
        room.put(False)
        if thread is not threading.current_thread():
            thread.join()
