"""Single cases on the worker's core. `tests/simulation` tries their interleavings."""

import sys
import threading

from dataservice import Dataset
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.dataset import plan_of
from dataservice.worker.core import commands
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


def test_a_shards_first_lease_runs_even_if_a_later_one_came_first_and_found_the_end():
    supervisor = new_supervisor()
    dataset = types_pb2.DatasetDef(outline=plan_of(Dataset.from_shards([3], range)).outline)
    supervisor.add_task(TaskDescription(pb.TaskDef(task_id=1), dataset, types_pb2.Secrets(), 10), file=0)
    supervisor.reader_joined(0, shares_memory=False, compression="")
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

    core = CoreLock(new_supervisor(), carry_out)
    stuck = threading.Thread(target=core.carry_out_commands)
    stuck.start()
    assert reached.wait(60)
    with core as supervisor:
        supervisor.stop()
    assert done == []
    may_go_on.set()
    stuck.join()
    assert done == [commands.StartExecutor, commands.StopExecutor]
