"""The steps that read files. Their readers are in `code`, so a plan needs none of the readers' libraries."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import MAX_SHARDS, Failure, name_samples, record_origin
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.indexed_sources import FromSequence, Source
from dataservice.dataset.steps.shards import Interleave, ReadShards
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument

_ORIGINS_PER_SHARD = record_origin(0, 0) - record_origin(1, 0)

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
StorageOptions: TypeAlias = Mapping[str, Any] | None


class ListedFile(Protocol):
    """A file as it was when the dataset was built."""

    @property
    def path(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def version(self) -> int: ...
    @property
    def remote(self) -> bool: ...


class ListedFiles(Protocol):
    def __iter__(self) -> Iterator[ListedFile]: ...
    def first_newer_than(self, time_ns: int) -> str | None: ...


class ShardWindow(NamedTuple):
    """Where a `shuffle(shards=n)` stands."""

    shards: list[int]
    """Those whose records are being mixed."""
    following: list[int]
    """Some of the later ones, in the order of their use."""
    is_past_middle: bool
    positions: Positions
    """The source's positions that are about to be read."""


class IndexedReader(Protocol):
    """Yields a Failure in a damaged record's place. What it raises may not happen again, so is never skipped."""

    size: int

    @property
    def files(self) -> ListedFiles: ...

    @property
    def edges(self) -> Positions | None:
        """Each file's first position, and the end of the last. None where a file is one record."""

    def read(self, positions: Positions) -> Iterator[Any]: ...
    def path_of(self, position: int) -> str: ...


class StreamReader(Protocol):
    """Fails as an IndexedReader does."""

    shards: int

    @property
    def files(self) -> ListedFiles: ...

    def read(self, shard: int) -> Generator[Any, None, None]: ...
    def path_of(self, shard: int) -> str: ...


class _NamedSample(int):
    """A source index that shows its file in a message."""

    name: str

    def __new__(cls, number: int, name: str) -> "_NamedSample":
        sample = super().__new__(cls, number)
        sample.name = name
        return sample

    def __str__(self) -> str:
        return self.name


def _count_files(count: int) -> str:
    return f"{count:,} file{'s' if count != 1 else ''}"


def _forever(error: Exception, name: str) -> Iterator[Failure]:
    """An error that `ignore_errors` may not skip, at every place that is still to be read."""
    return itertools.repeat(Failure(error, f"in {name}", final=True))


@dataclass(eq=False, kw_only=True, repr=False)
class ReadIndexedFiles(Source):
    """`code` is an IndexedReader."""

    name: str
    files: int
    listing: str

    known_by_arguments = True

    @property
    def label(self) -> str:
        return f"{self.name}({_count_files(self.files)}, indexed: shuffle() mixes all {self.size:,} elements)"

    @property
    def has_code(self) -> bool:
        return True

    @property
    def may_draw(self) -> bool:
        return False

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        taken = 0
        try:
            for element in self.code.read(positions):
                if type(element) is Failure:
                    element.place = f"in {self.name}, at sample {positions[taken]}"
                yield element
                taken += 1
        except Exception as error:
            yield from itertools.islice(_forever(error, self.name), len(positions) - taken)

    def samples(self, positions: Positions, scope: Scope) -> list[int]:
        if self.code is None:
            return super().samples(positions, scope)
        return [_NamedSample(index, f"{index} from {self.code.path_of(index)}") for index in positions.tolist()]


@dataclass(eq=False, kw_only=True, repr=False)
class StreamFiles(ReadShards):
    """`code` is a StreamReader."""

    files: int
    listing: str = ""
    rows: int = 1
    """How many samples one record holds."""

    known_by_arguments = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.rows

    @property
    def label(self) -> str:
        shards = f" in {self.shards:,} shards" if self.shards != self.files else ""
        return f"{self.name}({_count_files(self.files)}{shards}, streamed: shuffle(n) mixes shards and n elements)"

    @property
    def has_code(self) -> bool:
        """Shards are never read in the client, and these readers need no seeds and reuse no buffers."""
        return False

    def _records(self, number: int) -> Iterator[Any]:
        try:
            for count, record in enumerate(self.code.read(number)):
                if type(record) is Failure:
                    record.place = f"in {self.name}, at {name_samples([record_origin(number, count)])}"
                yield record
        except Exception as error:
            yield from _forever(error, self.name)


@dataclass(eq=False, kw_only=True, repr=False)
class InterleaveFiles(Interleave):
    size: int | None
    """The number of elements, if the files' headers tell it."""

    def _measure(self) -> Any:
        return self.size

    def samples(self, positions: Positions, scope: Scope) -> list[int]:
        origins = super().samples(positions, scope)
        reader = self.input.input.code
        if reader is None:
            return origins
        places = [divmod(~origin, _ORIGINS_PER_SHARD) for origin in origins if origin < 0]
        return [
            _NamedSample(shard * _ORIGINS_PER_SHARD + record, f"{record} of shard {shard} from {reader.path_of(shard)}")
            for shard, record in places
        ]


@dataclass(eq=False, kw_only=True, repr=False)
class FromHuggingFace(FromSequence):
    listing: str

    known_by_arguments = True

    @property
    def label(self) -> str:
        return f"from_huggingface(indexed: shuffle() mixes all {self.size:,} elements)"


@dataclass(eq=False, kw_only=True, repr=False)
class StreamHuggingFace(ReadShards):
    listing: str = ""

    @property
    def label(self) -> str:
        return "from_huggingface(streamed: shuffle(n) mixes n elements)"


def indexed(name: str, reader: IndexedReader, files: int, listing: str) -> Step:
    return ReadIndexedFiles(code=reader, size=reader.size, name=name, files=files, listing=listing)


def streamed(name: str, reader: StreamReader, files: int, listing: str, size: int | None = None, rows: int = 1) -> Step:
    if reader.shards > MAX_SHARDS:
        raise InvalidArgument(f"{name} found {reader.shards:,} shards, and the limit is {MAX_SHARDS:,}. Merge them")
    stream = StreamFiles(code=reader, shards=reader.shards, name=name, files=files, listing=listing, rows=rows)
    return InterleaveFiles(inputs=(Boundary(inputs=(stream,)),), shards=reader.shards, lanes=None, size=size)
