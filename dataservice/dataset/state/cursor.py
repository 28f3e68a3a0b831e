"""A cursor says where every stream of a pipeline must start again for one of them to go on from some position.

It depends on the position alone, never on how far the work had run ahead. It is made of plain JSON values, and
saved states hold it. None stands for the beginning. Otherwise it follows the tree of steps:

    a stream      [split, its first position, the skips before it, the cursor of its stage's steps]
    a shard       split
    a named mix   [start of the segment, {name: [offset, cursor]}]
    other merges  [start of the segment, lanes opened, lanes, offsets, cursors]
    zip           cursors
    other steps   their input's
"""

import bisect
import collections
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import Address, Passes
from dataservice.dataset.primitives.inputs import BEGINNING, Inputs, Start, Stream
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.state.trace import Trace
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import Shuffle
from dataservice.dataset.steps.merge import Merge, Repeat, Segment
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument

Starts = dict[Address, Start]

_WINDOWS = "!"


class Unreachable(Exception):
    """The counts do not lead to the position."""


class Span(NamedTuple):
    low: int
    """Where reading starts again."""
    high: int
    """The end of what has been used."""
    exhausted: bool = False
    """Whether a later step has acted on there being no more."""
    shuffled: bool = False
    """Whether a later step has used its positions out of order."""

    def moved(self, low: int, high: int) -> "Span":
        return Span(low, high, self.exhausted, self.shuffled)


class _Counted(Inputs):
    """Answers from the traces, without any element."""

    def __init__(self, walk: "Walk", address: Address) -> None:
        super().__init__(walk.starts.get(address, BEGINNING))
        self._walk = walk

    def open(self, address: Address, passes: Passes) -> Stream:
        stream = Stream(address)
        trace = self._walk.traces.get(address)
        if trace is not None:
            stream.known = trace.known
            stream.ended = trace.ended
            stream.failure = trace.failed or None
        return stream


class Walk:
    """Finds cursors, from `starts` at an earlier position and the traces since."""

    def __init__(self, plan: Plan, starts: Starts, traces: Mapping[Address, Trace]) -> None:
        self._plan = plan
        self.starts = starts
        self.traces = traces
        self._digests: dict[str, int] = {}
        """For each member of a named mix: of the splits that have been used, and will be read again."""
        self._failed: set[str] = set()
        self.mixes: dict[str, Any] = {}
        """By path, a named mix's span, with its members' offsets at the low end."""
        self.batch_inputs: dict[int, int] = {}
        """By the number of a `batch` that is not indexed: the length of its input, or ENDLESS if that is far off."""
        self.touched: dict[Address, int] = {}
        """By stream, the first split of which nothing has been used."""
        self.finished_shards: list[Address] = []
        self.passes: list[tuple[Address, Passes]] = []
        """The passes under way, each with the stream whose stage repeats."""

    @property
    def checks(self) -> dict[str, int]:
        """A split that failed will be longer once the cause is mended. Then only the extent of shuffles is checked."""
        members = (member for member in self._digests if not member.endswith(_WINDOWS))
        keys = (member + _WINDOWS if member in self._failed else member for member in members)
        return {key: self._digests[key] for key in keys}

    def agrees(self, checks: Mapping[str, int]) -> bool:
        """A failure that is new will be raised in its turn."""
        return all(self._digests.get(key, check) == check or key in self._failed for key, check in checks.items())

    def _digest(self, key: str, data: bytes) -> None:
        self._digests[key] = zlib.crc32(data, self._digests.get(key, 0))

    def position(self, address: Address, span: Span, member: str = "") -> Any:
        """The cursor for a position in a stream that has a trace."""
        if not span.high:
            return None
        stage = self._plan.stages[address.stage]
        start = self.starts.get(address, BEGINNING)
        trace = self._trace(address)
        low = min(span.low, trace.known)  # a span reaches beyond `known` only after a failure
        high = min(span.high, trace.known)
        stop = trace.edge_from(high, start.split)
        self.touched[address] = stop
        first = low // stage.split_length if stage.reads_shards else trace.edge_from(low, start.split)
        first -= trace.start_of(first) > low or (trace.failed and first == trace.stop)  # a failed split is not over
        text = f"{low} {high} {first} {trace.start_of(first)}".encode() + trace.sizes(first, stop)
        self._digest(member, text)
        self._digest(member + _WINDOWS, f"{span.low} {span.high} ".encode() * span.shuffled)
        if trace.failed and stop == trace.stop:
            self._failed.add(member)
        if stage.reads_shards:
            return first or None
        return self.split(address, first, span.moved(stage.start_of(first), stage.start_of(stop)), member)

    def split(self, address: Address, first: int, span: Span, member: str = "") -> Any:
        """The cursor for a split, and a span of the positions that its stage is cut by."""
        stage = self._plan.stages[address.stage]
        start = self.starts.get(address, BEGINNING)
        scope = Scope(address, _Counted(self, address))
        inner = self._step(stage.head, self._within(stage.head, span, scope), scope, member)
        position = stage.start_of(first)
        skips = collections.Counter(start.skips)
        if stage.tail and first:
            trace = self._trace(address)
            position = trace.start_of(first)
            skips.update(step for split, step in trace.skips if start.split <= split < first)
        elif address in self.traces and self.traces[address].stop == first:  # its last split may be short
            position = self.traces[address].known
        has_begun = first or inner or (stage.floor and stage is not self._plan.last)
        return [first, position, [skips[step] for step in stage.skipping], inner] if has_begun else None

    def _trace(self, address: Address) -> Trace:
        trace = self.traces.get(address)
        start = self.starts.get(address, BEGINNING)
        if (
            trace is None
            or not trace.first <= start.split <= trace.stop
            or trace.start_of(start.split) != start.position
        ):
            raise Unreachable
        return trace

    @staticmethod
    def _within(step: Step, span: Span, scope: Scope) -> Span:
        ready, ended = step.reach(span.high, scope)
        if ready < span.high and not ended:
            raise Unreachable
        return Span(min(span.low, ready), ready, span.exhausted or ready < span.high, span.shuffled)

    def _step(self, step: Step, span: Span, scope: Scope, member: str) -> Any:
        if not span.high or (step.indexed and step.number not in self._plan.over_named_mix):
            return None
        if isinstance(step, Boundary):
            return self.position(step.address(scope), span, member)
        if isinstance(step, Merge):
            return self._merge(step, span, scope, member)
        inner = span.moved(*step.span_within(span.low, span.high, scope))
        if isinstance(step, Batch):
            self.batch_inputs[step.number] = step.input_length(scope)
        scope = step.inner(scope)
        if inner != span:
            inner = inner._replace(shuffled=span.shuffled or isinstance(step, Shuffle))
            inner = self._within(step.input, inner, scope)
        cursors = [self._step(source, inner, scope, member) for source in step.inputs]
        return cursors[0] if len(cursors) == 1 else cursors if any(cursors) else None

    def _merge(self, step: Merge, span: Span, scope: Scope, member: str) -> Any:
        segments = [Segment(*segment) for segment in step.segments_around(span.low - 1, span.high, scope)]
        # Those of the last positions before each end. Whether a later one is known yet depends on timing.
        starts = [segment.start for segment in segments]
        first, last = (max(0, bisect.bisect_left(starts, position) - 1) for position in span[:2])
        current = segments[first]
        highs: dict[int, int] = {}
        lows = dict(zip(current.lanes, step.offsets_at(current, span.low), strict=True))
        for segment, stop in zip(segments[first:], [*starts[first + 1 : last + 1], span.high], strict=False):
            highs.update(zip(segment.lanes, step.offsets_at(segment, stop), strict=True))
        names = step.names if isinstance(step, Mix) and step.named else None
        cursors = {}
        for lane, high in highs.items():
            source, inner = step.lane(lane, scope)
            own = self._plan.paths[source.number] if names else member
            cursors[lane] = self._step(source, span.moved(lows.get(lane, 0), high), inner, own)
        if isinstance(step, Interleave) and isinstance(step.input, Boundary):
            finished = {lane for segment in segments[:first] for lane in segment.lanes}.difference(lows)
            self.finished_shards += [step.input.address(step.lane(lane, scope)[1]) for lane in finished]
        elif isinstance(step, Repeat):
            self.passes += [(scope.address, step.lane(lane, scope)[1].passes) for lane in lows]
        if names:
            self.mixes[self._plan.paths[step.number]] = [*span[:3], {names[lane]: low for lane, low in lows.items()}]
            members = zip(current.lanes, current.offsets, strict=True)
            return [current.start, {names[lane]: [offset, cursors[lane]] for lane, offset in members}]
        if not span.low or (step.indexed and not any(cursors.values())):
            return None
        return [current.start, current.opened, current.lanes, current.offsets, [cursors[lane] for lane in lows]]


