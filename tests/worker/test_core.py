"""Single cases on the worker's core. `tests/simulation` tries their interleavings."""

import collections
import sys
import threading

import pytest

from dataservice import Dataset, errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.dataset import plan_of
from dataservice.dataset.state.trace import size_row
from dataservice.worker.core import commands
from dataservice.worker.core.slots import SlotTable
from dataservice.worker.core.supervisor import Supervisor
from dataservice.worker.core.task import TaskDescription
from dataservice.worker.core_lock import CoreLock


def new_supervisor():
    return Supervisor(pb.WorkerInfo(address="worker", executors=1), lambda: 0.0, 0, sys.maxsize)


def take(supervisor, kind):
    found = [command for command in supervisor.commands if isinstance(command, kind)]
    for command in found:
        supervisor.commands.remove(command)
    return found


def with_task(dataset):
    supervisor = new_supervisor()
    definition = types_pb2.DatasetDef(outline=plan_of(dataset).outline)
    supervisor.add_task(TaskDescription(pb.TaskDef(task_id=1), definition, types_pb2.Secrets(), 10), file=0)
    supervisor.reader_joined(0, shares_memory=False, compression="")
    return supervisor


def test_a_shared_session_that_may_have_lost_a_lease_refuses_a_late_client_and_is_reported_again():
    supervisor = with_task(Dataset.range(99).map(abs))
    supervisor.handle(0, GetElementRequest(task_id=1, session=5, subscribe={"shared_session": 9}))
    (call,) = take(supervisor, commands.CallGetSplit)
    supervisor.leased(call.call, errors.Unavailable("the answer was lost"))
    supervisor.take_progress()  # and this report is lost too
    supervisor.commands.clear()

    supervisor.handle(0, GetElementRequest(task_id=1, session=6, subscribe={"shared_session": 9}))
    (refusal,) = supervisor.commands
    assert refusal.response.error.kind == "Unavailable"
    (ended,) = supervisor.take_progress().tasks[0].ended
    assert (ended.session, ended.closed) == (9, True)


def test_a_client_that_joined_late_does_not_make_the_worker_drop_a_later_lease_of_earlier_splits():
    supervisor = with_task(Dataset.range(999).map(abs))
    supervisor.handle(0, GetElementRequest(task_id=1, session=5, subscribe={"shared_session": 9}))
    supervisor.handle(0, GetElementRequest(task_id=1, session=6, subscribe={"shared_session": 9, "first_split": 4}))
    (call,) = take(supervisor, commands.CallGetSplit)
    supervisor.leased(call.call, pb.GetSplitResponse(readers=2, leases=[{"first_split": 4, "splits": 1}]))
    (run,) = take(supervisor, commands.StartRun)
    (call,) = take(supervisor, commands.CallGetSplit)
    supervisor.handle(0, GetElementRequest(task_id=1, session=6, passed=5))
    supervisor.run_ended(run.executor, types_pb2.Count(first_split=4, splits=1, bytes=9))

    supervisor.leased(call.call, pb.GetSplitResponse(readers=2, leases=[{"splits": 1, "backup": True}]))
    assert [run.message.run.first_split for run in take(supervisor, commands.StartRun)] == [0]


def test_a_file_is_closed_when_a_stranded_slot_loses_its_last_other_pin():
    queue = collections.deque()
    table = SlotTable(0, sys.maxsize, lambda: 0.0, queue)
    slot = table.take(0, 0)
    slot.pin_for_reader()
    table.close()
    table.strand(table.new_borrower(), [slot])
    assert commands.CloseFile(0) not in queue
    slot.unpin()
    assert list(map(type, queue)) == [commands.AddSlot, commands.CloseFile]


def test_a_shards_first_lease_runs_even_if_a_later_one_came_first_and_found_the_end():
    supervisor = with_task(Dataset.from_shards([3], range))
    supervisor.handle(0, GetElementRequest(task_id=1, session=5, subscribe={"address": {"stage": 1}}))
    supervisor.handle(0, GetElementRequest(task_id=1, session=5, awaited={"split": 0}))
    first_call, second_call = take(supervisor, commands.CallGetSplit)

    supervisor.leased(second_call.call, pb.GetSplitResponse(readers=1, leases=[{"first_split": 4, "splits": 4}]))
    (run,) = take(supervisor, commands.StartRun)
    supervisor.run_ended(run.executor, types_pb2.Count(first_split=4, splits=1, bytes=9, notes={"failure": b"past"}))
    assert not take(supervisor, commands.StartRun)

    supervisor.leased(first_call.call, pb.GetSplitResponse(readers=1, leases=[{"first_split": 0, "splits": 4}]))
    assert take(supervisor, commands.StartRun)[0].message.run.first_split == 0


