import pickle

import pytest
from coordination.simulation import Simulation, failed, passed, waits

from dataservice.coordination import GroupError, limits
from dataservice.coordination.failure import name_tasks
from dataservice.errors import (
    Cancelled,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)


@pytest.fixture
def world():
    return Simulation()


def test_tasks_meet_and_each_gets_the_devices_of_all(world):
    a, b = world.group(2)
    first = b.meet("gpu:0", "gpu:1")
    assert waits(first)
    for call in (a.meet(), first):
        assert [list(listed.names) for listed in call.outcome.devices] == [[], ["gpu:0", "gpu:1"]]


def test_a_meeting_that_times_out_names_who_is_missing(world):
    call = world.join(1, 5).meet()
    world.advance(5)
    assert failed(call, DeadlineExceeded, "tasks 0, 2-4 did not call")


def test_a_name_can_be_used_for_one_barrier_after_another(world):
    a, b = world.group(2)
    first, second = a.barrier(), a.barrier()
    assert passed(b.barrier(), first)
    assert waits(second)
    assert passed(b.barrier(), second)


def test_a_barrier_fails_for_all_at_its_first_timeout_and_its_straggler_stays_in_step(world):
    a, b, late = world.group(3)
    calls = [a.barrier(timeout=8), b.barrier(timeout=2)]
    world.advance(2)
    retries = [a.barrier(), b.barrier()]
    for call in (*calls, late.barrier()):
        assert failed(call, DeadlineExceeded, "barrier 'step' of group 'job' timed out after 2 s: task 2 did not")
    assert waits(*retries)
    assert passed(late.barrier(), *retries)


@pytest.mark.parametrize("waiting_already", [True, False])
def test_a_cancelled_barrier_fails_once_for_each_other_task(world, waiting_already):
    a, b, c = world.group(3)
    early = a.barrier() if waiting_already else None
    assert passed(b.cancel())
    for call in (early or a.barrier(), c.barrier()):
        assert failed(call, Cancelled, "cancelled by task 1")
    assert passed(a.barrier(), b.barrier(), c.barrier())


def test_a_task_can_cancel_the_barrier_that_it_waits_at(world):
    a, b = world.group(2)
    call = a.barrier()
    a.cancel()
    assert failed(call, Cancelled)
    assert failed(b.barrier(), Cancelled)
    assert passed(a.barrier(), b.barrier())


def test_parts_of_a_group_have_barriers_of_their_own(world):
    a, b, c, d = world.group(4)
    left, right = a.barrier(tasks=[0, 1]), c.barrier(tasks=[2, 3])
    assert passed(b.barrier(tasks=[1, 0]), left)
    assert failed(d.barrier(), InvalidArgument, "is for tasks 2-3, but task 3 called it for tasks 0-3")
    assert failed(d.barrier(tasks=[0]), InvalidArgument, "include the caller")
    assert failed(d.barrier(tasks=[3, 4]), InvalidArgument, "below 4")
    a.cancel(tasks=[0, 1])
    assert failed(b.barrier(tasks=[0, 1]), Cancelled)
    assert passed(d.barrier(tasks=[2, 3]), right)


def test_a_get_waits_for_its_key_however_the_path_is_spelt(world):
    a, b = world.group(2)
    wanted, other = a.get("/data//id/"), a.get("data")
    b.insert("data/id", b"7")
    assert wanted.outcome.value.data == b"7"
    world.advance(5)
    assert failed(other, DeadlineExceeded, "the key 'data' within 5 s")


def test_a_key_is_overwritten_only_on_request(world):
    (a,) = world.group(1)
    a.insert("key", b"1")
    assert failed(a.insert("key", b"2"), FailedPrecondition, "overwrite=True")
    assert a.get("key").outcome.value.data == b"1"
    a.insert("key", b"3", overwrite=True)
    assert a.get("key").outcome.value.data == b"3"


def test_deleting_a_key_deletes_those_below_it_and_no_others(world):
    (a,) = world.group(1)
    keys = ["a", "a/b", "a/b/c", "ab", "b/a"]
    for key in keys:
        a.insert(key)
    a.delete("a/")
    assert [key for key in keys if passed(a.get(key))] == ["ab", "b/a"]


