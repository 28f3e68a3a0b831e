"""The coordination service's decisions: calls in and answers out, with a clock and no I/O."""

from collections.abc import Callable
from typing import Any

from dataservice import arguments
from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination import limits
from dataservice.coordination.call import DONE, Call
from dataservice.coordination.failure import GroupError
from dataservice.coordination.group import Group, Member
from dataservice.errors import (
    DataServiceError,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from dataservice.wire.text import valid_text

_REMEMBERED = 4 * limits.MAX_TASKS
_LATE_SECONDS = 300.0


class Coordinator:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.groups: dict[str, Group] = {}
        """A failed group whose name has been taken over lives on through its members alone."""
        self.members: dict[int, Member] = {}
        """By incarnation."""
        self._dropped: dict[int, GroupError] = {}
        """What to tell a dropped incarnation if it calls again, as a frozen task does when it wakes."""
        self._failed_early: dict[str, tuple[Group, float]] = {}
        """By name, the groups that failed and emptied before all their tasks had come, and when."""
        self._latecomers: dict[Group, tuple[Group, float]] = {}
        """New groups that may be only the rest of such a one, and when that is taken as settled."""

    def receive(self, request: Any, call: Call) -> None:
        """Answers the call, or keeps it until something else does."""
        try:
            if hasattr(request, "timeout"):
                call.set_timeout(request.timeout)
            if isinstance(request, pb.RegisterTaskRequest):
                self._register(request, call)
            elif request.incarnation in self._dropped:
                call.answer(self._dropped[request.incarnation])
            elif request.incarnation in self.members:
                self._serve(self.members[request.incarnation], request, call)
            else:
                raise NotFound(
                    "the service does not know this incarnation: the task has left, or the service restarted"
                )
        except DataServiceError as error:
            call.answer(error)

    def collect(self) -> None:
        """Drops the tasks that have been silent for too long, the longest silent first."""
        now = self._clock()
        silent = [member for member in self.members.values() if now - member.heard_at > member.heartbeat_timeout]
        for member in sorted(silent, key=lambda member: member.heard_at):
            self._drop(
                member,
                f"sent no heartbeat for {member.heartbeat_timeout:g} s. It is frozen or cut off, "
                "or held the GIL that long and needs a longer heartbeat_timeout",
            )
        for group, (failed, at) in list(self._latecomers.items()):
            if at <= now:
                del self._latecomers[group]
                group.take_over_error(failed)
        self._failed_early = {name: one for name, one in self._failed_early.items() if now - one[1] < _LATE_SECONDS}

    def _serve(self, member: Member, request: Any, call: Call) -> None:
        group = member.group
        call.wait_in(member.calls)
        match request:
            case pb.TaskHeartbeatRequest():
                self._heartbeat(member, request.knows_error, call)
            case pb.ResetTaskRequest():
                call.answer(DONE)
                self._remove(member)
            case pb.ShutdownTaskRequest() if group.error is not None:
                self._remove(member)
            case _ if group.error is not None:
                call.answer(group.error)
            case pb.ShutdownTaskRequest():
                if group.reach_shutdown(member.task, call):
                    self._remove(*group.members.values())
            case pb.ReportErrorToServiceRequest():
                group.fail(member.task, f"task {member.task} reported: {valid_text(request.message, 1500)}")
            case pb.WaitForAllTasksRequest():
                group.meet(member.task, request.devices, call)
            case pb.BarrierRequest():
                group.barriers.arrive(request.name, member.task, request.tasks, call)
            case pb.CancelBarrierRequest():
                group.barriers.cancel(request.name, member.task, request.tasks)
                call.answer(DONE)
            case pb.InsertKeyValueRequest():
                elsewhere = sum(other.store.size for other in self.groups.values() if other is not group)
                group.store.insert(request.key, request.value, request.overwrite, elsewhere)
                call.answer(DONE)
            case pb.GetKeyValueRequest():
                group.store.get(request.key, call)
            case pb.DeleteKeyValueRequest():
                group.store.delete(request.key)
                call.answer(DONE)

    def _register(self, request: pb.RegisterTaskRequest, call: Call) -> None:
        _check_registration(request)
        group = self.groups.get(request.group)
        if request.incarnation in self._dropped:
            call.answer(self._dropped[request.incarnation])
        elif request.incarnation in self.members:  # a retry, whose first answer was lost
            call.answer(DONE)
        elif group is None or _is_next_run(request, group):
            self._found(request, call)
            if group is not None:
                self._retry_claims(group)
        elif group.error is None and request.num_tasks == group.size and request.task not in group.members:
            self._admit(group, request, call)
        else:
            # Only a heartbeat, or the lack of one, tells a running job from one whose machines have just crashed.
            call.wait_in(group.claims, request)
            call.on_timeout = lambda: call.answer(
                DeadlineExceeded(
                    f"task {request.task} could not join group {request.group!r} within {call.timeout:g} s: earlier "
                    "tasks hold the name. Wait for their heartbeat timeout, or use another name"
                )
            )

    def _found(self, request: pb.RegisterTaskRequest, call: Call) -> None:
        if request.group not in self.groups and len(self.groups) >= limits.MAX_GROUPS:
            raise ResourceExhausted(
                f"cannot start group {request.group!r}: the service has its limit of {limits.MAX_GROUPS} groups. "
                "Wait for one to end, or use another service"
            )
        group = self.groups[request.group] = Group(request.group, request.num_tasks)
        failed, _ = self._failed_early.pop(request.group, (None, 0))
        if failed is not None and not _is_next_run(request, failed):
            self._latecomers[group] = failed, self._clock() + request.heartbeat_timeout
        self._admit(group, request, call)

    def _admit(self, group: Group, request: pb.RegisterTaskRequest, call: Call) -> None:
        member = Member(group, request.task, request.incarnation, request.heartbeat_timeout, self._clock())
        self.members[member.incarnation] = member
        group.add(member)
        if group in self._latecomers and request.task in self._latecomers[group][0].seen:  # so it is a new run
            del self._latecomers[group]
        call.answer(DONE)

    def _heartbeat(self, member: Member, knows_error: bool, call: Call) -> None:
        group = member.group
        earlier = member.heartbeat
        member.heard_at = self._clock()
        member.heartbeat = call
        call.on_hang_up = lambda: self._drop(member, "closed its connection without a shutdown. See its own output")
        if earlier is not None:
            earlier.answer(DONE)
        if group.error is not None:
            self._retry_claims(group)  # the group may have failed since they were made
            if not knows_error:
                call.answer(group.error)
        for claim, request in list(group.claims.items()):
            if (refusal := _refusal(request, member)) is not None:
                claim.answer(refusal)
                if group.error is not None:
                    group.seen.add(request.task)

    def _drop(self, member: Member, reason: str) -> None:
        member.group.fail(member.task, f"task {member.task} {reason}")
        assert member.group.error is not None
        self._dropped[member.incarnation] = member.group.error
        if len(self._dropped) > _REMEMBERED:
            del self._dropped[next(iter(self._dropped))]
        self._remove(member)

    def _remove(self, *members: Member) -> None:
        """They are all of one group."""
        group = members[0].group
        for member in members:
            group.remove(member)
            del self.members[member.incarnation]
        if not group.members and self.groups.get(group.name) is group:
            del self.groups[group.name]
            failed, _ = self._latecomers.pop(group, (None, 0))
            if group.error is not None and len(group.seen) < group.size and len(self._failed_early) < limits.MAX_GROUPS:
                remains = Group(group.name, group.size)  # without its keys
                remains.seen = group.seen | (failed.seen if failed else set())
                remains.error = group.error
                self._failed_early[group.name] = remains, self._clock()
        self._retry_claims(group)

    def _retry_claims(self, group: Group) -> None:
        claims = list(group.claims.items())
        group.claims.clear()
        for call, request in claims:
            self.receive(request, call)


def _check_registration(request: pb.RegisterTaskRequest) -> None:
    limits.name("a group's name", request.group)
    limits.seconds("heartbeat_timeout", request.heartbeat_timeout)
    arguments.integer("num_tasks", request.num_tasks, 1, limits.MAX_TASKS)
    arguments.integer("task", request.task, 0, request.num_tasks - 1)
    if not request.incarnation:
        raise InvalidArgument("an incarnation must be a random number other than 0")


def _is_next_run(request: pb.RegisterTaskRequest, group: Group) -> bool:
    """A failed group gives up its name to anyone but a latecomer of its own."""
    return group.error is not None and (request.task in group.seen or request.num_tasks != group.size)


def _refusal(request: pb.RegisterTaskRequest, alive: Member) -> DataServiceError | None:
    """What it means for a waiting registration that this member is alive."""
    group = alive.group
    if group.error is not None:
        return group.error
    if request.num_tasks != group.size:
        return FailedPrecondition(
            f"group {group.name!r} is running with num_tasks={group.size}, not {request.num_tasks}. "
            "Give all its tasks the same number, and each job a name of its own"
        )
    if request.task == alive.task:
        return FailedPrecondition(
            f"task {request.task} of group {group.name!r} is already running. "
            "Give each task a number of its own, and each job a name of its own"
        )
    return None
