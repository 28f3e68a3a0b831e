"""What a worker has sent of one frame, and views of its elements."""

from typing import Any

from dataservice import pickling
from dataservice._native.decode import FrameReader
from dataservice.dataset.inputs import Piece
from dataservice.rpc.connection import Connection, Reply
from dataservice.wire.messages import Part, elements_of, notes_of, piece_of


class Shifted:
    """Elements under other indices. With a `stride`, it has only every such one."""

    def __init__(self, elements: FrameReader, offset: int, stride: int = 1) -> None:
        self._elements, self._offset, self._stride = elements, offset, stride

    def __getitem__(self, index: int) -> Any:
        return self._elements[(index + self._offset) // self._stride]

    def origin(self, index: int) -> int:
        return self._elements.origin((index + self._offset) // self._stride)


class Delivery:
    def __init__(self, connection: Connection, reply: Reply) -> None:
        self.connection, self.reply = connection, reply
        response, frame = reply
        if frame is None or response.HasField("part"):
            sent = response.part
            self.part = Part(sent.first_split, sent.sizes, sent.first_element, sent.ends_frame)
        else:
            self.part = Part(frame.first_split, frame.sizes)

    def piece(self, part: Part) -> Piece:
        """It counts all elements of these splits, also those that were sent to other consumers."""
        (response, frame), content = self.reply, None
        if frame is not None:
            offset, stride = part.first_element - response.part.first_picked, response.part.stride or 1
            content = Shifted(elements_of(frame), offset, stride) if offset or stride > 1 else elements_of(frame)
        return piece_of(part, content, notes_of(frame), pickling.loads)
