"""Converts between the dataset layer's values and their messages."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from dataservice import errors, pickling
from dataservice._native.decode import FrameReader
from dataservice._native.frame import Frame
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.dataset.plan.stage import Outcome
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.inputs import Chunk, Skip, SkipNote
from dataservice.dataset.state.trace import ROW, Record, counts_of
from dataservice.wire.text import valid_text

PROTOCOL_VERSION = 3


def check_version(theirs: object) -> None:
    if str(theirs) != str(PROTOCOL_VERSION):
        raise errors.FailedPrecondition(
            f"the client speaks version {theirs} of the protocol, and the server version {PROTOCOL_VERSION}. "
            "Install the same dataservice release everywhere"
        )


def address_message(address: Address) -> types_pb2.Address:
    stage, shard, epoch, seed, copy, pass_key = address
    return types_pb2.Address(stage=stage, shard=shard, epoch=epoch, seed=seed, copy=copy, pass_key=pass_key)


def address_of(message: types_pb2.Address) -> Address:
    return Address(message.stage, message.shard, message.epoch, message.seed, message.copy, message.pass_key)


def error_message(error: errors.DataServiceError) -> types_pb2.Error:
    return types_pb2.Error(kind=type(error).__name__, message=valid_text(str(error)))


def error_of(message: types_pb2.Error) -> errors.DataServiceError:
    kind: type[errors.DataServiceError] = getattr(
        errors, message.kind if message.kind in errors.__all__ else "Internal"
    )
    return kind(message.message)


def notes_message(outcome: Outcome) -> types_pb2.Notes:
    notes = types_pb2.Notes(failure=_pickled(outcome.failure))
    for offset, step, limit, summary, failure, split in outcome.skips:
        text = valid_text(summary, 300)
        notes.skips.add(offset=offset, step=step, limit=limit, summary=text, failure=_pickled(failure), split=split)
    return notes


def _pickled(failure: Any) -> bytes:
    return b"" if failure is None else pickling.dumps(failure)


class Part(NamedTuple):
    """Consecutive splits of a frame."""

    first: int
    sizes: bytes
    first_element: int = 0
    ends_frame: bool = True

    @property
    def stop(self) -> int:
        return self.first + len(self.sizes) // ROW

    def within(self, first: int, stop: int) -> "Part":
        first = max(first, self.first)
        stop = min(stop, self.stop)
        low = (first - self.first) * ROW
        high = (stop - self.first) * ROW
        passed = sum(counts_of(self.sizes[:low]))
        return Part(first, self.sizes[low:high], self.first_element + passed, self.ends_frame and stop == self.stop)


class Shifted:
    """A frame's elements under other indices. With a `stride`, the frame has only every such element."""

    def __init__(self, elements: FrameReader, offset: int, stride: int = 1) -> None:
        self._elements = elements
        self._offset = offset
        self._stride = stride

    def __getitem__(self, index: int) -> Any:
        return self._elements[(index + self._offset) // self._stride]

    def origin(self, index: int) -> int:
        return self._elements.origin((index + self._offset) // self._stride)


def chunk_of(part: Part, content: Any, notes: types_pb2.Notes | None, load: Callable[[bytes], Any]) -> Chunk:
    """`load` opens a pickled failure. The dispatcher leaves it closed."""
    chunk = Chunk(sum(counts_of(part.sizes)), content, sizes=part.sizes)
    if notes is not None:
        chunk.failure = load(notes.failure) if notes.failure and part.ends_frame else None
        chunk.skips = [
            Skip(
                skip.offset - part.first_element,
                skip.step,
                skip.limit if skip.HasField("limit") else None,
                skip.summary,
                skip.failure and load(skip.failure),
                skip.split,
            )
            for skip in notes.skips
            if part.first <= skip.split < part.stop
        ]
    return chunk


def elements_of(frame: Frame) -> FrameReader:
    return FrameReader(frame, pickling.loads, pickling.load_type)


def notes_of(frame: Frame | None) -> types_pb2.Notes | None:
    try:
        return types_pb2.Notes.FromString(notes) if frame is not None and (notes := frame.notes) else None
    except DecodeError:
        raise errors.DataLoss("damaged frame: its notes cannot be parsed") from None


def frame_chunk(frame: Frame) -> Chunk:
    return chunk_of(Part(frame.first_split, frame.sizes), elements_of(frame), notes_of(frame), pickling.loads)


def picked(frame: Frame, part: GetElementResponse.Part, allocate: Callable[[int], Any]) -> Frame:
    """The frame itself, if the part picks all of it."""
    if part.picked == len(frame):
        return frame
    elements = range(part.first_picked, part.first_picked + part.picked * part.stride, part.stride)
    return frame.select(part.first_split, list(elements), frame.notes, allocate)


class Selection(NamedTuple):
    """Some elements of a frame, which are to be sent as a frame of that split."""

    split: int
    elements: list[int]
    with_notes: bool


def selected(
    frame: Frame, response: GetElementResponse, selection: Selection | None, allocate: Callable[[int], Any]
) -> Frame:
    """What a reader is sent of a frame: the selection, or else what the response's part picks, or else all."""
    if selection is not None:
        notes = frame.notes if selection.with_notes else b""
        return frame.select(selection.split, selection.elements, notes, allocate)
    return picked(frame, response.part, allocate) if response.HasField("part") else frame


def records_message(records: Iterable[Record]) -> types_pb2.Records:
    message = types_pb2.Records()
    for address, reader, passes, first_split, start, sizes, skips, ended, failed in records:
        message.records.add(
            address=address_message(address),
            reader=reader and address_message(reader),
            passes=passes,
            first_split=first_split,
            start=start,
            sizes=sizes,
            skips=itertools.chain.from_iterable(skips),
            ended=ended,
            failed=failed,
        )
    return message


def records_of(message: types_pb2.Records) -> Iterator[Record]:
    for one in message.records:
        names = address_of(one.address), address_of(one.reader), tuple(one.passes)
        skips = list(zip(one.skips[::2], one.skips[1::2], strict=True)) if one.skips else []
        yield Record(*names, one.first_split, one.start, one.sizes, skips, one.ended, one.failed)


def cursor_text(cursor: Any) -> str:
    return "" if cursor is None else json.dumps(cursor, separators=(",", ":"))


def cursor_of(text: str) -> Any:
    try:
        return json.loads(text or "null")
    except (RecursionError, ValueError) as error:
        raise errors.InvalidArgument(f"a cursor is damaged: {error}") from None


def skip_messages(notes: Iterable[SkipNote]) -> list[types_pb2.SkipNote]:
    return [
        types_pb2.SkipNote(address=address_message(address), step=step, ordinal=ordinal, summary=summary)
        for address, step, ordinal, summary in notes
    ]


def skips_of(messages: Iterable[types_pb2.SkipNote]) -> list[SkipNote]:
    return [SkipNote(address_of(note.address), note.step, note.ordinal, note.summary) for note in messages]
