"""Runs the first splits of a plan, and notes a digest of every field that each step gives."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataservice import nest
from dataservice.dataset.plan.fingerprint import Fingerprints
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.stage import OpenShard, Stage
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS, Positions
from dataservice.dataset.primitives.failure import Failure, name_samples, record_origin
from dataservice.dataset.primitives.inputs import Chunk, Inputs
from dataservice.dataset.primitives.observer import Items, ObservedStep, Read, Records, StepObserver, Transform
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run.feeder import Chunks, Feeder, SkipLog, Supply
from dataservice.dataset.run.inline import ListSink, checked, chunk_of, shard_chunks
from dataservice.dataset.state.split_log import Recorder
from dataservice.dataset.steps.shards import ReadShards

SPLITS = 4

_SHOWN = 60


class Output(NamedTuple):
    """One element that a step gave."""

    samples: str
    fields: dict[str, tuple[bytes, str]]
    """By name, a digest and a short text."""


Outputs: TypeAlias = list[Output | None]
"""None marks the end."""


@dataclass
class Findings:
    outputs: dict[tuple[int, Any], Outputs] = field(default_factory=dict)
    """By step and by where it ran."""
    failure: Failure | None = None


def _shown(leaf: Any) -> str:
    if leaf is None or isinstance(leaf, (float, str, bytes, np.generic)) or (type(leaf) is int and abs(leaf) < ENDLESS):
        return repr(leaf[:_SHOWN] if isinstance(leaf, (str, bytes)) else leaf)
    return repr(leaf) if type(leaf) is bool else ""


def _fields(value: Any, path: nest.Path = ()) -> Iterator[tuple[str, tuple[bytes, str]]]:
    parts = nest.children(value) if len(path) < nest.MAX_DEPTH else None
    if type(value) is Failure:
        yield nest.field_name(path), (type(value.error).__qualname__.encode(), f"{value.summary:.200}")
    elif parts is None:
        yield nest.field_name(path), (Fingerprints().of(value), _shown(value))
    else:
        keys = list(parts) if isinstance(value, dict) else len(parts)
        shape = f"keys {keys!r:.200}" if isinstance(value, dict) else f"{keys} items"
        yield nest.field_name(path), (Fingerprints().of([type(value).__qualname__, keys]), shape)
        for key, part in parts.items():
            yield from _fields(part, (*path, key))


class _Copier(StepObserver):
    """Gives copies of a step's elements."""

    def read(self, step: ObservedStep, read: Read, positions: Positions, scope: Scope) -> Iterator[Any]:
        return map(_copy_of, read(positions, scope))


