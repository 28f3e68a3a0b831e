"""Names source records for people, and turns such names and paths of files back into records."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dataservice.dataset.plan.former_sources import added_records
from dataservice.dataset.plan.lineage import sources_of
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.tagged_stage import SourceRecord
from dataservice.dataset.primitives.failure import record_origin
from dataservice.dataset.steps.files import ReadIndexedFiles, StreamFiles
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.shards import ReadShards
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument, NotFound
from dataservice.redaction import redact

RECORDS_PER_SHARD = ~record_origin(1, 0)


@dataclass(frozen=True)
class Sample:
    """A record of a source. `Loader.samples` returns these, and `Loader.exclude` takes them.

    Examples:
        >>> loader = Dataset.mix({"web": Dataset.range(9), "books": Dataset.range(9)}).batch(2).distribute(executors=0)
        >>> loader.samples(3)[1]
        Sample(source='books', index=3, file=None, offset=None, shard=None)
        >>> loader.exclude(ds.Sample("books", 3))

    Attributes:
        source: The member's name in a `mix`, or its number in an unnamed mix, a `zip` or a `concatenate`. Nested names
            are joined by "/". It is "" in a pipeline with one source.
        index: The record's number in the source, from 0. In a streamed source, its number in its shard.
        file: The path or URL of the record's file, or None if the source has no files.
        offset: The record's number among the records of that file, from 0. None if that is not known.
        shard: The number of the record's shard in a streamed source, and None in an indexed source.
    """

    source: str
    index: int
    file: str | None = None
    offset: int | None = None
    shard: int | None = None


def source_name(plan: Plan, source: Step) -> str:
    names = []
    earlier = source
    for step in plan.steps_after(source):
        if isinstance(step, Mix):
            names.append(step.names[step.inputs.index(earlier)])
        elif len(step.inputs) > 1:
            names.append(str(step.inputs.index(earlier)))
        earlier = step
    return "/".join(reversed(names))


def named(plan: Plan, records: Iterable[SourceRecord]) -> list[Sample]:
    """Each record once, in the order in which they first come."""
    unique = list(dict.fromkeys(records))
    names = {number: source_name(plan, plan.steps[number]) for number in {number for number, _ in unique}}
    gaps = {number: added_records(plan.steps[number]) for number in names}
    samples = []
    for number, record in unique:
        sample = _sample(plan.steps[number], names[number], record)
        today = int(gaps[number].today(record))
        if sample.shard is None:
            samples.append(replace(sample, index=today))
        else:
            samples.append(replace(sample, shard=today // RECORDS_PER_SHARD))
    return samples


def _sample(source: Step, name: str, record: int) -> Sample:
    if isinstance(source, ReadShards):
        shard, index = divmod(record, RECORDS_PER_SHARD)
        file = _file_of_shard(source, shard)
        first = None if file is None else _first_of_shard(source, shard)
        return Sample(name, index, file, None if first is None else first + index, shard)
    if isinstance(source, ReadIndexedFiles):
        return Sample(name, record, source.code.path_of(record), record - _first_of_file(source.code, record))
    return Sample(name, record)


def _file_of_shard(source: ReadShards, shard: int) -> str | None:
    if isinstance(source, StreamFiles):
        return str(source.code.path_of(shard))
    given = source.code[0][shard] if type(source) is ReadShards else None
    return redact(os.fsdecode(given)) if isinstance(given, (str, os.PathLike)) else None


def _first_of_shard(source: ReadShards, shard: int) -> int | None:
    """How many records of the shard's file come before the shard."""
    if not isinstance(source, StreamFiles) or source.shards == source.files:
        return 0
    first: int | None = source.code.records_before(shard) if hasattr(source.code, "records_before") else None
    return first


def _first_of_file(reader: Any, position: int) -> int:
    """A reader's edges may also lie within files, such as between row groups."""
    edges = getattr(reader, "edges", None)
    if edges is None:
        return position
    path = reader.path_of(position)
    while True:
        first = int(edges[edges.searchsorted(position, "right") - 1])
        if not first or reader.path_of(first - 1) != path:
            return first
        position = first - 1