def test_the_first_error_ends_every_wait_and_sticks(world):
    a, b, c = world.group(3)
    calls = [a.barrier(), a.get("key"), a.meet(), c.shutdown(), a.heartbeat, b.heartbeat, c.heartbeat]
    b.report("out of memory")
    c.report("something else")
    for call in (*calls, a.barrier(), a.insert("key"), a.beat(), a.shutdown()):
        assert failed(call, GroupError, "task 1 reported: out of memory")
        assert call.outcome.source == 1


def test_groups_share_no_error_key_or_barrier(world):
    (a, _), (b, c) = world.group(2, "one"), world.group(2, "two")
    calls = [b.barrier(), c.get("key"), b.heartbeat]
    a.insert("key"), a.barrier(), a.report()
    assert waits(*calls)


def test_a_silent_task_fails_its_group_after_the_timeout_and_is_told_when_it_wakes(world):
    a, frozen = world.group(2)
    world.advance(9)
    earlier = a.heartbeat
    assert waits(a.beat())
    assert passed(earlier)
    world.advance(1.5)
    for call in (a.heartbeat, frozen.heartbeat, frozen.barrier()):
        assert failed(call, GroupError, "task 1 sent no heartbeat for 10 s")


def test_only_a_broken_heartbeat_counts_as_death(world):
    a, b = world.group(2)
    b.get("key").hang_up()
    assert waits(a.heartbeat)
    b.kill()
    assert failed(a.heartbeat, GroupError, "task 1 closed its connection")


def test_a_group_goes_with_its_shutdown_barrier(world):
    a, b = world.group(2)
    a.insert("key")
    first = a.shutdown()
    assert waits(first)
    assert passed(b.shutdown(), first)
    assert not world.core.groups
    assert waits(world.join(0, 3).get("key"))
    assert failed(a.insert("key"), NotFound)


def test_the_stragglers_of_a_shutdown_barrier_are_named_and_told(world):
    a, b, c = world.group(3)
    call = a.shutdown()
    world.advance(5)
    for told in (call, b.heartbeat, c.heartbeat):
        assert failed(told, GroupError, "shutdown barrier timed out after 5 s: tasks 1-2 did not arrive")
    assert call.outcome.source == 1


def test_a_reset_task_is_replaced_without_failing_the_group(world):
    a, old = world.group(2)
    a.insert("key"), a.meet("cpu"), old.meet("gpu:0")
    open_barrier = a.barrier()
    assert passed(old.reset())
    assert failed(open_barrier, FailedPrecondition, "task 1 has left")
    new = world.join(1, 2)
    assert failed(old.barrier(), NotFound)
    assert new.meet("gpu:1").outcome.devices[1].names == ["gpu:1"]
    assert passed(new.get("key"), a.barrier(), new.barrier())


def test_a_rerun_starts_at_once_beside_the_survivors_of_a_crash(world):
    survivor, crashed = world.group(2)
    crashed.kill()
    a, b = world.group(2)
    call = a.barrier()
    assert failed(survivor.barrier(), GroupError)
    survivor.reset()
    assert passed(b.barrier(), call)
    assert list(world.core.groups) == ["job"]


def test_a_latecomer_learns_the_error_while_a_task_is_left(world):
    a = world.join(0, 2)
    a.report()
    late = world.join(1, 2)
    a.beat(knows_error=True)
    assert failed(late.registration, GroupError, "task 0 reported")
    assert passed(world.join(1, 2).registration)


def test_a_rerun_is_not_taken_for_a_latecomer_of_tasks_that_are_dead(world):
    world.join(0, 2).report()
    early = world.join(1, 2)
    assert passed(world.join(0, 2).meet(), early.registration, early.meet())


@pytest.mark.parametrize(
    ("size", "message"), [(2, "task 1 of group 'job' is already running"), (3, "num_tasks=2, not 3")]
)
def test_a_second_job_of_the_same_name_is_refused_and_harms_nothing(world, size, message):
    a, b = world.group(2)
    second = world.join(1, size)
    b.beat()
    assert failed(second.registration, FailedPrecondition, message)
    assert passed(a.barrier(), b.barrier())


