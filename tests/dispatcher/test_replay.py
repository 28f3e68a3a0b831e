"""Replay equals the live state: at every truncation of the journal, across compactions and restarts."""

import contextlib
import copy
import dataclasses
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dataservice import Dataset, errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.journal_pb2 import Update
from dataservice.dataset.dataset import plan_of
from dataservice.dispatcher.core import Dispatcher
from dataservice.dispatcher.journal_file import JournalFile
from dataservice.dispatcher.journal_format import encode_start, replay
from dataservice.dispatcher.state import State

DEFINITIONS = [types_pb2.DatasetDef(outline=plan_of(Dataset.range(size)).outline) for size in (5, 99)]
MODES = [types_pb2.DISTRIBUTED_EPOCH, types_pb2.PARALLEL_EPOCHS]
PICKS = st.integers(0, 3)

kinds_seen = set()


def pick(table, number):
    return list(table)[number % len(table)]


def serialized(updates):
    for update in updates:
        kinds_seen.add(update.WhichOneof("change"))
        yield update.SerializeToString()


class JournaledDispatcher(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path, self.now = Path(self.folder.name, "journal"), 0.0
        self.committed = State()
        self.restart()

    def teardown(self):
        self.folder.cleanup()

    @rule()
    def restart(self):
        """What was not committed is lost."""
        self.file, self.pending = JournalFile(self.path), []
        self.state = self.file.read()
        self.file.recover()
        assert self.state == self.committed
        self.core = Dispatcher(lambda: self.now, 10, 60, self.state)
        self.state.on_update = lambda update: self.pending.extend(serialized([update]))

    @initialize(mode=st.sampled_from(MODES))
    def start_a_job(self, mode):
        self.heartbeat(0, 0)
        self.join_job(0, mode, None)
        self.commit(compact=False)

    @rule(number=PICKS, transient=st.booleans())
    def register(self, number, transient):
        request = pb.RegisterDatasetRequest(dataset=pick(DEFINITIONS, number), transient=transient)
        self.dataset_id = self.core.register_dataset(request)

    @rule(dataset=PICKS, mode=st.sampled_from(MODES), key=st.none() | st.integers(0, 1))
    def join_job(self, dataset, mode, key):
        self.register(dataset, transient=True)
        job_key = None if key is None else pb.JobKey(name=f"{self.dataset_id} {mode}", index=key)
        request = pb.GetOrCreateJobRequest(dataset_id=self.dataset_id, processing_mode=mode, job_key=job_key)
        self.core.get_or_create_job(request)

    @precondition(lambda self: self.state.clients)
    @rule(number=PICKS)
    def release(self, number):
        self.core.release_job_client(pick(self.state.clients, number))

    @precondition(lambda self: self.state.jobs)
    @rule(number=PICKS)
    def cancel(self, number):
        self.core.cancel_job(pick(self.state.jobs, number))

    @rule(host=st.integers(0, 2), life=st.integers(0, 1))
    def heartbeat(self, host, life):
        self.core.register_worker(pb.WorkerInfo(worker_id=1 + 2 * host + life, address=f"w{host}", executors=1))

    @precondition(lambda self: self.state.tasks)
    @rule(number=PICKS, epoch=st.integers(0, 1), session=st.integers(0, 1))
    def lease(self, number, epoch, session):
        task_id = pick(self.state.tasks, number)
        job_id = self.state.tasks[task_id].job_id
        request = pb.GetSplitRequest(job_id=job_id, task_id=task_id, epoch=epoch, session=session, max_splits=1)
        with contextlib.suppress(errors.Unavailable):  # closed by a restart or a lost worker
            self.core.get_split(request, self.core.open(request), True)

    @precondition(lambda self: self.state.clients)
    @rule(number=PICKS, epoch=st.integers(0, 2), sequence=st.integers(1, 9), begins=st.booleans())
    def claim(self, number, epoch, sequence, begins):
        client = pick(self.state.clients, number)
        check_in = pb.CheckIn(token=client, sequence=sequence, epoch=epoch)
        self.core.claim_splits(pb.ClaimSplitsRequest(job_client_id=client, check_in=check_in, splits=2, begins=begins))

    @rule(seconds=st.sampled_from([6, 11, 61]))
    def wait(self, seconds):
        self.now += seconds
        self.core.collect()

    @precondition(lambda self: self.pending)
    @rule(compact=st.booleans())
    def commit(self, compact):
        before = self.path.read_bytes()
        self.file.commit(self.pending, list(serialized(self.state.snapshot())) if compact else None)
        after = self.path.read_bytes()
        if compact:
            for size in range(len(after)):
                with pytest.raises(errors.DataLoss):
                    replay(after[:size], "journal")
        else:
            assert after.startswith(before)  # so the shorter truncations have been tried
            for size in range(len(before), len(after)):
                found = replay(after[:size], "journal")
                assert (found.state, found.end) == (self.committed, len(before))
        assert replay(after, "journal").state == self.state
        self.pending.clear()
        self.committed = copy.deepcopy(dataclasses.replace(self.state, on_update=None))

    @invariant()
    def a_snapshot_gives_the_live_state(self):
        assert replay(encode_start(serialized(self.state.snapshot())), "journal").state == self.state

    @invariant()
    def every_job_has_a_client_and_a_task_on_every_worker(self):
        for job in self.state.jobs.values():
            assert job.clients
            assert sorted(task.worker_id for task in job.tasks.values()) == sorted(self.state.workers)


def test_replay_equals_the_live_state():
    run_state_machine_as_test(JournaledDispatcher, settings=settings(stateful_step_count=30))
    kinds = {field.name for field in Update.DESCRIPTOR.oneofs_by_name["change"].fields}
    assert kinds_seen == kinds, "every kind of update needs a rule that makes it"
