"""Builds a `shuffle`: mixes the files or shards before it, and refuses a whole shuffle where none is possible."""

import dataclasses
from typing import Any

from dataservice.dataset.building import dividing, indexing
from dataservice.dataset.plan.plan import Options, Plan, in_version_1, revised
from dataservice.dataset.plan.signature import digest_of
from dataservice.dataset.primitives.addresses import ENDLESS, Positions
from dataservice.dataset.snapshot.by_shard import InterleaveSnapshot, SnapshotShards, Ungroup
from dataservice.dataset.snapshot.indexed import Snapshot
from dataservice.dataset.snapshot.staged import AsEpochZero, StagedSnapshot
from dataservice.dataset.steps.boundary import Boundary, positional
from dataservice.dataset.steps.file_order import InterleaveIndexedFiles
from dataservice.dataset.steps.files import InterleaveFiles, ReadIndexedFiles
from dataservice.dataset.steps.index import Shuffle
from dataservice.dataset.steps.shard_shuffle import ShuffleShards
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument


def shuffled(step: Step, window: int | None, seed: int | None, reshuffle: bool | None) -> Step:
    order: dict[str, Any] = {"seed": seed, "reshuffle": reshuffle is None or bool(reshuffle)}
    if window is None and not step.indexed and step.length != ENDLESS and (indexed := indexing.with_index(step)):
        return _whole_shuffle_of_stream(step, indexed, order, is_default=reshuffle is None)
    if window is None:
        _check_whole_shuffle(step)
    mixed = step if window is None else _with_mixed_shards(step, order)
    shuffle = Shuffle(inputs=(positional(mixed),), window=window, **order)
    dividing.note_shuffle(shuffle, step, is_default=reshuffle is None)
    if mixed is not step and isinstance(_start_of_order(step), StagedSnapshot):
        return revised(shuffle, Shuffle(inputs=(positional(in_version_1(step)),), window=window, **order))
    return shuffle


def _whole_shuffle_of_stream(stream: Step, indexed: Step, order: dict[str, Any], is_default: bool) -> Step:
    shuffle = Shuffle(inputs=(indexed,), window=None, **order)
    dividing.note_shuffle(shuffle, stream, is_default)
    if not isinstance(_start_of_order(stream), Interleave):
        return shuffle
    return revised(shuffle, _with_mixed_shards(stream, order))  # which is all that it did in sequence version 1


def shuffled_by_shards(step: Step, shards: int, seed: int | None, reshuffle: bool | None) -> Step:
    source, one_each = _source_of_order(step)
    indexed = indexing.with_index(step, may_unpack=True) if isinstance(source, InterleaveFiles) else step
    source = _source_of_order(indexed)[0] if indexed else source
    if not (indexed and indexed.indexed and one_each and isinstance(source, ReadIndexedFiles)):
        raise InvalidArgument(
            f"shuffle(shards={shards}) must follow one source of files that can be indexed, with only maps in between, "
            f"and here it follows {step.label}. Shuffle each source first, or write shuffle() or shuffle(10_000)"
        )
    order: dict[str, Any] = {"window": None, "seed": seed, "reshuffle": reshuffle is None or bool(reshuffle)}
    edges = source.code.edges
    if edges is None or not source.size:  # each file is one record
        shuffle = Shuffle(inputs=(indexed,), **order)
    else:
        shuffle = ShuffleShards(inputs=(indexed,), code=edges, shards=shards, **order)
    dividing.note_shuffle(shuffle, step, is_default=reshuffle is None)
    return shuffle


