"""WebDataset shards: tar files in which consecutive members with one key make a sample."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument
from dataservice.sources import inspection, record_format, records, tar
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.source_file import File
from dataservice.sources.storage import Bytes, Window

KEY = "__key__"

_SAMPLE_MEMBER = re.compile(r"(?!__[^/]*__/)((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)

_REMEMBERED_KEYS = 200_000
"""Of each file. If its members are out of order, that shows among so many samples."""
_ALIKE_SAMPLES = 4
"""So many samples in a row with the same two or more fields show that a file is in order."""
_INSPECTED_LOCAL_BYTES = 128 << 20
_INSPECTED_REMOTE_BYTES = 32 << 20
_INSPECTED_REMOTE_UNIFORM_BYTES = 2 << 20
"""While all samples have the same one field. That is common in sound files, whose first batch should not wait."""


def source(paths: Paths, storage_options: StorageOptions) -> Step:
    return records.source(WebDataset(checks_order=True), paths, storage_options)


@dataclass
class WebDataset(record_format.Format):
    checks_order: bool = False
    """False only in a reader that was stored before the order of members was checked."""

    name = "from_webdataset"
    usual_name = r"\.(tar|tgz|tzst|txz|tbz2?)(\.|-|$)"

    def is_plain(self, head: bytes) -> bool:
        return tar.size_in(head[: tar.BLOCK]) is not None

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return _Parser(name, self.checks_order)

    def listed_options(self) -> dict[str, Any]:
        return {}

    def inspect(self, files: Files) -> str:
        """A stream would deliver the first part of a sample before it met the second, so this looks ahead."""
        budget = _INSPECTED_REMOTE_BYTES if files.remote else _INSPECTED_LOCAL_BYTES

        def check_start(file: File) -> None:
            nonlocal budget
            if budget > 0:
                uniform_limit = _INSPECTED_REMOTE_UNIFORM_BYTES if files.remote else budget
                with inspection.opened(self, file, files) as opened:
                    budget -= _check_first_samples(opened.contents, file.name, budget, uniform_limit)

        inspection.look_at_some(files, check_start, remote_files=1)
        return ""


def _key_and_field(member: tar.Member) -> tuple[str, str] | None:
    """None for a member of no sample: a folder, a hidden file, metadata, or a name without a dot."""
    found = None if member.kind == tar.OTHER else _SAMPLE_MEMBER.fullmatch(member.name)
    return None if found is None else (found[1], found[2].lower())


@dataclass
class _Run:
    """The members of one sample, or a damaged stretch, whose key is None."""

    key: str | None
    start: int
    stop: int
    fields: set[str] = field(default_factory=set)

    @property
    def span(self) -> Spans:
        return np.array([[self.start, self.stop, 0]], np.int64)


def _runs(data: Bytes) -> Iterator[tuple[_Run, bool]]:
    """Each run, and whether a damaged one follows."""
    run = None
    for member in tar.members(data.read):
        key, name = _key_and_field(member) or (None, "")
        if key is None and member.kind != tar.DAMAGE:
            continue
        if run is None or key != run.key:
            if run is not None:
                yield run, key is None
            run = _Run(key, member.start, member.stop)
        run.stop = member.stop
        run.fields.add(name)
    if run is not None:
        yield run, False


class _OrderCheck:
    """Raises when the members of a sample turn out to lie apart.

    A key that comes again with a field that it had before starts another sample, as in archives that were joined.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._fields: dict[str, tuple[str, ...]] = {}

    def note(self, run: _Run) -> None:
        if run.key is None:
            return
        earlier = self._fields.get(run.key)
        if earlier is not None and run.fields.isdisjoint(earlier):
            raise InvalidArgument(
                f"{self._name}, offset {run.start}: the members of the sample {run.key!r} are not adjacent. Other "
                f"samples lie between its fields {sorted(earlier)} and {sorted(run.fields)}. Pack the files again in "
                "the order of their names, as with: tar --sort=name -cf shard.tar folder"
            )
        if earlier is None and len(self._fields) < _REMEMBERED_KEYS:
            self._fields[run.key] = tuple(map(sys.intern, run.fields))


def _check_first_samples(data: Window, name: str, limit: int, uniform_limit: int) -> int:
    """Checks the order until the samples look whole, and returns how many bytes that took.

    It stops at `limit`, or at `uniform_limit` if all samples have had the same fields.
    """
    check = _OrderCheck(name)
    usual: set[str] = set()
    alike = 0
    reached = 0
    for count, run in enumerate(_samples(data), 1):
        check.note(run)
        alike = alike + 1 if run.fields == usual else 1
        usual = run.fields
        reached = run.stop
        look_whole = alike >= _ALIKE_SAMPLES and len(usual) > 1
        if look_whole or reached >= (uniform_limit if alike == count else limit):
            break
        data.release(reached)
    return reached


def _samples(data: Bytes) -> Iterator[_Run]:
    """A sample beside a damaged header counts as damaged too, unless its neighbours show that it is whole."""
    usual: set[str] | None = None
    runs = _runs(data)
    for run, before_damage in runs:
        if run.key is not None and not before_damage:
            usual = run.fields
            yield run
            continue
        stretch = [run]
        while before_damage or stretch[-1].key is None:
            following, before_damage = next(runs, (None, False))
            if following is None:
                break
            stretch.append(following)
        yield from _salvage(stretch, usual)


class _Parser(record_format.Parser):
    def __init__(self, name: str, checks_order: bool) -> None:
        self._name = name
        self._checks_order = checks_order
        self.cutting = "in order" if checks_order else ""  # an index from before the check may hold parts of samples

    def cut(self, data: Bytes) -> Iterator[Spans]:
        check = _OrderCheck(self._name)
        for run in _samples(data):
            if self._checks_order:
                check.note(run)
            yield run.span

    def decode(self, record: bytes) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        for member in tar.members(lambda offset, size: record[offset : offset + size]):
            if member.kind == tar.DAMAGE:
                break
            if (named := _key_and_field(member)) is None:
                continue
            if sample.setdefault(KEY, named[0]) != named[0]:
                break
            if member.kind == tar.UNREADABLE:
                raise ValueError(
                    f"{member.name} is a link or a sparse file. Pack with tar --dereference --hard-dereference, "
                    "and without --sparse"
                )
            if named[1] in sample:
                raise ValueError(f"the sample {named[0]!r} has the field {named[1]!r} twice")
            sample[named[1]] = record[member.data : member.stop]
            if member.stop == len(record):
                return sample
        raise ValueError("a header fails its checksum, so the file is damaged or is not a tar file")


def _salvage(stretch: list[_Run], usual: set[str] | None) -> list[_Run]:
    """Of runs that alternate between samples and damage: the whole samples, and the rest joined into damaged runs."""
    samples = [run for run in stretch if run.key is not None]
    fields = set(usual or ()).union(*(run.fields for run in samples))
    keys = [run.key for run in samples]
    comparable = usual is not None or len(set(keys)) > 1
    parts: list[_Run] = []
    for run in stretch:
        if comparable and run.key is not None and run.fields == fields and keys.count(run.key) == 1:
            parts.append(run)
        elif parts and parts[-1].key is None:
            parts[-1].stop = run.stop
        else:
            parts.append(_Run(None, run.start, run.stop))
    return parts
