"""Tells pipelines apart by their steps, plain arguments and functions' names, and says what differs."""

import dataclasses
import hashlib
import json
import re
from typing import Any, NamedTuple

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.former_files import InOnePart
from dataservice.dataset.steps.index import DeclareLength
from dataservice.dataset.steps.indexed_sources import Source
from dataservice.dataset.steps.mapping import IgnoreErrors, Map
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.step import Step

_OPTIONS = ""
_REST = "*"
_SPELLED_OUT = 420  # characters, which keeps the state of one source under 1 KB
_PLAIN = re.compile(r"[\w.,<>\[\]-]{1,28}", re.ASCII)
_WORDS = {
    "listing": "list of files or shards",
    "name": "function or type",
    "window": "buffer_size",
    "cut": "split size",
}


class Signature(NamedTuple):
    """What a resume may change stands apart from `steps`."""

    steps: dict[str, str]
    """By path, such as "Shuffle window=100"."""
    batch: int | None
    mixes: dict[str, dict[str, int]]


def final_batch(plan: Plan) -> Batch | None:
    step = plan.steps[-1]
    while isinstance(step, (Map, DeclareLength)):
        step = step.input
    return step if isinstance(step, Batch) else None


def signature_of(plan: Plan, short: bool = False) -> Signature:
    batch = final_batch(plan)
    mixes = {}
    options = {"seed": plan.options.seed or 0, "split_size": plan.options.split_size}
    steps = {_OPTIONS: _entry("Options", options | {"cut": plan.last.split_length if plan.last.tail else None})}
    for step in plan.steps:
        defaults = {field.name: field.default for field in dataclasses.fields(step)}
        arguments = {name: value for name, value in step.arguments.items() if value != defaults[name]}
        for name in ("cache", *step.unsigned):
            arguments.pop(name, None)
        if isinstance(step, Map):
            del arguments["threads"]
        elif isinstance(step, IgnoreErrors):
            del arguments["limit"]
        elif step is batch:
            del arguments["size"]
        elif isinstance(step, Mix) and step.may_change:
            mixes[plan.paths[step.number]] = step.shares
            del arguments["names"], arguments["weights"]
        elif isinstance(step, Boundary):
            arguments["cut"] = plan.stages[step.stage].split_length
        if not isinstance(step, (DeclareLength, InOnePart)):
            steps[plan.paths[step.number]] = _entry(type(step).__name__, arguments)
    if short and all(len(step.inputs) < 2 and not isinstance(step, Mix) for step in plan.steps):
        kept: list[str] = []
        room = _SPELLED_OUT
        for path, entry in steps.items():
            if (room := room - len(path) - len(entry) - 10) > 0 or len(kept) < 2:
                kept.append(path)
        steps = _folded(steps, kept)
    return Signature(steps, batch.size if batch else None, mixes)


def digest_of(plan: Plan) -> str:
    return hashlib.sha256(json.dumps([signature_of(plan)]).encode()).hexdigest()[:24]


def _entry(kind: str, arguments: dict[str, Any]) -> str:
    words = [kind]
    for name, value in sorted(arguments.items()):
        if value is not None and value is not False and value != "":
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            words.append(name if value is True else f"{name}={text if _PLAIN.fullmatch(text) else _digest(text)}")
    return " ".join(words)


def _digest(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]


def _folded(steps: dict[str, str], kept: list[str]) -> dict[str, str]:
    rest = {path: entry for path, entry in steps.items() if path not in kept}
    return {path: steps[path] for path in kept if path in steps} | ({_REST: _digest(json.dumps(rest))} if rest else {})


def difference(theirs: Signature, plan: Plan, strict: bool) -> str | None:
    """Such as "range(9) has the length 9 here, and 8 there". Unless `strict`, the allowed changes do not count."""
    ours = signature_of(plan)
    by_path = {plan.paths[step.number]: step for step in plan.steps}
    if strict and theirs.batch and ours.batch and theirs.batch != ours.batch:
        return f"the batch size is {ours.batch} here, and {theirs.batch} there"
    one_sided = []
    for path in ours.mixes.keys() & theirs.mixes.keys():
        here = ours.mixes[path]
        there = theirs.mixes[path]
        if strict and list(here.items()) != list(there.items()):
            return f"a mix has the weights {here} here, and {there} there"
        one_sided += [f"{path}{name!r}" for name in here.keys() ^ there.keys()]
    steps = _folded(ours.steps, list(theirs.steps)) if _REST in theirs.steps else ours.steps
    paths = [path for path in {**steps, **theirs.steps} if not path.startswith(tuple(one_sided))]
    differing = [path for path in paths if steps.get(path) != theirs.steps.get(path)]
    if not differing:
        return None
    if differing == [_REST]:
        return f"a step after {by_path[list(steps)[-2]].label} differs"
    # Paths count from the last step. The nearest one of another kind shows where a step was added or dropped.
    for path in reversed([path for path in differing if path in steps and path in theirs.steps and path != _REST]):
        if steps[path].split()[0] != theirs.steps[path].split()[0]:
            return f"this pipeline has {by_path[path].label} where that one has {_spelled(theirs.steps[path])}"
    found = [
        _argument(by_path.get(path), steps.get(path), theirs.steps.get(path)) for path in differing if path != _REST
    ]
    return min(found, key=lambda text: _WORDS["cut"] in text)  # which mostly follows from another difference


def _spelled(entry: str) -> str:
    kind, *words = entry.split()
    return f"{re.sub('(?<=.)(?=[A-Z])', '_', kind).lower()}({', '.join(words)})"


def _argument(step: Step | None, ours: str | None, theirs: str | None) -> str:
    if ours is None or theirs is None:
        return f"only {'that' if ours is None else 'this'} pipeline has {_spelled(ours or theirs or '')}"
    here, there = (
        {word.partition("=")[0]: word.partition("=")[2] or "set" for word in entry.split()} for entry in (ours, theirs)
    )
    name = min((name for name in here | there if here.get(name) != there.get(name)), key=lambda name: name == "cut")
    word = "length" if name == "size" and isinstance(step, Source) else _WORDS.get(name, name)
    subject = f"the {word}" if step is None else f"the {word} of {step.label}"
    values = here.get(name, "unset"), there.get(name, "unset")
    if name == "listing" or any(value.startswith("#") for value in values):
        return f"{subject} differs"
    return f"{subject} is {values[0]} here, and {values[1]} there"
