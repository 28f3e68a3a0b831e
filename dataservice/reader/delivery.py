"""What a worker has sent of one frame, and views of its elements."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from dataservice import pickling
from dataservice._native.decode import FrameReader
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.reader.links import RECEIVING_THREAD
from dataservice.rpc.connection import Connection, Reply
from dataservice.wire.messages import Part, chunk_of, notes_of


def _loads(pickled: bytes) -> Any:
    """Unpickling runs user code, and would wait for ever for a module whose import is running the loop."""
    if threading.current_thread().name == RECEIVING_THREAD:
        raise RuntimeError("a pickled leaf is left to the loop")
    return pickling.loads(pickled)


_load_type = functools.lru_cache(maxsize=256)(_loads)


class Shifted:
    """Elements under other indices. With a `stride`, it has only every such one."""

    def __init__(self, elements: FrameReader, offset: int, stride: int = 1) -> None:
        self._elements, self._offset, self._stride = elements, offset, stride

    def __getitem__(self, index: int) -> Any:
        return self._elements[(index + self._offset) // self._stride]

    def origin(self, index: int) -> int:
        return self._elements.origin((index + self._offset) // self._stride)


class Receipt(NamedTuple):
    """Tells a worker that a frame has left its budget."""

    post: Callable[[bytes, bool], object]
    message: bytes


class Delivery:
    def __init__(self, connection: Connection, reply: Reply) -> None:
        self.connection, self.reply = connection, reply
        response, frame = reply
        self.notes = frame is not None and frame.notes
        if frame is None or response.HasField("part"):
            sent = response.part
            self.part = Part(sent.first_split, sent.sizes, sent.first_element, sent.ends_frame)
        else:
            self.part = Part(frame.first_split, frame.sizes)

    def receipt(self, urgent: bool) -> Receipt:
        response = self.reply.response
        taken = GetElementRequest(task_id=response.task_id, session=response.session, ack_split=self.part.first)
        return Receipt(self.connection.post_at_once if urgent else self.connection.post, taken.SerializeToString())

    def chunk(self, part: Part) -> Chunk:
        """It counts all elements of these splits, also those that were sent to other consumers."""
        (response, frame), content = self.reply, None
        if frame is not None:
            offset, stride = part.first_element - response.part.first_picked, response.part.stride or 1
            elements = FrameReader(frame, _loads, _load_type)
            content = Shifted(elements, offset, stride) if offset or stride > 1 else elements
        return chunk_of(part, content, notes_of(frame) if self.notes else None, pickling.loads)
