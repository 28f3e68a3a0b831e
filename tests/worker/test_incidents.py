"""What a worker's core reports of executors that are stuck or have crashed, on a clock of the test's own."""

import pickle
import sys

from dataservice import Dataset
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.dataset import plan_of
from dataservice.worker.core import commands
from dataservice.worker.core.crashes import Death
from dataservice.worker.core.supervisor import Supervisor
from dataservice.worker.core.task import TaskDescription

OPTION = "a value in storage_options"


class Worker:
    """Its one executor has begun a run of job 42."""

    def __init__(self):
        self.now = 0.0
        self.core = Supervisor(pb.WorkerInfo(address="worker", executors=1), lambda: self.now, 0, sys.maxsize)
        definition = types_pb2.DatasetDef(outline=plan_of(Dataset.range(999).map(abs)).outline)
        secrets = types_pb2.Secrets(code_cuts=[{"data": pickle.dumps({"key": OPTION})}])
        self.core.add_task(TaskDescription(pb.TaskDef(task_id=1, job_id=42), definition, secrets, 10), file=0)
        self.core.reader_joined(0, shares_memory=False, compression="")
        self.core.handle(0, GetElementRequest(task_id=1, session=5, subscribe={"shared_session": 9}))
        (call,) = self.take(commands.CallGetSplit)
        self.core.leased(call.call, pb.GetSplitResponse(readers=1, leases=[{"splits": 1}]))
        self.executor = self.take(commands.StartRun)[0].executor

    def take(self, kind):
        found = [command for command in self.core.commands if isinstance(command, kind)]
        self.core.commands.clear()
        return found

    def tick(self, seconds, sample):
        self.now += seconds
        self.core.tick({self.executor: sample})


def test_an_executor_is_busy_while_it_is_stuck_and_that_time_counts_once():
    worker = Worker()
    worker.tick(30, sample=7)
    assert worker.core.load().busy_seconds == 30
    worker.core.run_ended(worker.executor, types_pb2.Count(splits=1, bytes=9, seconds=28))
    worker.tick(10, sample=7)
    assert worker.core.load().busy_seconds == 30
    assert worker.core.take_progress().tasks[0].worker_seconds == 28, "no other job has taken any time"


def test_only_an_executor_that_stays_at_one_sample_is_stuck_and_its_stack_is_seldom_asked_for():
    worker = Worker()
    for sample in range(8):
        worker.tick(4, sample)
    assert not worker.take(commands.RequestStack)
    for _ in range(50):
        worker.tick(1, sample=7)
    assert len(worker.take(commands.RequestStack)) == 1
    worker.core.stack_read(worker.executor, "in decode")
    assert list(worker.core.load().stuck) == [
        pb.StuckExecutor(job_id=42, place="at sample 7", seconds=50, stack="in decode")
    ]
    worker.tick(1, sample=8)
    assert not worker.core.load().stuck_count


def test_a_crash_is_reported_without_secrets_until_it_is_confirmed():
    worker = Worker()
    worker.core.executor_ended(worker.executor, Death("was killed", 3, "in decode", f"OSError: {OPTION} is wrong"))
    worker.now += 2
    expected = pb.Crash(
        number=1, job_id=42, cause="was killed at sample 3", detail="in decode\nOSError: *** is wrong", age_seconds=2
    )
    assert worker.core.unconfirmed_crashes() == worker.core.unconfirmed_crashes() == [expected]
    worker.core.confirm_crashes(1)
    worker.core.delete_task(1)
    worker.core.executor_ended(worker.executor, Death("exited", 0))
    assert not worker.core.unconfirmed_crashes(), "an executor that was told to stop has not crashed"
