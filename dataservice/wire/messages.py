"""Converts between the dataset layer's values and their messages."""

from collections.abc import Callable, Iterable
from typing import Any

from dataservice import errors, pickling
from dataservice._native.decode import FrameReader
from dataservice._native.frame import Frame
from dataservice._protos import types_pb2
from dataservice.dataset.inputs import Piece, Skip, SkipNote
from dataservice.dataset.scope import Address
from dataservice.dataset.stage import Outcome

PROTOCOL_VERSION = 1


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


def valid_text(text: str, limit: int = 2000) -> str:
    """Short enough for a status, and without the lone surrogates that protobuf refuses."""
    return text[:limit].encode(errors="backslashreplace").decode()


def notes_message(outcome: Outcome) -> types_pb2.Notes:
    notes = types_pb2.Notes(failure=_pickled(outcome.failure))
    for offset, step, limit, summary, failure in outcome.skips:
        notes.skips.add(
            offset=offset, step=step, limit=limit, summary=valid_text(summary, 300), failure=_pickled(failure)
        )
    return notes


def _pickled(failure: Any) -> bytes:
    return b"" if failure is None else pickling.dumps(failure)


def piece_of(count: int, content: Any, notes: types_pb2.Notes, load: Callable[[bytes], Any]) -> Piece:
    """`load` opens a pickled failure. The dispatcher leaves it closed."""
    skips = [
        Skip(s.offset, s.step, s.limit if s.HasField("limit") else None, s.summary, s.failure and load(s.failure))
        for s in notes.skips
    ]
    return Piece(count, content, load(notes.failure) if notes.failure else None, skips)


def elements_of(frame: Frame) -> FrameReader:
    return FrameReader(frame, pickling.loads, pickling.load_type)


def frame_piece(frame: Frame) -> Piece:
    notes = frame.notes
    if not notes:
        return Piece(len(frame), elements_of(frame))
    return piece_of(len(frame), elements_of(frame), types_pb2.Notes.FromString(notes), pickling.loads)


def skip_messages(notes: Iterable[SkipNote]) -> list[types_pb2.SkipNote]:
    return [
        types_pb2.SkipNote(address=address_message(address), step=step, ordinal=ordinal, summary=summary)
        for address, step, ordinal, summary in notes
    ]


def skips_of(messages: Iterable[types_pb2.SkipNote]) -> list[SkipNote]:
    return [SkipNote(address_of(note.address), note.step, note.ordinal, note.summary) for note in messages]
