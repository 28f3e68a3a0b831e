"""Refuses to divide a shuffle with `take` and `skip` where the parts would not stay apart.

A *part* is a range of a shuffle's positions that those two steps cut out, such as a validation set. Parts share
samples if the shuffle is new in each epoch, or if they run under different seeds.
"""

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.snapshot.staged import StagedSnapshot
from dataservice.dataset.steps.index import Reseed, Shuffle, Stride, Take
from dataservice.dataset.steps.merge import Repeat
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument


class _Part(NamedTuple):
    start: int
    stop: int

    def is_apart_from(self, other: "_Part") -> bool:
        return self.stop <= other.start or other.stop <= self.start


@dataclass
class _Cuts:
    """What has been cut out of the default shuffles of one dataset."""

    kinds: set[type] = field(default_factory=set)
    """Of the cuts that were the first after the shuffle."""
    starts: set[int] = field(default_factory=set)
    stops: set[int] = field(default_factory=set)


_cuts: "weakref.WeakKeyDictionary[Step, _Cuts]" = weakref.WeakKeyDictionary()
"""By the step before a default shuffle."""
_default_shuffles: "weakref.WeakKeyDictionary[Step, _Cuts]" = weakref.WeakKeyDictionary()
"""The shuffles that draw anew in each epoch only because `reshuffle` was not given."""
_live_cuts: "weakref.WeakValueDictionary[tuple[int, type, int], Step]" = weakref.WeakValueDictionary()
"""The first cuts after a default shuffle that the program still holds, by their input's description and their count."""
_running: "weakref.WeakKeyDictionary[Step, weakref.WeakKeyDictionary[Plan, list[tuple[_Part, int]]]]"
_running = weakref.WeakKeyDictionary()
"""For each fixed shuffle without a seed of its own: the parts that live plans read, each with its seed."""
_originals: "weakref.WeakKeyDictionary[Step, Step]" = weakref.WeakKeyDictionary()
"""Keeps a step among the live cuts while the program holds a copy of it."""


def note_shuffle(shuffle: Step, source: Step, is_default: bool) -> None:
    if is_default:
        _default_shuffles[shuffle] = _cuts.setdefault(source, _Cuts())


def note_copy(step: Step, copy: Step) -> None:
    """For a step that is built again with the same elements. Cuts of the copy count as cuts of the step."""
    _originals[copy] = step
    if step in _default_shuffles:
        _default_shuffles[copy] = _default_shuffles[step]
    if isinstance(step, Shuffle):
        _running[copy] = _running.setdefault(step, weakref.WeakKeyDictionary())


def _is_cut(step: Step) -> bool:
    return isinstance(step, Take) or (isinstance(step, Stride) and step.stride == 1)


def _parts(last: Step, seed: int, through_repeat: bool) -> Iterator[tuple[Shuffle, _Part, int, int]]:
    """Each shuffle that a cut follows, with the part in samples, the number of those cuts, and the seed there."""
    whole = _Part(0, ENDLESS)
    pending = [(last, whole, 0, seed)]
    while pending:
        step, part, cuts, seed = pending.pop()
        if isinstance(step, Shuffle) and cuts:
            yield step, part, cuts, seed
        if isinstance(step, Take):
            part = _Part(part.start, min(part.stop, step.count * step.weight))
        elif isinstance(step, Stride) and _is_cut(step):
            part = _Part(*(min(edge + step.start * step.weight, ENDLESS) for edge in part))
        elif isinstance(step, Reseed):
            seed ^= step.difference
        elif isinstance(step, Repeat) and through_repeat:  # later cuts count passes, and divide nothing
            part = whole
            cuts = 0
        elif isinstance(step, (Repeat, StagedSnapshot)):
            continue
        pending += [(source, part, cuts + _is_cut(step), seed) for source in step.inputs]


def check_cut(cut: Step) -> None:
    """Raises if this `take` or `skip` and an earlier one divide a shuffle that is new in each epoch by default."""
    found = [one for one in _parts(cut, 0, through_repeat=False) if one[0] in _default_shuffles]
    kind = type(cut)
    other_kind = Stride if kind is Take else Take
    is_first = any(count == 1 for _, _, count, _ in found)
    # A function that builds the pipeline may be called once for each part, so equal pipelines count too.
    description = _description(cut.input) if is_first else 0
    size = cut.arguments["count" if kind is Take else "start"]
    leaks = is_first and (description, other_kind, size) in _live_cuts
    for shuffle, part, count, _ in found:
        earlier = _default_shuffles[shuffle]
        leaks |= count == 1 and other_kind in earlier.kinds
        leaks |= part.start in earlier.stops or part.stop in earlier.starts
    if leaks:
        raise InvalidArgument(
            "take() and skip() divide a shuffle that is new in each epoch, so each part would leak into the other. "
            "To divide the data once, write shuffle(seed=0, reshuffle=False) before them, and shuffle the training "
            "part again after them. If the parts are meant to change, write shuffle(reshuffle=True)"
        )
    if is_first:
        _live_cuts[description, kind, size] = cut
    for shuffle, part, count, _ in found:
        earlier = _default_shuffles[shuffle]
        if count == 1 and size:
            earlier.kinds.add(kind)
        if part.start < part.stop:
            earlier.starts.update({part.start} - {0})
            earlier.stops.update({part.stop} - {ENDLESS})


def _description(step: Step) -> int:
    arguments = {name: value for name, value in step.arguments.items() if name != "cache"}
    return hash((type(step), repr(arguments), *map(_description, step.inputs)))


def check_seeds(last: Step, plan: Plan) -> None:
    """Raises if `plan` and another live one read different parts of one fixed shuffle, under different seeds."""
    for shuffle, part, _, seed in _parts(last, plan.options.seed or 0, through_repeat=True):
        if shuffle.reshuffle or shuffle.seed is not None:
            continue
        plans = _running.setdefault(shuffle, weakref.WeakKeyDictionary())
        if _has_other_seed(plans, part, seed):
            gc.collect()  # a plan that the program has dropped may be in a cycle
        if _has_other_seed(plans, part, seed):
            raise InvalidArgument(
                "take() and skip() divide a shuffle whose parts run under different seeds, so the parts would share "
                "samples. Give that shuffle a seed of its own, as in shuffle(seed=0, reshuffle=False)"
            )
        plans.setdefault(plan, []).append((part, seed))


def _has_other_seed(plans: "weakref.WeakKeyDictionary[Plan, list[tuple[_Part, int]]]", part: _Part, seed: int) -> bool:
    return any(own != seed and other.is_apart_from(part) for parts in list(plans.values()) for other, own in parts)
