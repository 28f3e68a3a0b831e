"""The bytes of a journal: a header, a record that holds a snapshot, and a record for each later commit.

A record is on disk before the next one is begun. So only the last can be torn, and never the snapshot, which is
renamed into place.
"""

import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from google.protobuf.message import DecodeError

from dataservice._protos.journal_pb2 import Update
from dataservice.dispatcher.state import State
from dataservice.errors import DataLoss, FailedPrecondition

VERSION = 2
"""Version 1 has the same layout. Its datasets hold their program's variables, and do not name any secrets."""
ADVICE = "Restore the work directory from a copy, or move it away to start with no datasets or jobs"

_MAGIC = b"DSJOURNL"
_MARK = b"\xd5REC"
_HEADER = struct.Struct("<8sI")  # magic, version
_RECORD = struct.Struct("<4sQQI")  # mark, its own offset, the payload's size and checksum
_WORD = struct.Struct("<I")
_SNAPSHOT_OFFSET = _HEADER.size + _WORD.size
_PAYLOAD_OFFSET = _RECORD.size + _WORD.size


class Replay(NamedTuple):
    state: State
    snapshot_end: int
    end: int
    """Of the last whole record. What follows is a torn tail."""
    version: int


def encode_start(snapshot: Iterable[bytes]) -> bytes:
    """A whole journal, of these serialized updates."""
    return _sealed(_HEADER.pack(_MAGIC, VERSION)) + encode_record(snapshot, _SNAPSHOT_OFFSET)


def encode_record(updates: Iterable[bytes], offset: int) -> bytes:
    payload = b"".join(_WORD.pack(len(update)) + update for update in updates)
    return _sealed(_RECORD.pack(_MARK, offset, len(payload), zlib.crc32(payload))) + payload


def replay(data: bytes, name: str) -> Replay:
    """`name` is the file's, for errors."""
    version = _checked_version(data, name)
    state = State()
    offset = _SNAPSHOT_OFFSET
    snapshot_end = 0
    while (payload := _payload_at(data, offset)) is not None:
        _apply(state, payload, name, offset)
        offset += _PAYLOAD_OFFSET + len(payload)
        snapshot_end = snapshot_end or offset
    if not snapshot_end:
        raise _damaged(name, offset, "its snapshot is cut short or fails its checksum")
    if not _is_last(data, offset):
        raise _damaged(name, offset, "a record fails its checksum, and is not the last one")
    return Replay(state, snapshot_end, offset, version)


def _sealed(fields: bytes) -> bytes:
    return fields + _WORD.pack(zlib.crc32(fields))


def _is_sealed(data: bytes, offset: int, fields: struct.Struct) -> bool:
    stop = offset + fields.size
    return data[offset : stop + _WORD.size] == _sealed(data[offset:stop])


def _checked_version(data: bytes, name: str) -> int:
    if not data.startswith(_MAGIC) or not _is_sealed(data, 0, _HEADER):
        raise _damaged(name, 0, "it does not begin with a journal's header")
    version: int = _HEADER.unpack_from(data)[1]
    if not 1 <= version <= VERSION:
        raise FailedPrecondition(
            f"the journal {name} has format version {version} at offset {len(_MAGIC)}, and this release reads only "
            f"versions 1 to {VERSION}. Upgrade dataservice, or use another work directory"
        )
    return version


def _record_at(data: bytes, offset: int) -> tuple[int, int] | None:
    """The end and the checksum of the payload, if a sound record header lies here."""
    if not _is_sealed(data, offset, _RECORD):
        return None
    mark, own_offset, size, checksum = _RECORD.unpack_from(data, offset)
    return (offset + _PAYLOAD_OFFSET + size, checksum) if (mark, own_offset) == (_MARK, offset) else None


def _payload_at(data: bytes, offset: int) -> bytes | None:
    record = _record_at(data, offset)
    if record is None or record[0] > len(data):
        return None
    payload = data[offset + _PAYLOAD_OFFSET : record[0]]
    return payload if zlib.crc32(payload) == record[1] else None


def _is_last(data: bytes, offset: int) -> bool:
    """Whether nothing was written after the unsound record here."""
    if (record := _record_at(data, offset)) is not None:
        return record[0] >= len(data)
    # Its size cannot be trusted, so a later record could begin anywhere. One that was moved counts too.
    while (offset := data.find(_MARK, offset)) >= 0:
        if _is_sealed(data, offset, _RECORD):
            return False
        offset += 1
    return True


def _apply(state: State, payload: bytes, name: str, offset: int) -> None:
    start = 0
    try:
        while start < len(payload):
            stop = start + _WORD.size + _WORD.unpack_from(payload, start)[0]
            if stop > len(payload):
                raise _damaged(name, offset, "an update is longer than its record")
            update = Update.FromString(payload[start + _WORD.size : stop])
            if update.WhichOneof("change") is None:
                raise FailedPrecondition(
                    f"the journal {name} has an update from a newer release at offset {offset}. "
                    "Upgrade dataservice, or use another work directory"
                )
            state.apply(update)
            start = stop
    except (DecodeError, KeyError, struct.error) as error:
        raise _damaged(name, offset, f"an update cannot be applied ({error!r})") from None


def _damaged(name: str, offset: int, problem: str) -> DataLoss:
    return DataLoss(f"the journal {name} is damaged at offset {offset}: {problem}. {ADVICE}")
