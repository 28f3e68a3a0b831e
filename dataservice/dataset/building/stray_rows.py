"""Refuses a pipeline that would deliver a table's row of units or totals as data.

A source notes such rows when it is built. Only the whole pipeline shows whether a later step removes them, so the
check runs when the pipeline is planned.
"""

from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.files import InterleaveFiles, ReadIndexedFiles, StreamFiles
from dataservice.dataset.steps.index import Stride, Take
from dataservice.dataset.steps.mapping import Filter, FlatMap, IgnoreErrors, Map
from dataservice.dataset.steps.regroup import MapSplit
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument

_MAY_DROP_ANY_ROW = (Filter, FlatMap, IgnoreErrors, MapSplit)
_KEEP_ORDER = (Boundary, InterleaveFiles, Map, Stride, Take)


def check(last: Step) -> None:
    pending: list[tuple[Step, frozenset[str]]] = [(last, frozenset())]
    while pending:
        step, ends_cut_off = pending.pop()
        if isinstance(step, _MAY_DROP_ANY_ROW):
            continue
        if isinstance(step, (ReadIndexedFiles, StreamFiles)):
            _check_source(step, ends_cut_off)
        elif isinstance(step, Take):
            ends_cut_off |= {"last"}
        elif isinstance(step, Stride) and step.stride == 1 and step.start:
            ends_cut_off |= {"first"}
        elif not isinstance(step, _KEEP_ORDER):
            ends_cut_off = frozenset()
        pending += [(source, ends_cut_off) for source in step.inputs]


def _check_source(source: ReadIndexedFiles | StreamFiles, ends_cut_off: frozenset[str]) -> None:
    """`skip` and `take` cut off the rows of only one file."""
    files = getattr(source.code, "files", None)
    for end, message in getattr(files, "stray_rows", {}).items():
        if end not in ends_cut_off or source.files > 1:
            raise InvalidArgument(message)
