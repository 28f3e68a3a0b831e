"""The printed form of a pipeline, as text and as a table for a notebook. It runs no user code and reads no URL."""

import html
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from dataservice import nest
from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.run import element_spec, inline
from dataservice.dataset.run.rank_slice import TakeTurns
from dataservice.dataset.snapshot.by_shard import SnapshotShards, Ungroup
from dataservice.dataset.snapshot.indexed import Snapshot
from dataservice.dataset.snapshot.staged import AsEpochZero, StagedSnapshot
from dataservice.dataset.steps.boundary import Boundary, Spread, own_steps
from dataservice.dataset.steps.file_order import InterleaveIndexedFiles
from dataservice.dataset.steps.files import ReadIndexedFiles
from dataservice.dataset.steps.index import Shuffle, Stride
from dataservice.dataset.steps.indexed_sources import FromArrays, Range
from dataservice.dataset.steps.revised import Revised
from dataservice.dataset.steps.sample import Sample
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step
from dataservice.redaction import redact

_MOST_STEPS = 60
_MOST_BRANCHES = 8
_MOST_FIELDS = 40
_LONGEST_LABEL = 200
_CHEAP_BYTES = 16 << 20
_CHEAP_SAMPLES = 4096
_CHEAP_WEIGHTS = 1 << 20
_UNKNOWN_FIELDS = "not known until an element has been computed. Dataset.element_spec does that"
_NOT_WRITTEN = (AsEpochZero, InterleaveIndexedFiles, Revised, Spread, TakeTurns, Ungroup)

known_specs: "weakref.WeakKeyDictionary[Plan, Any]" = weakref.WeakKeyDictionary()
"""What `element_spec` has found, for the dataset and for its loaders."""


class _Row(NamedTuple):
    indent: int
    label: str
    length: str


def _length(length: int | None) -> str:
    if length is None:
        return "unknown"
    return "endless" if length == ENDLESS else f"{length:,}"


def _label(step: Step) -> str | None:
    """As the user would write the step. None for a step that nobody wrote. `Step.label` goes into stored data."""
    if isinstance(step, _NOT_WRITTEN) or (isinstance(step, Interleave) and step.width <= 1):
        return None
    if isinstance(step, StagedSnapshot):
        return f"snapshot({step.folder})"
    if isinstance(step, Boundary):
        return None if step.split_size is None else f"resplit({step.split_size})"
    if isinstance(step, Stride) and step.start >= step.stride > 1:
        return f"[{step.start}::{step.stride}]"
    if type(step) is Shuffle:
        given = {"buffer_size": step.window, "seed": step.seed, "reshuffle": None if step.reshuffle else False}
        return f"shuffle({', '.join(f'{name}={value}' for name, value in given.items() if value is not None)})"
    return step.label


def _rows(step: Step, indent: int = 0) -> Iterator[_Row]:
    """Inputs first. Those of a step that joins several are indented."""
    if isinstance(step, (Snapshot, SnapshotShards)) and step.code is not None:
        before = step.earlier().steps[-1]
        yield from _rows(before.input if isinstance(step, SnapshotShards) else before, indent)
    for source in step.inputs[:_MOST_BRANCHES]:
        yield from _rows(source, indent + 1 if len(step.inputs) > 1 else indent)
    if len(step.inputs) > _MOST_BRANCHES:
        yield _Row(indent + 1, f"... and {len(step.inputs) - _MOST_BRANCHES:,} more datasets", "")
    if (label := _label(step)) is not None:
        label = redact(label)
        label = label if len(label) <= _LONGEST_LABEL else f"{label[:_LONGEST_LABEL]}..."
        yield _Row(indent, f"{label} [cached]" if step.cache else label, _length(step.length))


def _is_cheap_step(step: Step) -> bool:
    if isinstance(step, Sample):
        return step.replace or (step.input.length or 0) <= _CHEAP_WEIGHTS
    if isinstance(step, ReadIndexedFiles):
        return step.code is not None and not (step.may_fetch_ahead or step.may_draw)
    if isinstance(step, (FromArrays, InterleaveIndexedFiles, Shuffle)):
        return step.code is not None or not step.has_code
    return not step.has_code and bool(step.inputs or isinstance(step, Range))


def _bytes_of(element: Any) -> int:
    sizes: list[int] = []
    nest.map_leaves(
        lambda leaf: sizes.append(len(leaf) if isinstance(leaf, (str, bytes)) else getattr(leaf, "nbytes", 8)), element
    )
    return sum(sizes)


def _cheap_spec(last: Step, options: Options) -> Any:
    """None unless a few small elements can be read from memory or a local file, with no user code."""
    if not last.indexed or last.step_count > _MOST_STEPS or not all(map(_is_cheap_step, own_steps(last))):
        return None
    samples = 1
    for step in own_steps(last):
        samples *= getattr(step, "size", 1) if step.inputs else 1
    if samples > _CHEAP_SAMPLES:
        return None
    try:
        for source in own_steps(last):
            is_read = source.length and not source.inputs
            if is_read and samples * _bytes_of(inline.element_at(Plan.of(source, options), 0, 0)) > _CHEAP_BYTES:
                return None
        return element_spec.examine(Plan.of(last, options))
    except Exception:  # iterating will raise it. Printing must not
        return None


class Summary:
    """Of the pipeline that ends in `last`. `spec` is that of its elements, if it is known."""

    def __init__(self, kind: str, last: Step, options: Options, spec: Any = None, notes: tuple[str, ...] = ()) -> None:
        size = f"{_length(last.length)} element{'' if last.length == 1 else 's'}"
        size = {None: "unknown length", ENDLESS: "endless"}.get(last.length, size)
        given = [f"{name}={value}" for name, value in vars(options).items() if value is not None]
        self._title = f"{kind}: {', '.join([size, *notes, *given])}"
        self._steps = list(itertools.islice(_rows(last), _MOST_STEPS + 1))
        if len(self._steps) > _MOST_STEPS:
            self._steps[-1] = _Row(0, "... and further steps. explain() lists them all", "")
        spec = _cheap_spec(last, options) if spec is None else spec
        self._fields: list[tuple[str, str]] | None = None
        if spec is not None:
            fields = itertools.islice(element_spec.fields_of(spec), _MOST_FIELDS + 1)
            self._fields = [(path or "(element)", repr(leaf)) for path, leaf in fields]
            if len(self._fields) > _MOST_FIELDS:
                self._fields[-1] = ("...", "and further fields")

    def text(self) -> str:
        lines = [self._title, "  steps:"]
        lines += [f"    {'  ' * row.indent}{row.label}" for row in self._steps]
        if self._fields is None:
            lines.append(f"  fields: {_UNKNOWN_FIELDS}")
        else:
            lines += ["  fields:", *(f"    {path}: {leaf}" for path, leaf in self._fields)]
        return "\n".join(lines)

    def html(self) -> str:
        rows = [_html_row("th", "Step", "Elements")]
        rows += [_html_row("td", "  " * row.indent + row.label, row.length) for row in self._steps]
        rows.append(_html_row("th", "Field", "Type and shape"))
        fields = [(_UNKNOWN_FIELDS, "")] if self._fields is None else self._fields
        rows += [_html_row("td", *field) for field in fields]
        return f"<table><caption>{html.escape(self._title)}</caption>{''.join(rows)}</table>"


def _html_row(tag: str, *cells: str) -> str:
    style = "text-align: left; white-space: pre-wrap"
    return "<tr>" + "".join(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"
