import contextlib
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.nvml import GIB, Card, uuid_of
from support.processes import wait_until

from dataservice import errors
from dataservice.devices.background import BackgroundAllocator
from dataservice.devices.gpu import Gpu
from dataservice.devices.grants import SAME_MEMORY_BYTES, Grants, choose
from dataservice.devices.inventory import Inventory


def indices(gpus):
    return [gpu.index for gpu in gpus]


class Watched(threading.Event):
    """Tells when a request has begun to wait."""

    awaited = False

    def wait(self, timeout=None):
        self.awaited = True
        return super().wait(timeout)


def test_a_grant_is_exclusive_and_listed(host, allocators):
    host.has(Card(), Card(), Card(), Card())
    allocator = allocators("0,1,3")
    first, second = allocator.assign("train", 2), allocator.assign("test", 1)
    assert (indices(first.allowed), indices(first.denied), indices(second.allowed)) == ([0, 1], [2, 3], [3])
    assert first.environment == {"CUDA_VISIBLE_DEVICES": f"{uuid_of(0)},{uuid_of(1)}"}
    assert [(gpu.index, gpu.minor) for gpu in allocator.assigned("train")] == [(0, 3), (1, 2)]
    assert (allocator.assigned(), allocator.free_count()) == (allocator.allowed(), 0)
    allocator.release("train")
    allocator.release("train")
    assert (indices(allocator.assigned()), allocator.assigned("train"), allocator.free_count()) == ([3], (), 2)


def test_zero_denies_all(host, allocators):
    host.has(Card(), Card())
    none = allocators([1]).assign("a", 0)
    assert (none.allowed, indices(none.denied), none.environment) == ((), [0, 1], {"CUDA_VISIBLE_DEVICES": ""})


def test_a_repeated_request_does_not_double_the_grant(host, allocators):
    host.has(Card(), Card(), Card())
    allocator = allocators()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(allocator.assign, "aaaa", [1] * 4))) == 1
    with pytest.raises(errors.FailedPrecondition, match="'a' asks for 2 GPUs, but holds 1"):
        allocator.assign("a", 2)
    allocator.mark_stopping("a")
    with pytest.raises(errors.FailedPrecondition, match="shutting down"):
        allocator.assign("a", 1)
    assert allocator.free_count() == 2


def test_free_memory_counts_first_and_closeness_second(host, allocators):
    cards = [Card(nvlink=1), Card(nvlink=1), Card(nvlink=2), Card(), Card(nvlink=2, numa_node=1, free=80 * GIB - 999)]
    host.has(*cards)
    allocator = allocators()
    cards[0].free = 9 * GIB  # a trainer starts
    host.has(*cards)
    assert [indices(allocator.assign(owner, 2).allowed) for owner in "ab"] == [[2, 4], [1, 3]]


def test_mig_instances_are_granted_singly(host, allocators):
    host.has(Card(instances=(5 * GIB, 20 * GIB)))
    allocator = allocators()
    with pytest.raises(errors.ResourceExhausted, match="only singly"):
        allocator.assign("a", 2)
    assert [allocator.assign(owner, 1).allowed[0].uuid for owner in "ab"] == [uuid_of(0, 1), uuid_of(0, 0)]


def test_too_few_fail_at_once_if_waiting_would_not_help(host, allocators):
    host.has(Card(), Card(), Card())
    allocator, cancel = allocators(), Watched()
    allocator.assign("stays", 1)
    allocator.assign("leaves", 1)
    allocator.mark_stopping("leaves")
    with pytest.raises(errors.ResourceExhausted, match="'new': 3 requested, 1 available; 2 granted"):
        allocator.assign("new", 3, cancel=cancel)
    assert not cancel.awaited
    with pytest.raises(errors.DeadlineExceeded, match="2 requested, 1 available"):
        allocator.assign("new", 2, timeout=0.01)
    assert allocator.free_count() == 1


@pytest.mark.parametrize("end", ["release", "cancel", "close"])
def test_a_request_waits_for_an_owner_that_is_shutting_down(host, allocators, end):
    host.has(Card())
    holder, waiter, cancel = allocators(), allocators(), Watched()
    holder.assign("old", 1)
    holder.mark_stopping("old")
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(waiter.assign, "new", 1, cancel=cancel)
        wait_until(lambda: cancel.awaited)
        {"release": lambda: holder.release("old"), "cancel": cancel.set, "close": waiter.close}[end]()
    assert isinstance(request.exception(), type(None) if end == "release" else errors.Cancelled)
    assert len(waiter.assigned("new")) == (end == "release")


