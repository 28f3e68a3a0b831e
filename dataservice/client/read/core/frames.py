"""A frame that a worker has sent, and the chunk of elements that it becomes."""

import functools

from dataservice import pickling
from dataservice._native.decode import FrameReader
from dataservice._native.frame import Frame
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.client.read.core.commands import Ack, ConnectionKey
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.wire.messages import Part, Shifted, chunk_of, notes_of

_load_type = functools.lru_cache(maxsize=256)(pickling.loads_unless_forbidden)


class ReceivedFrame:
    """`frame` is None if the message has only counts, because all its elements go to other ranks."""

    def __init__(self, connection: ConnectionKey, response: GetElementResponse, frame: Frame | None) -> None:
        self.connection = connection
        self.response = response
        self._frame = frame
        self.has_notes = frame is not None and bool(frame.notes)
        """Notes hold errors, and loading those may run user code."""
        if frame is None or response.HasField("part"):
            sent = response.part
            self.part = Part(sent.first_split, sent.sizes, sent.first_element, sent.ends_frame)
        else:
            self.part = Part(frame.first_split, frame.sizes)

    def ack(self) -> Ack:
        response = self.response
        request = GetElementRequest(task_id=response.task_id, session=response.session, ack_split=self.part.first)
        return Ack(self.connection, request.SerializeToString())

    def chunk(self, part: Part) -> Chunk:
        """The chunk counts all elements of these splits, also those that were sent to other ranks."""
        content: FrameReader | Shifted | None = None
        if self._frame is not None:
            content = FrameReader(self._frame, pickling.loads_unless_forbidden, _load_type)
            offset = part.first_element - self.response.part.elements_before - self.response.part.first_picked
            stride = self.response.part.stride or 1
            if offset or stride > 1:
                content = Shifted(content, offset, stride)
        return chunk_of(part, content, notes_of(self._frame) if self.has_notes else None, pickling.loads)