class Probe(StepObserver):
    """The second of two runs takes the splits backwards, after one that is thrown away, as another executor might."""

    def __init__(self, plan: Plan, second: bool) -> None:
        self._plan = plan
        self._second = second
        self._findings = Findings()
        self._split: Any = None
        """Where the steps run now. None while their output does not count."""
        self._calls: collections.Counter[tuple[int, Any]] = collections.Counter()
        self._supply = Supply(self._chunks, None, SkipLog(quiet=True))
        for step in plan.steps:
            if step.has_code or isinstance(step, ReadShards):  # arithmetic on positions cannot differ
                self.attach(step)

    def run(self) -> Findings:
        stage = self._plan.last
        address = self._plan.address(self._plan.options.epoch or 0)
        if stage.split_count:
            splits = sorted({0, min(1, stage.split_count - 1), stage.split_count // 2, stage.split_count - 1})
            chunks = self._compute(stage, splits, stage.head.length or 0, Scope(address, Inputs()))
            self._findings.failure = next((chunk.failure for chunk in chunks if chunk.failure is not None), None)
            return self._findings
        recorder = self._supply.recorder(address)
        with contextlib.closing(checked(self._chunks(recorder), recorder, self._supply.skips)) as stream:
            for chunk in itertools.islice((chunk for chunk in stream if chunk is not None and chunk.sizes), SPLITS):
                if chunk.failure is not None:
                    self._findings.failure = chunk.failure
                    break
        return self._findings

    def _chunks(self, recorder: Recorder) -> Chunks:
        stage = self._plan.stages[recorder.address.stage]
        if stage.reads_shards:
            assert isinstance(stage.last, ReadShards)
            if self._second:
                other = recorder.address._replace(shard=(recorder.address.shard + 1) % stage.last.shards, copy=1)
                with contextlib.closing(OpenShard(stage, other)) as shard:
                    shard.run(range(1), ListSink(stage), bool)
            yield from shard_chunks(stage, recorder)
            return
        with contextlib.closing(Feeder(stage, recorder.address, recorder.start, self._supply)) as feeder:
            for first in itertools.count(0, SPLITS):
                end = yield from feeder.wait_for(stage.start_of(first), stage.start_of(first + SPLITS))
                splits = [split for split in range(first, first + SPLITS) if stage.start_of(split) < end]
                yield from self._compute(stage, splits, end, feeder.scope)
                if len(splits) < SPLITS:
                    return

    def _compute(self, stage: Stage, splits: list[int], end: int, scope: Scope) -> list[Chunk]:
        def chunk(split: int) -> Chunk:
            sink = ListSink(stage)
            return chunk_of(sink, stage.run(range(split, split + 1), end, scope, sink, bool))

        if self._second and splits:
            self._rehearse(stage, splits[-1], end, scope)
        chunks = {}
        for split in reversed(splits) if self._second else splits:
            self._split = scope.address, split
            chunks[split] = chunk(split)
        self._split = None
        return [chunks[split] for split in splits]

    def _rehearse(self, stage: Stage, split: int, end: int, scope: Scope) -> None:
        """Computes a split that is thrown away, on copies of its inputs."""
        with _Copier().attached(stage.boundaries):
            stage.run(range(split, split + 1), end, scope, ListSink(stage), bool)

    # Watching the steps

    def _noted(self, step: ObservedStep, where: Any, items: Items, samples: Callable[[int], list[int]]) -> Items:
        outputs: Outputs = []
        if where is not None:
            self._calls[step.number, where] += 1
            self._findings.outputs[step.number, (where, self._calls[step.number, where])] = outputs
        return self._noting(outputs, items, samples) if where is not None else items

    @staticmethod
    def _noting(outputs: Outputs, items: Items, samples: Callable[[int], list[int]]) -> Items:
        for position, element in items:
            outputs.append(Output(name_samples(samples(position)), dict(_fields(element))))
            yield position, element
        outputs.append(None)

    def records(self, step: ObservedStep, records: Records, shard: int) -> Iterator[Any]:
        address = seeding.current_address()
        items = enumerate(records(shard))
        for _, record in self._noted(
            step, None if address.copy else address, items, lambda at: [record_origin(shard, at)]
        ):
            yield record

    def read(self, step: ObservedStep, read: Read, positions: Positions, scope: Scope) -> Iterator[Any]:
        items = zip(positions.tolist(), read(positions, scope), strict=True)
        noted = self._noted(step, self._split, items, lambda at: step.samples(np.array([at], np.int64), scope))
        return (element for _, element in noted)

    def transform(self, step: ObservedStep, transform: Transform, items: Items, scope: Scope) -> Items:
        return self._noted(step, self._split, transform(items, scope), lambda at: step.samples_behind([at], scope))


def _copy_of(element: Any) -> Any:
    return element if type(element) is Failure else copy.deepcopy(element)


def _unlike(ours: Output | None, theirs: Output | None) -> str | None:
    if ours is None or theirs is None:
        only = ours or theirs
        return only and f"at {only.samples}, it gave an element in one run and none in the other"
    if ours.samples != theirs.samples:
        return f"its next element came from {ours.samples} in one run, and from {theirs.samples} in the other"
    for name, (digest, text) in ours.fields.items():
        other_digest, other_text = theirs.fields.get(name, (b"", ""))
        if digest != other_digest:
            values = f": {text}, and then {other_text}" if text and other_text and text != other_text else ""
            return f"at {ours.samples}, {name} differs{values}"
    return None


def first_difference(first: Findings, second: Findings) -> tuple[int, str] | None:
    """A step's number is above those of all that it reads, so the lowest that differs had the same input."""
    shared = [key for key in first.outputs if key in second.outputs]
    for key in sorted(shared, key=lambda key: key[0]):
        for ours, theirs in zip(first.outputs[key], second.outputs[key], strict=False):
            if (text := _unlike(ours, theirs)) is not None:
                return key[0], text
    return None
