"""Reads files of tokens as sequences of one length, or as the sequences that Megatron's index names.

Building a dataset reads only headers. The place of a fixed-length sequence is arithmetic.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dataservice import arguments
from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import decoded, record_format, storage
from dataservice.sources.cache.byte_ranges import ByteRanges
from dataservice.sources.decoded import Decoded
from dataservice.sources.files import Files, listing
from dataservice.sources.formats import token_files
from dataservice.sources.formats.token_files import TokenFile
from dataservice.sources.former_listing import ListedAs
from dataservice.sources.parts import ShardedParts
from dataservice.sources.positions import are_consecutive, elements_per_read
from dataservice.sources.source_file import File

SHARD_BYTES = 16 << 20

_NAME = "from_tokens"
_MAX_LENGTH = record_format.MAX_RECORD_BYTES // 8
_PAGE_SEQUENCES = 1 << 14  # of a remote index, which is fetched in pages


def source(
    paths: Paths, sequence_length: int | None, overlap: int, dtype: DTypeLike | None, storage_options: StorageOptions
) -> Step:
    length = arguments.optional_integer("sequence_length", sequence_length, 1, _MAX_LENGTH)
    if length is None and overlap:
        raise InvalidArgument("overlap needs a sequence_length")
    overlap = arguments.integer("overlap", overlap, 0, (length or 1) - 1)
    given_dtype = None if dtype is None else np.dtype(dtype)
    if given_dtype is not None and given_dtype.kind not in "iu":
        raise InvalidArgument(f"dtype must be an integer type, such as 'uint16', and not {given_dtype}")
    files, parts = token_files.find(paths, given_dtype, storage_options)
    reader = IndexedSequences(files, parts) if length is None else FixedSequences(files, parts, length, overlap)
    digest = listing(list(files), length, overlap, [part.dtype.str for part in parts])
    files.listed_as = _TokensListedAs(parts, length, overlap)
    return steps.indexed(_NAME, reader, len(parts), digest)


class _TokensListedAs(ListedAs):
    """The .idx files are listed after all files of tokens."""

    def __init__(self, parts: list[TokenFile], *options: Any) -> None:
        super().__init__(*options)
        self._parts = parts

    def count(self, files: Sequence[File]) -> int:
        return len(self._parts)

    def listings(self, files: Sequence[File], kept: list[int]) -> Iterator[str]:
        parts = [self._parts[number] for number in kept]
        indexes = [part.index_file for part in parts if part.index_file is not None]
        yield listing([files[number] for number in kept + indexes], *self.options, [part.dtype.str for part in parts])


class _Sequences(ShardedParts):
    """A part is a file of tokens."""

    def __init__(self, files: Files, parts: list[TokenFile], counts: list[int]) -> None:
        self._token_files = parts
        sizes = [max(1, part.tokens * part.dtype.itemsize) for part in parts]
        shard_rows = [max(1, SHARD_BYTES * count // size) for count, size in zip(counts, sizes, strict=True)]
        super().__init__(files, counts, shard_rows)

    def spans(self, part: TokenFile, rows: Positions) -> tuple[Positions, Positions]:
        """The start and the stop of each sequence, in bytes. Both are -1 where the index is damaged."""
        raise NotImplementedError

    def name_of(self, part: int) -> str:
        return self.files[self._token_files[part].data].name

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        numbers, rows = self.locate(positions)
        for number, places in routing.groups(numbers):
            part = self._token_files[number]
            yield ByteRanges(part.data, *self.spans(part, rows[places]))

    def read_rows(self, part: int, rows: Positions) -> Iterator[Any]:
        tokens = self._token_files[part]
        native = tokens.dtype.newbyteorder("=")
        starts, stops = self.spans(tokens, rows)
        elements: list[Any] = []
        with storage.open_file(self.files[tokens.data], self.files) as stored:
            for row, start, stop in zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=True):
                if start < 0:
                    damage = DataLoss(f"the index of {stored.file.name} is damaged at sequence {row}")
                    elements.append(Failure(damage, ""))
                else:
                    elements.append(np.frombuffer(stored.read(start, stop - start), tokens.dtype).astype(native))
        return iter(elements)


class FixedSequences(_Sequences):
    def __init__(self, files: Files, parts: list[TokenFile], length: int, overlap: int) -> None:
        self._length = length
        self._stride = length - overlap
        counts = [max(0, (part.tokens - overlap) // self._stride) for part in parts]
        longest = max(part.tokens for part in parts)
        if 0 < longest < length:
            raise InvalidArgument(f"sequence_length is {length:,}, and the longest file has only {longest:,} tokens")
        super().__init__(files, parts, counts)
        self._group = elements_per_read(1, length * parts[0].dtype.itemsize)

    def spans(self, part: TokenFile, rows: Positions) -> tuple[Positions, Positions]:
        starts = part.offset + rows * (self._stride * part.dtype.itemsize)
        return starts, starts + self._length * part.dtype.itemsize


class IndexedSequences(_Sequences):
    def __init__(self, files: Files, parts: list[TokenFile]) -> None:
        for part in parts:
            if part.index_file is None:
                raise InvalidArgument(
                    f"{files[part.data].name} has no .idx file that divides its tokens into sequences. "
                    "Give their length, as in sequence_length=2048"
                )
        super().__init__(files, parts, [part.sequences for part in parts])

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        numbers, rows = self.locate(positions)
        pages = np.unique(np.stack([numbers, rows // _PAGE_SEQUENCES], axis=1), axis=0).tolist()
        decoded.load_together(self._page(self._token_files[number], page) for number, page in pages)
        return super().byte_ranges(positions)

    def spans(self, part: TokenFile, rows: Positions) -> tuple[Positions, Positions]:
        assert part.index_file is not None
        index = self.files[part.index_file]
        first = int(rows[0])
        runs = [range(first, first + len(rows))] if are_consecutive(rows) else [range(n, n + 1) for n in rows.tolist()]
        if index.remote:
            spans = [span for run in runs for span in self._spans_in_pages(part, run)]
        else:
            with storage.open_file(index, self.files) as stored:
                spans = [_checked_spans(stored, part, run) for run in runs]
        starts, stops = np.concatenate(spans).T
        return starts, stops

    def _spans_in_pages(self, part: TokenFile, run: range) -> Iterator[NDArray[np.int64]]:
        for page in range(run.start // _PAGE_SEQUENCES, (run.stop - 1) // _PAGE_SEQUENCES + 1):
            first = max(run.start - page * _PAGE_SEQUENCES, 0)
            stop = min(run.stop - page * _PAGE_SEQUENCES, _PAGE_SEQUENCES)
            yield np.frombuffer(self._page(part, page).read(16 * first, 16 * (stop - first)), np.int64).reshape(-1, 2)

    def _page(self, part: TokenFile, page: int) -> Decoded:
        assert part.index_file is not None
        index = self.files[part.index_file]
        rows = range(page * _PAGE_SEQUENCES, min((page + 1) * _PAGE_SEQUENCES, part.sequences))

        def make() -> bytes:
            with storage.open_file(index, self.files) as stored:
                return _checked_spans(stored, part, rows).tobytes()

        return Decoded(f"token spans 1 {rows.start} {rows.stop} {self.files.identity(index)}", make)


def _checked_spans(index: storage.Bytes, part: TokenFile, rows: range) -> NDArray[np.int64]:
    """The index has no checksum, but each sequence must end where the next one starts."""
    size = part.tokens * part.dtype.itemsize
    with_next = range(rows.start, min(rows.stop + 1, part.sequences))
    offsets, lengths = token_files.places(index, part.sequences, with_next).T
    spans = np.empty((len(rows), 2), np.int64)
    spans[:, 0] = offsets[: len(rows)]
    spans[:, 1] = np.append(offsets, size)[1 : len(rows) + 1]
    sizes = lengths[: len(rows)] * part.dtype.itemsize
    is_sound = (spans[:, 0] >= 0) & (spans[:, 1] <= size) & (spans[:, 0] + sizes == spans[:, 1])
    is_sound &= (sizes >= 0) & (sizes <= record_format.MAX_RECORD_BYTES)
    spans[~is_sound] = -1
    return spans
