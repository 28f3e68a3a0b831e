"""What a planner has decided for each remote file, for this process's readers to look up."""

import bisect
import functools
import weakref
from typing import Final, Literal, TypeAlias

from dataservice.sources.cache.blocks import RemoteBlocks
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.files import Files
from dataservice.sources.source_file import File

IN_BLOCKS: Final = "in blocks"
"""The file passes through the cache in whole blocks."""


class Ranges:
    """Parts of one file that are requested exactly and held in memory, since the cache could not keep their blocks."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._requests: list[tuple[int, Task[bytes]]] = []

    def request(self, blocks: RemoteBlocks, start: int, stop: int) -> None:
        """The starts must increase."""
        self._starts.append(start)
        self._requests.append((stop, Task(functools.partial(_exactly, blocks, start, stop), is_urgent=True)))

    def take(self, start: int, stop: int) -> bytes | None:
        index = bisect.bisect_right(self._starts, start) - 1
        if index < 0 or self._requests[index][0] < stop:
            return None
        first = self._starts[index]
        return self._requests[index][1].result()[start - first : stop - first]

    def cancel(self) -> None:
        for _, task in self._requests:
            task.cancel()


def _exactly(blocks: RemoteBlocks, start: int, stop: int) -> bytes:
    return blocks.exactly(start, stop)[0]


FilePlan: TypeAlias = Ranges | Literal["in blocks"]
SourcePlan: TypeAlias = dict[str, FilePlan] | Literal["in blocks"]
"""By path. Nothing of a file that it lacks is worth a place in the cache."""

_plans: weakref.WeakKeyDictionary[Files, SourcePlan] = weakref.WeakKeyDictionary()


def set_plan(files: Files, plan: SourcePlan) -> None:
    former = _plans.get(files)
    _plans[files] = plan
    for one in former.values() if isinstance(former, dict) else ():
        if isinstance(one, Ranges):
            one.cancel()


def plan_of(files: Files, file: File) -> FilePlan | None:
    """None if no planner has spoken of these files."""
    plan = _plans.get(files)
    return plan.get(file.path, Ranges()) if isinstance(plan, dict) else plan