def test_a_new_incarnation_takes_over_from_one_that_stays_silent(world):
    a, old = world.group(2)
    new, impatient = world.join(1, 2), world.join(1, 2, timeout=3)
    world.advance(6)
    a.beat()
    assert failed(impatient.registration, DeadlineExceeded, "earlier tasks hold the name")
    assert waits(new.registration)
    world.advance(6)
    assert passed(new.registration, new.insert("key"))
    assert failed(old.insert("key"), GroupError, "task 1 sent no heartbeat")


def test_a_registration_can_be_sent_twice(world):
    (a,) = world.group(1)
    assert passed(a.send(a.registration.request))
    assert waits(a.heartbeat)


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan")])
def test_no_timeout_means_none(world, timeout):
    a, _ = world.group(2)
    calls = [a.barrier(timeout=timeout), a.get("key", timeout), a.meet(timeout=timeout), a.shutdown(timeout)]
    calls += [world.join(0, 1, "other", **{name: timeout}).registration for name in ("timeout", "heartbeat_timeout")]
    assert all(failed(call, InvalidArgument, "Every wait has a deadline") for call in calls)


def test_what_is_too_large_is_refused_and_the_group_goes_on(world):
    (a,) = world.group(1)
    long = "é" * (limits.MAX_NAME_BYTES // 2 + 1)
    for call in (a.insert(long), a.insert("//"), a.barrier(long), a.barrier(""), world.join(0, 1, long).registration):
        assert failed(call, InvalidArgument)
    for task, size in ((0, 0), (1, 1), (0, limits.MAX_TASKS + 1)):
        assert failed(world.join(task, size, "other").registration, InvalidArgument)
    assert failed(a.insert("key", bytes(limits.MAX_VALUE_BYTES + 1)), ResourceExhausted)
    assert failed(a.meet(*["gpu"] * limits.MAX_DEVICES_BYTES), ResourceExhausted)
    assert passed(a.insert("key", bytes(limits.MAX_VALUE_BYTES)), a.shutdown())


@pytest.mark.parametrize(("limit", "value"), [("MAX_KEYS", 2), ("MAX_STORE_BYTES", 25)])
def test_a_full_store_has_room_again_after_a_delete(world, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    (a,) = world.group(1)
    assert passed(a.insert("a", bytes(9)), a.insert("b", bytes(9)), a.insert("b", bytes(9), overwrite=True))
    assert failed(a.insert("c", bytes(9)), ResourceExhausted, "no room for the key 'c'")
    assert passed(a.delete("a"), a.insert("c", bytes(9)))


def test_the_groups_share_the_services_room(world, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERVICE_BYTES", 15)
    (a,), b = world.group(1), world.join(0, 1, "other")
    assert passed(a.insert("a", bytes(9)))
    assert failed(b.insert("b", bytes(9)), ResourceExhausted, "all its groups together")
    assert passed(a.shutdown(), b.insert("b", bytes(9)))


def test_only_unfinished_barriers_count_towards_their_limit(world, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BARRIERS", 2)
    a, b = world.group(2)
    assert all(passed(a.barrier(name), b.barrier(name)) for name in "abcde")
    assert waits(a.barrier("x"), a.barrier("y"))
    assert failed(a.barrier("z"), ResourceExhausted, "such as 'x'")


def test_a_full_service_has_room_again_when_a_group_ends(world, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUPS", 1)
    (a,) = world.group(1)
    assert failed(world.join(0, 1, "other").registration, ResourceExhausted)
    assert passed(a.shutdown(), world.join(0, 1, "other").registration)


def test_a_long_list_of_tasks_is_cut_short():
    assert name_tasks(range(0, 1000, 2)).endswith("96, 98 and 450 more")


def test_a_group_error_survives_pickling():
    error = pickle.loads(pickle.dumps(GroupError("task 3 died", 3)))
    assert (str(error), error.source) == ("task 3 died", 3)


@pytest.mark.parametrize("rerun", [False, True])
def test_an_error_reaches_a_task_that_comes_after_all_others_have_left_unless_it_starts_a_new_run(world, rerun):
    first = world.join(0, 2)
    first.report("no such file")
    first.reset()
    tasks = [world.join(task, 2) for task in (1, 0)[: 1 + rerun]]
    call = tasks[0].get("key", timeout=99)
    for _ in range(2):
        world.advance(6)
        for task in tasks:
            task.beat()
    assert waits(call) if rerun else failed(call, GroupError, "task 0 reported: no such file")
