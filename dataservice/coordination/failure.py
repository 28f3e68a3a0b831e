"""A group's first error, and the words that name tasks in errors."""

import itertools
from collections.abc import Iterable
from typing import Any

from dataservice.errors import DataServiceError

_MOST_RUNS = 50


class GroupError(DataServiceError):
    """The first error of a group. It ends every open wait in every task, and every later call raises it.

    Args:
        message: What happened.
        source: The task at fault.

    Attributes:
        source: The task that reported the error or died. After a missed shutdown, the lowest task that did not come.
    """

    def __init__(self, message: str, source: int) -> None:
        super().__init__(message)
        self.source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.source)


def name_tasks(tasks: Iterable[int]) -> str:
    """Such as "task 3" or "tasks 0, 2-5"."""
    ordered = sorted(tasks)
    runs = [[task for _, task in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RUNS])
    more = sum(map(len, runs[_MOST_RUNS:]))
    return f"task{'s' if len(ordered) > 1 else ''} {shown}{f' and {more} more' if more else ''}"