def test_a_command_that_hangs_holds_up_no_event_and_the_later_commands_keep_their_order():
    reached = threading.Event()
    may_go_on = threading.Event()
    done = []

    def carry_out(command):
        reached.set()
        assert may_go_on.wait(60)
        done.append(type(command))

    core = CoreLock(with_task(Dataset.range(9)), carry_out)
    stuck = threading.Thread(target=core.carry_out_commands)
    stuck.start()
    assert reached.wait(60)
    with core as supervisor:
        supervisor.stop()
    assert done == []
    may_go_on.set()
    stuck.join()
    assert done[:3] == [commands.StartExecutor, commands.StopExecutor, commands.StopTemplate]


class Host:
    """A worker whose ranks all read on its machine, with batches that take a second each."""

    def __init__(self, ranks, executors, nodes=()):
        self.supervisor = supervisor = Supervisor(
            pb.WorkerInfo(address="worker", executors=executors),
            lambda: 0.0,
            1 << 30,
            sys.maxsize,
            dict.fromkeys(nodes, executors // 2),
        )
        definition = types_pb2.DatasetDef(outline=plan_of(Dataset.range(10**6).batch(4).map(abs)).outline)
        supervisor.add_task(TaskDescription(pb.TaskDef(task_id=1), definition, types_pb2.Secrets(), 10), file=0)
        for rank in range(ranks):
            supervisor.reader_joined(rank, shares_memory=True, compression="")
            supervisor.offer_file(rank, 1)
            supervisor.file_shared(*take(supervisor, commands.ShareFile), succeeded=True)
            subscribe = {"shared_session": 9, "job_client_id": rank + 1, "stride": ranks, "phase": rank}
            subscribe |= {"numa_node": nodes[rank]} if nodes else {}
            supervisor.handle(rank, GetElementRequest(task_id=1, session=100 + rank, subscribe=subscribe))
        (call,) = take(supervisor, commands.CallGetSplit)
        supervisor.leased(call.call, pb.GetSplitResponse(readers=ranks, alone=True, leases=[{"splits": 10**5}]))
        take(supervisor, commands.Send)
        self.runs, self.messages = [], []

    def compute(self, frames):
        """The ranks ack each message at once."""
        for number in range(frames):
            self.runs += take(self.supervisor, commands.StartRun)
            run = self.runs[number]
            first = run.message.run.first_split
            count = types_pb2.Count(first_split=first, splits=1, elements=1, bytes=999, seconds=1, sizes=size_row([0]))
            self.supervisor.run_ended(run.executor, count)
            for sent in take(self.supervisor, commands.Send):
                self.messages.append(sent)
                ack = {"session": sent.response.session, "ack_split": sent.response.part.first_split}
                self.supervisor.handle(sent.reader, GetElementRequest(task_id=1, **ack))


@pytest.mark.parametrize(("ranks", "executors"), [(8, 4), (8, 96), (64, 96)])
def test_a_frame_costs_one_message_however_many_ranks_there_are_and_is_handed_to_its_rank(ranks, executors):
    host = Host(ranks, executors)
    host.compute(320)
    assert len(host.messages) == 320
    assert all(sent.response.slot_bytes and not sent.response.read_only for sent in host.messages)


def test_a_ranks_batches_are_computed_on_its_numa_node_into_slots_of_that_node():
    nodes = [0, 0, 1, 1]
    host = Host(4, 8, nodes)
    host.compute(200)
    kept_to = {run.executor: run.message.run.numa_node for run in host.runs if run.message.run.HasField("numa_node")}
    assert sorted(kept_to.values()) == [0] * 4 + [1] * 4
    assert all(kept_to[run.executor] == nodes[run.message.run.first_split % 4] for run in host.runs)
    assert len({(run.slot, kept_to[run.executor]) for run in host.runs}) == len({run.slot for run in host.runs})


def test_a_numa_node_gets_no_more_executors_than_it_has_cores_and_the_others_work_too():
    host = Host(2, 8, [0, 0])
    host.compute(50)
    assert sum(run.message.run.HasField("numa_node") for run in host.runs) == 4
    assert len({run.executor for run in host.runs}) == 8