def _check_whole_shuffle(step: Step) -> None:
    if step.length == ENDLESS:
        raise InvalidArgument(
            "an endless dataset cannot be shuffled as a whole. Write shuffle().repeat(), or give a buffer_size"
        )
    source, one_each = _source_of_order(step)
    if isinstance(source, InterleaveFiles) and hasattr(source.reader, "unpacked") and step.counted and one_each:
        if source.reader.can_be_indexed and isinstance(_start_of_order(step), StagedSnapshot):
            raise InvalidArgument(
                "shuffle() without a buffer_size needs every element by its index, and this is the snapshot of a "
                "stream, as remote files are at first. Write shuffle() after the source too, which indexes the files. "
                "Or write shuffle(10_000) here"
            )
        raise InvalidArgument(
            "shuffle() without a buffer_size needs every element by its index, and this source is a stream, as "
            "compressed files and their snapshots are. Write shuffle(10_000), which mixes the files and then each "
            "10,000 elements. Or write shuffle(shards=16) after the source, which mixes 16 whole files at a time"
        )
    if isinstance(source, Interleave):
        raise InvalidArgument(
            "shuffle() without a buffer_size needs every element by its index, and this source is a stream, which "
            "is read in order. Write shuffle(10_000), which mixes the shards and then each 10,000 elements"
        )
    if not step.indexed:
        raise InvalidArgument(
            f"shuffle() without a buffer_size needs every element by its index, which is lost by the time of "
            f"{step.label}. Shuffle first, as in shuffle().filter(f), or write shuffle(10_000)"
        )


# Mixing the shards


def _start_of_order(step: Step) -> Step:
    """The first step after which the order of the elements has no bearing on which come out."""
    while step.elementwise:
        step = step.input
    return step


def _source_of_order(step: Step) -> tuple[Step, bool]:
    """The same through any snapshots, and whether each of that step's elements gives exactly one here."""
    one_each = True
    while step.elementwise or isinstance(step, (AsEpochZero, StagedSnapshot, Snapshot)):
        one_each &= step.keeps_count
        step = step.earlier().steps[-1] if isinstance(step, Snapshot) else step.input
    return step, one_each


def _file_edges(source: Step) -> Positions | None:
    """None unless it reads several indexed files of records."""
    edges = source.code.edges if isinstance(source, ReadIndexedFiles) else None
    return edges if edges is not None and len(edges) > 2 else None


def _with_mixed_shards(step: Step, order: dict[str, Any]) -> Step:
    """The same steps over shuffled and interleaved shards or files. The step itself if it reads none."""
    if step.elementwise:
        source = _with_mixed_shards(step.input, order)
        return step if source is step.input else dataclasses.replace(step, inputs=(source,))
    if isinstance(step, Interleave):
        return dataclasses.replace(step, shuffled=True, **order)
    if isinstance(step, StagedSnapshot):
        return _mixed_snapshot(step, order)
    edges = _file_edges(_source_of_order(step)[0])
    if edges is None:
        return step
    return InterleaveIndexedFiles(inputs=(step,), code=edges, files=len(edges) - 1, **order)


def _mixed_snapshot(snapshot: StagedSnapshot, order: dict[str, Any]) -> Step:
    source, one_each = _source_of_order(snapshot)
    edges = _file_edges(source)
    if edges is not None:
        shards = len(edges) - 1
        lanes = None
    elif isinstance(source, Interleave) and source.shards > 1:
        shards = source.shards
        lanes = source.lanes
    else:
        return snapshot
    plan = Plan.of(snapshot, Options())
    stored = SnapshotShards(
        code=(plan.outline, [step.code for step in plan.steps], edges),
        name="snapshot",
        shards=shards,
        listing=digest_of(plan),
        folder=snapshot.folder,
        key=snapshot.key,
        grouped=not one_each,
        rows=snapshot.weight,
        ranks=snapshot.ranks_so_far,
    )
    size = snapshot.length if one_each else None
    inputs = (Boundary(inputs=(stored,)),)
    mixed = InterleaveSnapshot(inputs=inputs, shards=shards, lanes=lanes, shuffled=True, size=size, **order)
    return mixed if one_each else Ungroup(inputs=(mixed,), name="", size=snapshot.length)
