from coordination.simulation import Simulation, passed, waits
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination import GroupError

NAMES = st.sampled_from(["one", "two"])
KEYS = st.sampled_from(["a", "a/b", "b"])
TIMEOUTS = st.sampled_from([1, 5, 30])
PICKS = st.integers(0, 5)


class AnyHistory(RuleBasedStateMachine):
    """Tasks of two names join, call, die and leave in any order, and go on calling after that."""

    def __init__(self):
        super().__init__()
        self.world, self.tasks = Simulation(), []
        self.members, self.first_errors, self.stores = {}, {}, {}

    def pick(self, number):
        return self.tasks[-1 - number % len(self.tasks)]

    def healthy_group_of(self, task):
        member = self.world.core.members.get(task.incarnation)
        return member.group if member is not None and member.group.error is None else None

    def calls_in(self, group, kind):
        """By task."""
        found = {task: [] for task in range(group.size)}
        for call in self.world.calls:
            member = self.members.get(call.request.incarnation)
            if isinstance(call.request, kind) and member is not None and member.group is group:
                found[member.task].append(call)
        return found.values()

    @initialize(size=st.integers(1, 3))
    def start(self, size):
        self.tasks += self.world.group(size, "one")

    @rule(name=NAMES, size=st.integers(1, 3), task=PICKS, timeout=TIMEOUTS)
    def join(self, name, size, task, timeout):
        self.tasks.append(self.world.join(task % size, size, name, timeout))

    @rule(number=PICKS, knows_error=st.booleans())
    def beat(self, number, knows_error):
        self.pick(number).beat(knows_error)

    @rule(number=PICKS, action=st.sampled_from(["barrier", "meet", "shutdown"]), timeout=TIMEOUTS)
    def wait(self, number, action, timeout):
        getattr(self.pick(number), action)(timeout=timeout)

    @rule(number=PICKS, action=st.sampled_from(["cancel", "kill", "report", "reset"]))
    def disturb(self, number, action):
        getattr(self.pick(number), action)()

    @precondition(lambda self: self.world.waiting())
    @rule(number=PICKS)
    def hang_up(self, number):
        waiting = self.world.waiting()
        waiting[number % len(waiting)].hang_up()

    @rule(number=PICKS, key=KEYS, action=st.sampled_from(["insert", "get", "delete"]))
    def use_the_store(self, number, key, action):
        task = self.pick(number)
        group, value = self.healthy_group_of(task), str(len(self.world.calls)).encode()
        call = task.insert(key, value, overwrite=True) if action == "insert" else getattr(task, action)(key)
        model = self.stores.setdefault(group, {})
        if group is None:
            assert isinstance(call.outcome, Exception)
        elif action == "insert":
            model[key] = value
        elif action == "delete":
            self.stores[group] = {kept: data for kept, data in model.items() if not f"{kept}/".startswith(f"{key}/")}
        else:
            assert call.outcome.value.data == model[key] if key in model else waits(call)

    @rule(seconds=st.sampled_from([1, 4, 11]))
    def advance(self, seconds):
        self.world.advance(seconds)

    @invariant()
    def groups_and_members_agree(self):
        core = self.world.core
        self.members.update(core.members)
        for group in core.groups.values():
            assert group.members
            assert all(member.incarnation in core.members for member in group.members.values())
        for member in core.members.values():
            assert member.group.members[member.task] is member
            assert member.group.error is not None or core.groups[member.group.name] is member.group
            assert self.world.now - member.heard_at <= member.heartbeat_timeout

    @invariant()
    def every_wait_has_an_end(self):
        for call in self.world.waiting():
            member = self.world.core.members.get(call.request.incarnation)
            if isinstance(call.request, pb.TaskHeartbeatRequest):
                assert member.heartbeat is call
                assert member.group.error is None or call.request.knows_error
                continue
            assert self.world.now < call.sent_at + call.timeout
            if not isinstance(call.request, pb.RegisterTaskRequest):
                assert member.group.error is None
            if isinstance(call.request, pb.GetKeyValueRequest):
                assert call.request.key not in self.stores.get(member.group, {})

    @invariant()
    def a_group_has_one_error_and_it_is_its_own(self):
        for call in self.world.calls:
            if isinstance(call.outcome, GroupError) and call.request.incarnation in self.members:
                group = self.members[call.request.incarnation].group
                assert self.first_errors.setdefault(group, call.outcome) is call.outcome is group.error

    @invariant()
    def a_wait_for_everyone_passes_only_when_everyone_came(self):
        for group in {member.group for member in self.members.values()}:
            for kind in (pb.WaitForAllTasksRequest, pb.ShutdownTaskRequest, pb.BarrierRequest):
                calls = self.calls_in(group, kind)
                most_passed = max(sum(map(passed, own)) for own in calls)
                assert min(map(len, calls)) >= (most_passed if kind is pb.BarrierRequest else min(most_passed, 1))
                assert not all(any(map(waits, own)) for own in calls)

    def teardown(self):
        for _ in range(len(self.tasks) + 3):  # each waiting registration may start one more group
            self.world.advance(11)
        assert not self.world.waiting()
        assert not self.world.core.groups
        assert not self.world.core.members


TestAnyHistory = AnyHistory.TestCase
TestAnyHistory.settings = settings(stateful_step_count=30)
