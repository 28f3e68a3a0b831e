"""The steps that read files. Their readers are in `code`, so a plan needs none of the readers' libraries."""

import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from dataservice.dataset.primitives.addresses import Address, Positions
from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.primitives.failure import MAX_SHARDS, Failure, name_samples, record_origin
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.indexed_sources import FromSequence, Source
from dataservice.dataset.steps.shard_forecast import ShardForecast
from dataservice.dataset.steps.shards import Interleave, ReadShards
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataServiceError, InvalidArgument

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
    def check_fresh(self) -> None: ...
    def first_newer_than(self, time_ns: int) -> str | None: ...


class ShardWindow(NamedTuple):
    """Where a `shuffle(shards=n)` stands."""

    shards: list[int]
    """Those whose records are being mixed."""
    following: list[int]
    """Some of the later ones, in the order of their use."""
    is_past_middle: bool
    positions: Callable[[], Positions]
    """Gives the source's positions that are about to be read."""


class IndexedReader(Protocol):
    """Yields a Failure in a damaged record's place. What it raises may not happen again, so is never skipped.

    A reader that fetches ahead also has the members of `sources.cache.planner.Planned`.
    """

    size: int

    @property
    def files(self) -> ListedFiles: ...

    @property
    def edges(self) -> Positions | None:
        """Each file's first position, and the end of the last. None where a file is one record."""

    def read(self, positions: Positions) -> Iterator[Any]: ...
    def path_of(self, position: int) -> str: ...


class StreamReader(Protocol):
    """Fails as an IndexedReader does. A reader may also have these members:

    - `indexed()` gives an IndexedReader of the same elements, or None. `can_be_indexed` is false if that is known to
      give None. `is_cheap_to_index()` says whether `len()` may call it, and is needed unless the headers tell the size.
    - `unpacked()` does the same for `shuffle(shards=n)`, also for compressed files.
    - `read_from(shard, first)` is `read` without the first records, or gives None.
    - `records_before(shard)` counts those of the shard's file in earlier shards, or gives None.
    - `expect_shards(shards, open_shards)` hears which shards this machine will open next.
    """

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
    rows: int = 1
    """How many samples one element holds."""

    known_by_arguments = True
    added_later = ("rows",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.rows

    @property
    def table(self) -> Table | BulkTable | None:
        return getattr(self.code, "table", None)

    @property
    def may_fetch_ahead(self) -> bool:
        return bool(getattr(self.code, "may_fetch_ahead", False))

    @property
    def fetches_ahead(self) -> bool:
        """Whether `expect` has anything to do at present."""
        return bool(getattr(self.code, "fetches_ahead", False))

    def expect(self, positions: Positions, scope: Scope, is_due: bool) -> None:
        if len(positions) and self.fetches_ahead:
            self.code.expect(positions, is_due)

    def check_fresh(self) -> None:
        if self.code is not None:
            self.code.files.check_fresh()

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
    may_get_index: bool = False
    """Later stages then have the seeds that they would have after the same files with an index."""

    known_by_arguments = True
    unsigned = added_later = ("may_get_index",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.rows
        self.forecast: ShardForecast | None = None

    def check_fresh(self) -> None:
        if self.code is not None:
            self.code.files.check_fresh()

    def note_opening(self, address: Address) -> None:
        if self.forecast is not None and hasattr(self.code, "expect_shards") and self.code.files.remote:
            self.code.expect_shards(*self.forecast.after(address))

    def records_from(self, number: int, first: int) -> Iterator[Any] | None:
        try:
            records = self.code.read_from(number, first) if hasattr(self.code, "read_from") else None
        except DataServiceError:  # a read from the start reports it in its proper place
            return None
        return records and self._observed(lambda _: self._placed(records, number, first), number)

    @property
    def label(self) -> str:
        shards = f" in {self.shards:,} shards" if self.shards != self.files else ""
        return f"{self.name}({_count_files(self.files)}{shards}, streamed: shuffle(n) mixes shards and n elements)"

    @property
    def has_code(self) -> bool:
        """Shards are never read in the client, and these readers need no seeds and reuse no buffers."""
        return False

    def _records(self, number: int) -> Iterator[Any]:
        def records() -> Iterator[Any]:
            yield from self.code.read(number)

        return self._placed(records(), number, 0)

    def _placed(self, records: Iterator[Any], number: int, first: int) -> Iterator[Any]:
        try:
            for count, record in enumerate(records, first):
                if type(record) is Failure:
                    record.place = f"in {self.name}, at {name_samples([record_origin(number, count)])}"
                yield record
        except Exception as error:
            yield from _forever(error, self.name)


@dataclass(eq=False, kw_only=True, repr=False)
class InterleaveFiles(Interleave):
    size: int | None
    """The number of elements, if the files' headers tell it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.stream, StreamFiles):
            self.stream.forecast = ShardForecast(functools.partial(self._shards, 0, self.shards), self.width)

    @property
    def stream(self) -> StreamFiles:
        return cast(StreamFiles, self.input.input)

    @property
    def reader(self) -> Any:
        return self.stream.code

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
        if self.shards == 1:
            return "from_huggingface(streamed: shuffle(n) mixes n elements)"
        return f"from_huggingface({self.shards:,} shards, streamed: shuffle(n) mixes shards and n elements)"


def reads_huggingface_shards(step: Step) -> bool:
    """Whether it interleaves the shards of a Hugging Face stream, which was one shard in sequence version 1."""
    return type(step) is Interleave and step.shards > 1 and isinstance(step.input.input, StreamHuggingFace)


def as_one_huggingface_shard(step: Step) -> Step:
    """What a step that `reads_huggingface_shards` was in sequence version 1."""
    stream = step.input.input
    assert isinstance(step, Interleave)
    assert isinstance(stream, StreamHuggingFace)
    code = stream.code and ([stream.code[1].dataset], iter)
    boundary = replace(step.input, inputs=(replace(stream, code=code, shards=1),))
    return replace(step, inputs=(boundary,), shards=1)


def may_get_index(reader: Any) -> bool:
    return hasattr(reader, "indexed") and getattr(reader, "can_be_indexed", True)


def indexed(name: str, reader: IndexedReader, files: int, listing: str, rows: int = 1) -> Step:
    return ReadIndexedFiles(code=reader, size=reader.size, name=name, files=files, listing=listing, rows=rows)


def streamed(name: str, reader: StreamReader, files: int, listing: str, size: int | None = None, rows: int = 1) -> Step:
    if reader.shards > MAX_SHARDS:
        raise InvalidArgument(f"{name} found {reader.shards:,} shards, and the limit is {MAX_SHARDS:,}. Merge them")
    stream = StreamFiles(code=reader, shards=reader.shards, name=name, files=files, listing=listing, rows=rows)
    stream.may_get_index = may_get_index(reader)
    return InterleaveFiles(inputs=(Boundary(inputs=(stream,)),), shards=reader.shards, lanes=None, size=size)