def starts_of(plan: Plan, address: Address, cursor: Any) -> Starts:
    """Where the stream with this cursor starts, and each that it is made from."""
    starts: Starts = {}
    try:
        _start_stream(plan, address, cursor, starts)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidArgument(f"the cursor does not fit this pipeline: {error!r}") from error
    return starts


def _start_stream(plan: Plan, address: Address, cursor: Any, starts: Starts) -> None:
    if cursor is None:
        return
    stage = plan.stages[address.stage]
    if stage.reads_shards:
        starts[address] = Start(_count(cursor), stage.start_of(cursor), cursor=cursor)
        return
    split, position, skips, inner = cursor
    inputs = Inputs()
    _start_step(plan, stage.head, inner, Scope(address, inputs), starts)
    skipped = dict(zip(stage.skipping, map(_count, skips), strict=True))
    starts[address] = Start(_count(split), _count(position), skipped, inputs.notes, cursor)


def _start_step(plan: Plan, step: Step, cursor: Any, scope: Scope, starts: Starts) -> None:
    if cursor is None or step.indexed:
        return
    if isinstance(step, Boundary):
        _start_stream(plan, step.address(scope), cursor, starts)
    elif isinstance(step, Merge):
        if isinstance(step, Mix) and step.named:
            start, members = cursor
            segment = step.segment(_count(start), {name: _count(offset) for name, (offset, _) in members.items()})
            cursors = [inner for _, inner in members.values()]
        else:
            start, opened, lanes, offsets, cursors = cursor
            segment = Segment(_count(start), list(map(_count, lanes)), list(map(_count, offsets)), _count(opened))
        scope.inputs.note(step, scope.address, [segment])
        for lane, _, inner in zip(segment.lanes, segment.offsets, cursors, strict=True):
            source, lane_scope = step.lane(lane, scope)
            _start_step(plan, source, inner, lane_scope, starts)
    else:
        for source, inner in zip(step.inputs, [cursor] if len(step.inputs) == 1 else cursor, strict=True):
            _start_step(plan, source, inner, step.inner(scope), starts)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r:.50} is not a count")
    return value
