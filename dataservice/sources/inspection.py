"""Looks into a few of a source's files when the dataset is built, for `Format.inspect`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from dataservice.errors import DataLoss
from dataservice.sources import compression, record_format, storage
from dataservice.sources.files import Files
from dataservice.sources.seekable import Bytes
from dataservice.sources.source_file import File, in_threads

LOCAL_FILES = 16
REMOTE_FILES = 4

_FETCHED_AHEAD_BLOCKS = 3

_Finding = TypeVar("_Finding")


def look_at_some(files: Files, look: Callable[[File], _Finding], remote_files: int = REMOTE_FILES) -> list[_Finding]:
    """What `look` finds in the first file, the last, and some at even steps between them.

    A file in which it meets damage is left out. The damage is reported when the file is read.
    """
    count = min(len(files), remote_files if files.remote else LOCAL_FILES)
    chosen = [files[number] for number in np.linspace(0, len(files) - 1, count).round().astype(int).tolist()]

    def findings(file: File) -> list[_Finding]:
        with contextlib.suppress(DataLoss):
            return [look(file)]
        return []

    found = in_threads(findings, chosen) if files.remote else map(findings, chosen)
    return [finding for some in found for finding in some]


class Opened(NamedTuple):
    contents: storage.Window
    """Unpacked, from the start."""
    stored: Bytes
    is_compressed: bool


@contextlib.contextmanager
def opened(kind: record_format.Format, file: File, files: Files) -> Iterator[Opened]:
    """Of a remote file, little more is fetched than is read."""
    with storage.open_file(file, files) as stored:
        on_demand = storage.Unannounced(stored, _FETCHED_AHEAD_BLOCKS * stored.chunk_bytes)
        chunks = compression.contents(on_demand, kind.is_plain, kind.usual_name)
        codec = compression.codec_of(on_demand.read(0, on_demand.chunk_bytes), kind.is_plain)
        yield Opened(storage.Window(chunks, record_format.MAX_RECORD_BYTES), stored, codec is not None)
