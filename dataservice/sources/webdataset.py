"""WebDataset shards: tar files in which consecutive members with one key make a sample."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.sources import record_format, records, tar
from dataservice.sources.index_cache import Spans
from dataservice.sources.storage import Bytes

KEY = "__key__"

_SAMPLE_MEMBER = re.compile(r"(?!__[^/]*__/)((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)


def source(paths: Paths, storage_options: StorageOptions) -> Step:
    return records.source(WebDataset(), paths, storage_options)


@dataclass
class WebDataset(record_format.Format):
    name = "from_webdataset"
    usual_name = r"\.(tar|tgz|tzst)(\.|-|$)"

    def is_plain(self, head: bytes) -> bool:
        return tar.size_in(head[: tar.BLOCK]) is not None

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return _Parser()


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


class _Parser(record_format.Parser):
    def cut(self, data: Bytes) -> Iterator[Spans]:
        """A sample beside a damaged header counts as damaged too, unless its neighbours show that it is whole."""
        usual: set[str] | None = None
        runs = _runs(data)
        for run, before_damage in runs:
            if run.key is not None and not before_damage:
                usual = run.fields
                yield run.span
                continue
            stretch = [run]
            while before_damage or stretch[-1].key is None:
                following, before_damage = next(runs, (None, False))
                if following is None:
                    break
                stretch.append(following)
            yield from (part.span for part in _salvage(stretch, usual))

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
