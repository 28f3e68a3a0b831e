"""Rewrites a plan's description so that a source leaves out the files that were added to it in mid-epoch.

The steps then have the arguments that they had over the former files, and so give the same batches. A variant's
"added" has an entry for each such source, by its path in today's plan:

    today       Today's listing. The entry holds for no other.
    arguments   The source's former `files` and `listing`, and its `size` or `shards`.
    parts       Where runs of added parts start and stop, in turn. `steps/former_files.py` says what a part is.
    records     The same for the added records. Those of a stream hold the shard in their high bits.
    part_count  How many parts the source had.
    length      For a stream, how many records it had, if the headers tell that.
"""

from collections.abc import Sequence
from typing import Any

from dataservice.dataset.steps.file_order import InterleaveIndexedFiles
from dataservice.dataset.steps.files import InterleaveFiles, ReadIndexedFiles, StreamFiles
from dataservice.dataset.steps.former_files import FormerIndexed, FormerStream, Gaps, InOnePart
from dataservice.dataset.steps.shard_shuffle import ShuffleShards
from dataservice.dataset.steps.step import Step


def added_records(source: Step) -> Gaps:
    """The records that a source of a variant leaves out. Its `carried` is its entry."""
    has_grown = isinstance(source, (ReadIndexedFiles, StreamFiles)) and source.carried
    return Gaps(source.carried["records"] if has_grown else [])


def leave_out_added(
    entry: dict[str, Any], source: Step, later: Sequence[Step], description: list[dict[str, Any]], code: list[Any]
) -> None:
    """Replaces items of `description` and `code`. `later` are the steps from the source's reader to the last."""

    def set_arguments(step: Step, **arguments: Any) -> None:
        own = description[step.number]
        description[step.number] = own | {"arguments": own["arguments"] | arguments}

    set_arguments(source, **entry["arguments"])
    parts = Gaps(entry["parts"])
    if isinstance(source, StreamFiles):
        interleave = next(step for step in later if isinstance(step, InterleaveFiles))
        set_arguments(interleave, shards=entry["part_count"], size=entry["length"])
        code[source.number] = source.code and FormerStream(source.code, parts)
        return
    reader = None if source.code is None else FormerIndexed(source.code, parts, Gaps(entry["records"]))
    code[source.number] = reader
    order = next((step for step in later if not step.elementwise), None)
    if isinstance(order, InterleaveIndexedFiles) and entry["part_count"] < 2:
        description[order.number] = description[order.number] | {"kind": InOnePart.__name__, "arguments": {}}
        code[order.number] = None
    elif isinstance(order, (InterleaveIndexedFiles, ShuffleShards)):
        code[order.number] = None if reader is None else reader.edges
        if isinstance(order, InterleaveIndexedFiles):
            set_arguments(order, files=entry["part_count"])
