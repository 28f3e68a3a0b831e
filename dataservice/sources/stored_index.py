"""The indexes that `dataservice index` stores for all machines: beside the data, or in the folder DATASERVICE_INDEX.

An index that is absent, damaged or of another version of its file is passed over.
"""

import contextlib
import hashlib
import os
import struct

import numpy as np

from dataservice import atomic_file
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.sources import index_cache, remote
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.source_file import File

VERSION = 1
VARIABLE = "DATASERVICE_INDEX"

_MAGIC = b"DSSHARE\0"
_HEADER = struct.Struct("<8sII4q")  # magic, version, checksum, count, and the file's size, version and ends
_ROW_BYTES = 24


def _place(file: File, cutting: str, folder: str | None) -> str | None:
    """None where a URL's query holds for that file alone."""
    parent, _, name = file.path.rpartition("/")
    if folder:
        return f"{folder.rstrip('/')}/{_digest(cutting, file.name)}.dsindex"
    if file.path != file.name:
        return None
    return f"{parent}/.{_digest(cutting, name)}.dsindex"


def _digest(cutting: str, name: str) -> str:
    return hashlib.sha256(os.fsencode(f"{VERSION}\0{cutting}\0{name}")).hexdigest()[:32]


def _read(place: str, files: Files) -> bytes | None:
    if "://" in place:
        return remote.read_small(place, _options_for(place, files))
    with contextlib.suppress(OSError), open(place, "rb") as stored:
        return stored.read()
    return None


def _options_for(place: str, files: Files) -> dict[str, object] | None:
    """The source's options are for its own driver."""
    return files.storage_options if place.partition("://")[0] == files[0].path.partition("://")[0] else None


def load(file: File, files: Files, cutting: str) -> Spans | None:
    place = _place(file, cutting, os.environ.get(VARIABLE))
    data = _read(place, files) if place and file.version else None
    if data is None or len(data) < _HEADER.size:
        return None
    magic, version, checksum, count, *stamp = _HEADER.unpack_from(data)
    expected = (_MAGIC, VERSION, file.size, file.version, file.ends, _HEADER.size + count * _ROW_BYTES)
    if (magic, version, *stamp, len(data)) != expected:
        return None
    spans = np.frombuffer(data, "<i8", offset=_HEADER.size).reshape(count, 3).copy()
    return spans if index_cache.checksum(spans) == checksum else None


def store(file: File, files: Files, cutting: str, spans: Spans, folder: str | None) -> None:
    place = _place(file, cutting, folder)
    if place is None:
        raise InvalidArgument(f"{file.name} has a signed URL, so no index can be stored beside it. Pass --to FOLDER")
    if not file.version:
        raise FailedPrecondition(f"the store tells no version of {file.name}, so a stored index could become stale")
    header = _HEADER.pack(_MAGIC, VERSION, index_cache.checksum(spans), len(spans), file.size, file.version, file.ends)
    data = header + np.ascontiguousarray(spans, "<i8").tobytes()
    if place.startswith(("http://", "https://")):
        raise InvalidArgument(f"no index can be written to the web server of {file.name}. Pass --to FOLDER")
    if "://" in place:
        remote.write(place, data, _options_for(place, files))
        return
    try:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        draft = f"{os.path.dirname(place)}/.{os.urandom(16).hex()}{atomic_file.DRAFT_SUFFIX}"
        with atomic_file.writing(place, draft=draft) as stored:
            stored.write(data)
    except OSError as error:
        raise FailedPrecondition(f"{place} cannot be written ({error.strerror}). Pass --to FOLDER") from None