def _parts_of_files(source: Step) -> Iterator[tuple[str, range]]:
    """Runs of records, each with the file that holds it."""
    if isinstance(source, ReadShards):
        for shard in range(source.shards):
            if (file := _file_of_shard(source, shard)) is not None:
                yield file, range(shard * RECORDS_PER_SHARD, (shard + 1) * RECORDS_PER_SHARD)
    elif isinstance(source, ReadIndexedFiles):
        edges = getattr(source.code, "edges", None)
        listed = range(source.size + 1) if edges is None else edges.tolist()
        for records in filter(None, map(range, listed, listed[1:])):
            yield source.code.path_of(records.start), records


def records_of(plan: Plan, samples_or_files: Any) -> dict[Step, list[range]]:
    """By source, the records that `Loader.exclude` was given."""
    is_one = isinstance(samples_or_files, (Sample, str, os.PathLike)) or not isinstance(samples_or_files, Iterable)
    given = [samples_or_files] if is_one else list(samples_or_files)
    for one in given:
        if not isinstance(one, (Sample, str, os.PathLike)):
            raise TypeError(f"exclude takes what samples() returns, or paths of files, not {type(one).__name__}")
    sources = list(sources_of(plan.steps[-1]))
    by_name = {source_name(plan, source): source for source in sources}
    found = _records_of_files(sources, [os.fsdecode(one) for one in given if not isinstance(one, Sample)])
    for sample in (one for one in given if isinstance(one, Sample)):
        if sample.source not in by_name:
            raise NotFound(f"the pipeline has no source {sample.source!r}. Its sources are {list(by_name)!r:.300}")
        own = by_name[sample.source]
        record = _record_of(own, sample)
        for source in sources:
            if source is own or _is_same_data(source, own):
                found.setdefault(source, []).append(range(record, record + 1))
    return found


def _is_same_data(one: Step, other: Step) -> bool:
    """Whether a pipeline uses one dataset in these two places."""
    has_same_code = one.code is other.code or bool(getattr(one, "listing", None) and one.known_by_arguments)
    return type(one) is type(other) and has_same_code and one.arguments == other.arguments


def _record_of(source: Step, sample: Sample) -> int:
    if isinstance(source, ReadShards):
        exists = sample.shard in range(source.shards) and sample.index in range(RECORDS_PER_SHARD)
    else:
        exists = sample.shard is None and 0 <= sample.index < (source.length or RECORDS_PER_SHARD)
    if not exists:
        raise InvalidArgument(f"{sample} is not a record of {source.label}")
    record = (sample.shard or 0) * RECORDS_PER_SHARD + int(sample.index)
    here = _sample(source, sample.source, record)
    file = here.file
    if sample.file is not None and os.path.basename(sample.file) != os.path.basename(file or ""):
        raise InvalidArgument(f"{sample} comes from another list of files: here, that record is in {file}")
    if None not in (sample.offset, here.offset) and sample.offset != here.offset:
        raise InvalidArgument(f"{sample} comes from another list of files: here, its offset is {here.offset}")
    return record


def _records_of_files(sources: list[Step], paths: list[str]) -> dict[Step, list[range]]:
    spellings = {form: path for path in paths for form in (path, os.path.abspath(path), os.path.realpath(path))}
    missing = dict.fromkeys(paths)
    found: dict[Step, list[range]] = {}
    example = None
    for source in sources if paths else ():
        for file, records in _parts_of_files(source):
            example = file
            if file in spellings:
                missing.pop(spellings[file], None)
                found.setdefault(source, []).append(records)
    if missing:
        advice = "It reads no files" if example is None else f"Its files have paths such as {example!r}"
        raise NotFound(f"the pipeline reads no records from a file {redact(next(iter(missing)))!r}. {advice}")
    return found
