"""Gives a stream of files an index, for the calls that need one: `shuffle()`, `len()` and `dataset[i]`.

Remote files and Parquet start as streams, because a stream needs no pass over the data. The same files with an index
give the same elements in the same order, so the steps after them are simply built again on the indexed source.
"""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dataservice.dataset.snapshot.staged import StagedSnapshot, StoredBoundary
from dataservice.dataset.steps import files
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.file_order import InterleaveIndexedFiles
from dataservice.dataset.steps.files import InterleaveFiles
from dataservice.dataset.steps.index import DeclareLength
from dataservice.dataset.steps.indexed_sources import Range
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step, known_length
from dataservice.errors import InvalidArgument

_LARGE = 1 << 40
_MOST_COUNTED = 1 << 16

_sources: "weakref.WeakKeyDictionary[Any, dict[str, Step | None]]" = weakref.WeakKeyDictionary()
"""By a stream's reader and the name of its method: the indexed source that the method made."""


class _NoIndex(Exception):
    pass


def with_index(step: Step, *, may_unpack: bool = False) -> Step | None:
    """The same elements, by index. None if they cannot have one. With `may_unpack`, compressed files can."""
    if step.indexed:
        return step
    method = "unpacked" if may_unpack else "indexed"
    if not _can_be_rebuilt(step, may_unpack, through_stages=False):
        return None
    with contextlib.suppress(_NoIndex):
        return _rebuilt(step, lambda stream: _indexed_source(stream, method))
    return None


def length_of(step: Step) -> int:
    """For `len()`. Python calls that by itself, as in `list(dataset)`, so it reads no more than it must."""
    if step.length is not None or not _can_be_rebuilt(step, may_unpack=False, through_stages=True):
        return known_length(step.length)
    streams = list(_streams(step))
    cut = _length_of_cut(step, streams)
    if cut is not None:
        return cut
    for stream in streams:
        if "indexed" not in _sources.get(stream.reader, {}) and not stream.reader.is_cheap_to_index():
            raise TypeError(
                f"the length of {stream.stream.name}() is known only after a pass over its files, and they do not fit "
                "the cache. Run `dataservice index` on them once, or declare the length: with_options(length=n)"
            )
    with contextlib.suppress(_NoIndex):
        return known_length(_rebuilt(step, lambda stream: _indexed_source(stream, "indexed")).length)
    return known_length(None)


def _length_of_cut(step: Step, streams: list[InterleaveFiles]) -> int | None:
    """The length if a `take` decides it, which the first few records of each stream can show."""

    def length_with(size: int) -> int | None:
        return _rebuilt(step, lambda stream: Range(size=size if stream.size is None else stream.size), False).length

    try:
        longest = length_with(_LARGE)
    except InvalidArgument:  # a `repeat` of that many
        return None
    sizes = (1 << power for power in range(_MOST_COUNTED.bit_length()))
    enough = next((size for size in sizes if length_with(size) == longest), None)
    if enough is not None and all(one.size is not None or _has_records(one.reader, enough) for one in streams):
        return longest
    return None


def _has_records(reader: Any, count: int) -> bool:
    for shard in range(reader.shards):
        with contextlib.closing(reader.read(shard)) as records:
            count -= sum(1 for _ in itertools.islice(records, count))
        if not count:
            return True
    return False


def _streams(step: Step) -> Iterator[InterleaveFiles]:
    if isinstance(step, InterleaveFiles):
        yield step
    elif not step.indexed:
        for source in step.inputs:
            yield from _streams(source)


def _can_be_rebuilt(step: Step, may_unpack: bool, through_stages: bool) -> bool:
    if step.indexed:
        return True
    if type(step) is InterleaveFiles:
        return files.may_get_index(step.reader) or (may_unpack and hasattr(step.reader, "unpacked"))
    if isinstance(step, (Interleave, StagedSnapshot, StoredBoundary)) or not step.keeps_count:
        return False
    if isinstance(step, Boundary) and not through_stages:
        return False
    return all(_can_be_rebuilt(source, may_unpack, through_stages) for source in step.inputs)


def _rebuilt(step: Step, source_for: Callable[[InterleaveFiles], Step], checks_length: bool = True) -> Step:
    if step.indexed:
        return step
    if isinstance(step, InterleaveFiles):
        return source_for(step)
    inputs = tuple(_rebuilt(source, source_for, checks_length) for source in step.inputs)
    if not isinstance(step, DeclareLength):
        return dataclasses.replace(step, inputs=inputs)
    if checks_length and inputs[0].length != step.declared:
        raise InvalidArgument(f"length={step.declared}, but this dataset has {inputs[0].length} elements. Leave it out")
    return inputs[0]


def _indexed_source(stream: InterleaveFiles, method: str) -> Step:
    made = _sources.setdefault(stream.reader, {})
    method = method if hasattr(stream.reader, method) and not made.get("indexed") else "indexed"
    if method not in made:
        reader = getattr(stream.reader, method)()
        about = stream.stream
        made[method] = reader and files.indexed(about.name, reader, about.files, about.listing, about.rows)
    source = made[method]
    if source is None:
        raise _NoIndex
    edges = source.code.edges
    if not stream.shuffled or len(edges) <= 2:
        return source
    order: dict[str, Any] = {"seed": stream.seed, "reshuffle": stream.reshuffle}
    return InterleaveIndexedFiles(inputs=(source,), code=edges, files=len(edges) - 1, **order)
