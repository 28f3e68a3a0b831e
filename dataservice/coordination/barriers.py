"""One group's named barriers. A task's n-th call of a name meets the n-th call of the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dataservice.coordination import limits
from dataservice.coordination.call import DONE, Call, answer_all
from dataservice.coordination.failure import name_tasks
from dataservice.errors import (
    Cancelled,
    DataServiceError,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
)


@dataclass(eq=False)
class _Use:
    """One use of a name. If it fails it is kept for its stragglers, so that they stay in step with the others."""

    name: str
    tasks: frozenset[int]
    missing: set[int]
    calls: dict[Call, None] = field(default_factory=dict)
    error: DataServiceError | None = None

    def fail(self, error: DataServiceError) -> None:
        if self.error is None:
            self.error = error
            answer_all(self.calls, error)


class Barriers:
    def __init__(self, group: str, size: int) -> None:
        self._group = group
        self._everyone = frozenset(range(size))
        self._uses: dict[str, list[_Use]] = {}
        """Oldest first, and only those that some task has yet to reach, so that passed barriers cost nothing."""

    def arrive(self, name: str, task: int, tasks: Sequence[int], call: Call) -> None:
        expected = self._checked_tasks(name, task, tasks)
        use = next((use for use in self._uses.get(name, ()) if task in use.missing), None) or self._open(name, expected)
        if use.error is None and use.tasks is not expected and use.tasks != expected:
            raise InvalidArgument(
                f"{self._title(name)} is for {name_tasks(use.tasks)}, but task {task} called it for "
                f"{name_tasks(expected)}. Pass the same tasks everywhere"
            )
        call.wait_in(use.calls)
        call.on_timeout = lambda: use.fail(
            DeadlineExceeded(
                f"{self._title(name)} timed out after {call.timeout:g} s: {name_tasks(use.missing)} did not arrive"
            )
        )
        self._count(use, task)
        if use.error is not None or not use.missing:
            answer_all(use.calls, use.error or DONE)

    def cancel(self, name: str, task: int, tasks: Sequence[int]) -> None:
        """Fails the open uses that the task is part of. If there is none, the next use by `tasks`."""
        expected = self._checked_tasks(name, task, tasks)
        uses = self._uses.get(name, [])
        mine = [use for use in uses if task in use.tasks and (use.error is None or task in use.missing)]
        for use in mine or [self._open(name, expected)]:
            use.fail(Cancelled(f"{self._title(name)} was cancelled by task {task}"))
            self._count(use, task)

    def excuse(self, task: int) -> None:
        """Fails the open barriers of a task that has left. Its next incarnation starts after them."""
        for use in [use for uses in self._uses.values() for use in uses if task in use.tasks]:
            use.fail(FailedPrecondition(f"{self._title(use.name)} cannot pass, because task {task} has left"))
            self._count(use, task)

    def _checked_tasks(self, name: str, task: int, tasks: Sequence[int]) -> frozenset[int]:
        limits.name("a barrier's name", name)
        expected = frozenset(tasks) or self._everyone
        if tasks and (task not in expected or not expected <= self._everyone):
            raise InvalidArgument(
                f"task {task} called {self._title(name)} for {name_tasks(expected)}. "
                f"They must include the caller, and be below {len(self._everyone)}"
            )
        return expected

    def _open(self, name: str, tasks: frozenset[int]) -> _Use:
        if sum(map(len, self._uses.values())) >= limits.MAX_BARRIERS:
            raise ResourceExhausted(
                f"cannot open {self._title(name)}: {limits.MAX_BARRIERS} others have not been reached by all their "
                f"tasks, such as {next(iter(self._uses))!r}. Have every task call the same barriers"
            )
        use = _Use(name, tasks, set(tasks))
        self._uses.setdefault(name, []).append(use)
        return use

    def _count(self, use: _Use, task: int) -> None:
        use.missing.discard(task)
        if not use.missing:
            self._uses[use.name].remove(use)
            if not self._uses[use.name]:
                del self._uses[use.name]

    def _title(self, name: str) -> str:
        return f"barrier {name!r} of group {self._group!r}"