@pytest.mark.parametrize(
    ("owner", "count", "timeout", "culprit"),
    [("", 1, 1, "owner"), (7, 1, 1, "owner"), ("a", -1, 1, "count"), ("a", True, 1, "count"), ("a", 1, 121, "timeout")],
)
def test_a_wrong_argument_is_named(host, allocators, owner, count, timeout, culprit):
    host.has(Card())
    with pytest.raises((TypeError, errors.InvalidArgument), match=f"^{culprit} must"):
        allocators().assign(owner, count, timeout=timeout)


def test_in_the_background_a_waiting_request_holds_up_no_other(host, allocators):
    host.has(Card(), Card())
    answers, lock = queue.SimpleQueue(), threading.Lock()

    def ask(owner, count):
        def done(answer):
            with lock:
                answers.put((owner, indices(answer.allowed) if hasattr(answer, "allowed") else type(answer)))

        background.assign(owner, count, done)

    with contextlib.closing(BackgroundAllocator(allocators())) as background, lock:  # as a supervisor holds it
        ask("old", 2)
        ask("early", 1)
        background.mark_stopping("old")
        ask("impatient", 1)
        ask("patient", 2)
        ask("none", 0)
        background.release("impatient")
        background.release("old")
        background.mark_stopping("patient")
        ask("late", 1)
    assert [answers.get_nowait() for _ in range(answers.qsize())] == [
        ("old", [0, 1]),
        ("early", errors.ResourceExhausted),
        ("none", []),
        ("impatient", errors.Cancelled),
        ("patient", [0, 1]),
        ("late", errors.Cancelled),
    ]
    assert allocators().free_count() == 2
    with pytest.raises(errors.Cancelled, match="closed"):
        ask("after", 1)


def test_in_the_background_a_release_is_tried_until_it_is_stored(host, allocators, caplog):
    host.has(Card())
    allocator = allocators()
    allocator.assign("a", 1)
    host.ledger.rename(host.ledger.with_name("moved"))
    host.ledger.touch()
    with contextlib.closing(BackgroundAllocator(allocator)) as background:
        background.release("a")
        wait_until(lambda: "stay granted" in caplog.text)
        assert allocator.assigned("a")
        host.ledger.unlink()
        wait_until(lambda: not allocator.assigned("a"))


STEPS = st.tuples(st.integers(0, 1), st.sampled_from("abc"), st.sampled_from(["stop", "release", 1, 2, 3]))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=6), st.lists(STEPS, max_size=20))
def test_two_allocators_never_share_a_gpu_nor_pass_over_a_much_emptier_one(levels, steps):
    gpus = tuple(Gpu(f"GPU-{index}", index) for index in range(len(levels)))
    memory = {gpu.uuid: level * SAME_MEMORY_BYTES for gpu, level in zip(gpus, levels, strict=True)}
    records, held = [{}, {}], []
    for who, owner, action in steps:
        grants = Grants(Inventory(gpus, gpus), records[who], list(records[1 - who].values()))
        staying = sum(len(grant.uuids) for record in records for grant in record.values() if not grant.stopping)
        if action in ("stop", "release"):
            records[who] = grants.stopping(owner) if action == "stop" else grants.releasing(owner)
        elif owner in records[who]:
            continue
        elif action > len(gpus) - staying:
            with pytest.raises(errors.ResourceExhausted):
                grants.candidates(owner, action)
        elif action > len(gpus) - len(held):
            assert grants.candidates(owner, action) is None
        else:
            free = grants.candidates(owner, action)
            chosen = choose(free, action, memory)
            assert len(chosen) == action
            for taken, left in itertools.product(chosen, set(free) - set(chosen)):
                assert memory[left.uuid] - memory[taken.uuid] <= 2 * SAME_MEMORY_BYTES
            records[who] = grants.granting(owner, chosen)
        held = [uuid for record in records for grant in record.values() for uuid in grant.uuids]
        assert len(held) == len(set(held))
