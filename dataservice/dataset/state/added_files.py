"""Recognises a state whose sources have gained files since, and brings the numbers in it up to date.

The rest of that epoch runs a variant of the plan, which `plan/former_sources.py` describes. Only the cursor counts in
the former numbers of records and shards. Exclusions, and all that the user sees, count in today's.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dataservice.dataset.plan.lineage import sources_of
from dataservice.dataset.plan.plan import NO_CHANGES, Plan
from dataservice.dataset.plan.signature import Signature
from dataservice.dataset.state.samples import RECORDS_PER_SHARD
from dataservice.dataset.steps.file_order import InterleaveIndexedFiles
from dataservice.dataset.steps.files import InterleaveFiles, ReadIndexedFiles, StreamFiles
from dataservice.dataset.steps.former_files import Gaps
from dataservice.errors import FailedPrecondition

WHAT_TO_DO = "Resume with the former files until that epoch ends, or start an epoch afresh with set_epoch"


class Growth(NamedTuple):
    """A source that has more files than the state's pipeline had in its place."""

    source: ReadIndexedFiles | StreamFiles
    former_path: str
    former_files: int
    former_listing: str


def _arguments(entry: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in entry.split())}


def growths(theirs: Signature, plan: Plan) -> Iterator[Growth]:
    for source in plan.steps:
        if not isinstance(source, (ReadIndexedFiles, StreamFiles)):
            continue
        path = plan.paths[source.number]
        later = plan.steps_after(source)
        if path not in theirs.steps and later and isinstance(later[0], InterleaveIndexedFiles):
            path = plan.paths[later[0].number]  # a source of one file has no such step
        former = _arguments(theirs.steps.get(path, ""))
        if former.get("name") == source.name and int(former.get("files", source.files)) < source.files:
            yield Growth(source, path, int(former["files"]), former["listing"])


def advice(growth: Growth) -> str:
    """For an error, where the former files were not found."""
    return (
        f"If files were added to {growth.source.name}(), the {growth.former_files:,} former ones could not be "
        f"recognised among today's {growth.source.files:,}, or would be read otherwise "
        f'(docs/details/resume.md, "Adding files"). {WHAT_TO_DO}'
    )


def advice_for_snapshots(difference: str) -> str | None:
    """For an error that names a snapshot. A state does not hold the files behind that."""
    if " of snapshot(" in difference:
        return f"If files were added to its source, that made it another snapshot. {WHAT_TO_DO}"
    return None


def entry_for(growth: Growth, theirs: Signature, plan: Plan) -> dict[str, Any] | None:
    """For a variant's "added". None unless the source still has all its former files, unchanged."""
    source = growth.source
    reader = source.code
    listed_as = None if reader is None else getattr(reader.files, "listed_as", None)
    if listed_as is None or source not in sources_of(plan.steps[-1]):  # in the second case, a snapshot follows
        return None
    is_former = listed_as.find_former(reader.files, growth.former_files, growth.former_listing)
    if is_former is None:
        return None
    is_kept = is_former[reader.file_of_parts] if hasattr(reader, "file_of_parts") else is_former
    parts = np.flatnonzero(np.diff(np.concatenate([[True], is_kept, [True]])))
    part_count = int(is_kept.sum())
    arguments = {"files": growth.former_files, "listing": growth.former_listing}
    entry = {"today": source.listing, "parts": parts.tolist(), "part_count": part_count}
    if isinstance(source, StreamFiles):
        interleave = next(step for step in plan.steps_after(source) if isinstance(step, InterleaveFiles))
        length = _arguments(theirs.steps.get(plan.paths[interleave.number], "")).get("size")
        return entry | {
            "arguments": arguments | {"shards": part_count},
            "records": (parts * RECORDS_PER_SHARD).tolist(),
            "length": None if length is None else int(length),
        }
    records = (parts if reader.edges is None else reader.edges[parts]).tolist()
    return entry | {"arguments": arguments | {"size": source.size - Gaps(records).total}, "records": records}


def refusal(growth: Growth, reason: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"files were added to {growth.source.name}() after the state was saved, and {reason}. {WHAT_TO_DO}"
    )


def joined_edges(runs: Iterable[range]) -> list[int]:
    """Where the runs start and stop, in turn. Those that touch or overlap become one."""
    edges: list[int] = []
    for run in sorted(runs, key=lambda run: run.start):
        if edges and run.start <= edges[-1]:
            edges[-1] = max(edges[-1], run.stop)
        else:
            edges += [run.start, run.stop]
    return edges


def runs_of(edges: list[int]) -> Iterable[range]:
    return map(range, edges[::2], edges[1::2])


def renumbered(excluded: dict[str, list[int]], growth: Growth, entry: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Excluded records by the keys of their sources, with this source's key and numbers of today."""
    excluded = dict(excluded)
    edges = excluded.pop(f"{growth.former_path} {growth.former_listing}", None)
    if edges is not None:
        excluded[plan.source_key(growth.source)] = Gaps(entry["records"]).edges_today(edges)
    return excluded


def with_growth(changes: str, growth: Growth, entry: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """An epoch's changes, with these files left out too."""
    varied: dict[str, Any] = json.loads(changes or NO_CHANGES)
    for call in varied.get("excluded", {}).get("calls", []):
        call["records"] = renumbered(call["records"], growth, entry, plan)
    added = varied.setdefault("added", {})
    earlier = added.pop(growth.former_path, None)
    if earlier is not None and earlier["today"] == growth.former_listing:  # the epoch began with still fewer files
        gaps = {}
        for name in ("parts", "records"):
            edges = Gaps(entry[name]).edges_today(earlier[name]) + entry[name]
            gaps[name] = joined_edges(runs_of(edges))
        entry = earlier | gaps | {"today": entry["today"]}
    added[plan.paths[growth.source.number]] = entry
    return varied
