"""Computes one element of an epoch again in the calling process, from a cursor at or before it."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.plan.tagged_stage import FAILED, SourceRecord, TaggedStage, records_behind
from dataservice.dataset.primitives import seeding
from dataservice.dataset.run.feeder import Chunks, Feeder, SkipLog, Supply
from dataservice.dataset.run.inline import ListSink, checked, shard_chunks, stage_chunks
from dataservice.dataset.state.resume import Place, verify
from dataservice.dataset.state.split_log import Recorder, SplitLog

Result = TypeVar("Result")


class EpochEnded(Exception):
    def __init__(self, length: int) -> None:
        self.length = length


class Replayed(NamedTuple):
    records: list[SourceRecord]
    element: Any
    """None unless it was asked for."""


def replay(plan: Plan, start: Place, position: int, with_element: bool) -> Replayed:
    """`plan` is from `Plan.naming_records`. Of its last stage, only what is needed runs.

    Raises:
        EpochEnded: The epoch has no such position.
    """
    log = SplitLog(plan, plan.address(start.drawn_as), start.position, start.cursor)

    def chunks(recorder: Recorder) -> Chunks:
        stage = plan.stages[recorder.address.stage]
        if stage.reads_shards:
            return shard_chunks(stage, recorder)
        return _with_records(stage, stage_chunks(stage, recorder, supply))

    supply = Supply(chunks, log, SkipLog(quiet=True))
    recorder = log.recorder(log.address)
    with seeding.generators_kept():
        if plan.last.tail:
            replayed = _from_chunks(checked(chunks(recorder), recorder, supply.skips), log.first_position, position)
        else:
            replayed = _from_positions(plan, recorder, supply, position, with_element)
    if start.checks:
        verify(log, start)
    return replayed


def _with_records(stage: Stage, chunks: Chunks) -> Chunks:
    with contextlib.closing(chunks):
        for chunk in chunks:
            if chunk is not None and chunk.count and isinstance(stage, TaggedStage):
                chunk.content.records = stage.records
            yield chunk


def _from_chunks(chunks: Chunks, start: int, position: int) -> Replayed:
    with contextlib.closing(chunks):
        for chunk in chunks:
            assert chunk is not None
            if position < start + chunk.count:
                return Replayed(chunk.content.records[position - start], chunk.content[position - start])
            start += chunk.count
    raise EpochEnded(start)


def _from_positions(plan: Plan, recorder: Recorder, supply: Supply, position: int, with_element: bool) -> Replayed:
    stage = plan.last
    own_split = position // stage.split_length
    with contextlib.closing(Feeder(stage, recorder.address, recorder.start, supply)) as feeder:
        for split in range(own_split if plan.indexed else recorder.start.split, own_split + 1):
            stop = (split + 1) * stage.split_length
            end = _result_of(feeder.wait_for(stage.start_of(split), stop))
            if end < stop and end <= position:
                raise EpochEnded(end)
        (records,) = records_behind(stage.head, np.array([position], np.int64), feeder.scope)
        if not with_element and FAILED not in records:
            return Replayed(records, None)
        sink = ListSink(stage)
        outcome = stage.run(range(own_split, own_split + 1), end, feeder.scope, sink, bool)
    index = position - stage.start_of(own_split)
    if index >= len(sink):
        assert outcome.failure is not None
        raise outcome.failure.exception()
    return Replayed(records, sink[index])


def _result_of(generator: Generator[Any, None, Result]) -> Result:
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            result: Result = stop.value
            return result
