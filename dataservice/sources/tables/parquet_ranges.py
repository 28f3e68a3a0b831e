"""Fetches only the chosen columns of a remote Parquet file, in few requests that run at once.

The wanted bytes of a file are cut into *pieces*, each of which is one request and one entry of the host cache. The cut
depends only on the footer and the columns, so that all processes of a machine share the entries.
"""

import bisect
import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from dataservice.sources.cache import blocks
from dataservice.sources.cache.blocks import RemoteBlocks
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.seekable import Bytes

Span: TypeAlias = tuple[int, int]
"""A start and a stop in a file."""

_PIECE_BYTES = 4 << 20
_MAX_GAP_BYTES = 1024  # some writers put a column's metadata between its pages and the next column's


def span_of(chunk: Any) -> Span:
    """Where a column of a row group lies. Some writers give 0 for a dictionary that there is not."""
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < (chunk.dictionary_page_offset or 0) < (start or 2**63):
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def cut_into_pieces(spans: Iterable[Span], end: int) -> list[Span]:
    """Joins neighbours and divides long spans. Nothing from `end` on is included."""
    pieces: list[Span] = []
    for start, stop in sorted(spans):
        for first in range(max(start, 0), min(stop, end), _PIECE_BYTES):
            last = min(first + _PIECE_BYTES, stop, end)
            if pieces and first - pieces[-1][1] <= _MAX_GAP_BYTES and last - pieces[-1][0] <= _PIECE_BYTES:
                pieces[-1] = (pieces[-1][0], max(last, pieces[-1][1]))
            else:
                pieces.append((first, last))
    return pieces


def covering(pieces: Sequence[Span], spans: Iterable[Span]) -> list[Span]:
    """Those of the sorted pieces that hold a byte of these spans."""
    numbers: set[int] = set()
    for start, stop in spans:
        first = bisect.bisect_right(pieces, start, key=lambda piece: piece[1])
        numbers.update(range(first, bisect.bisect_left(pieces, stop, key=lambda piece: piece[0])))
    return [pieces[number] for number in sorted(numbers)]


def is_fetched_whole(remote: RemoteBlocks) -> bool:
    """A small file is, and so is one whose server ignores ranges. Another process may have found that out."""
    size = remote.file.size
    if size <= blocks.BLOCK_BYTES or remote.remote.takes_ranges is False:
        return True
    return all(not remote.absent([number]) for number in blocks.blocks_of(0, size))


def begin(remote: RemoteBlocks, piece: Span, is_kept: bool, is_urgent: bool) -> Task[memoryview]:
    """Begins to fetch a piece, unless the cache has it. With `is_kept`, the cache then does."""
    return Task(functools.partial(_fetch, remote, piece, is_kept), is_urgent)


def _fetch(remote: RemoteBlocks, piece: Span, is_kept: bool) -> memoryview:
    key = f"range {piece[0]} {piece[1]} {remote.identity}"
    if is_kept:
        return remote.cache.get(key, lambda: remote.exactly(*piece)[0])
    return remote.cache.map(remote.cache.entry(key)) or memoryview(remote.exactly(*piece)[0])


class FetchedBytes:
    """Reads from the parts of a file that are at hand, by their starts, and any other bytes from `rest`."""

    def __init__(self, parts: dict[int, memoryview], rest: Bytes) -> None:
        self._starts = sorted(parts)
        self._parts = parts
        self._rest = rest

    def read(self, offset: int, size: int) -> bytes:
        found: list[bytes | memoryview] = []
        stop = offset + size
        while offset < stop:
            index = bisect.bisect_right(self._starts, offset) - 1
            start = self._starts[index] if index >= 0 else None
            if start is None or offset >= start + len(self._parts[start]):
                found.append(self._rest.read(offset, stop - offset))
                break
            found.append(self._parts[start][offset - start : stop - start])
            offset += len(found[-1])
        return b"".join(found)
