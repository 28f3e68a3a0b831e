"""One group of tasks: who is in it, how they meet at the start and the end, and its first error."""

from collections.abc import Container
from dataclasses import dataclass, field

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination import limits
from dataservice.coordination.barriers import Barriers
from dataservice.coordination.call import DONE, Call, answer_all
from dataservice.coordination.failure import GroupError, name_tasks
from dataservice.coordination.store import Store
from dataservice.errors import Cancelled, DeadlineExceeded


@dataclass(eq=False)
class Member:
    """One incarnation of a task."""

    group: "Group"
    task: int
    incarnation: int
    heartbeat_timeout: float
    heard_at: float
    heartbeat: Call | None = None
    calls: dict[Call, None] = field(default_factory=dict)
    """All that are unanswered, the heartbeat too."""


class Group:
    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.members: dict[int, Member] = {}
        self.seen: set[int] = set()
        """The tasks that have ever joined, or have been told the error on arrival."""
        self.claims: dict[Call, pb.RegisterTaskRequest] = {}
        """Registrations that wait to learn whether the members in their way are alive."""
        self.error: GroupError | None = None
        self.store = Store(name)
        self.barriers = Barriers(name, size)
        self._devices: dict[int, pb.GroupTaskDevices] = {}
        self._meeting: dict[Call, None] = {}
        self._ending: set[int] = set()
        self._shutdowns: dict[Call, None] = {}

    def add(self, member: Member) -> None:
        self.members[member.task] = member
        self.seen.add(member.task)

    def remove(self, member: Member) -> None:
        answer_all(member.calls, self.error or Cancelled(f"task {member.task} has left group {self.name!r}"))
        del self.members[member.task]
        self._devices.pop(member.task, None)
        self._ending.discard(member.task)
        if self.error is None:
            self.barriers.excuse(member.task)

    def fail(self, source: int, reason: str) -> None:
        """Only answers calls that are already open, so no task can delay another."""
        self._fail(GroupError(f"group {self.name!r} failed: {reason}", source))

    def take_over_error(self, failed: "Group") -> None:
        """Its tasks have turned out to be that group's latecomers."""
        self.seen |= failed.seen
        self._fail(failed.error)

    def _fail(self, error: GroupError | None) -> None:
        if self.error is None and error is not None:
            self.error = error
            for member in self.members.values():
                answer_all(member.calls, self.error)

    def meet(self, task: int, devices: pb.GroupTaskDevices, call: Call) -> None:
        self._devices[task] = limits.devices(devices)
        call.wait_in(self._meeting)
        call.on_timeout = lambda: call.answer(
            DeadlineExceeded(
                f"group {self.name!r} did not meet within {call.timeout:g} s: "
                f"{name_tasks(self._others_than(self._devices))} did not call wait_for_all_tasks"
            )
        )
        if len(self._devices) == self.size:
            answer_all(self._meeting, pb.CoordinationReply(devices=[self._devices[at] for at in range(self.size)]))

    def reach_shutdown(self, task: int, call: Call) -> bool:
        """Whether this task is the last, so that the shutdown barrier passes."""

        def fail() -> None:
            missing = self._others_than(self._ending)
            reason = f"its shutdown barrier timed out after {call.timeout:g} s: {name_tasks(missing)} did not arrive"
            self.fail(missing[0], reason)

        self._ending.add(task)
        call.wait_in(self._shutdowns)
        call.on_timeout = fail
        if len(self._ending) < self.size:
            return False
        answer_all(self._shutdowns, DONE)
        return True

    def _others_than(self, tasks: Container[int]) -> list[int]:
        return [task for task in range(self.size) if task not in tasks]
