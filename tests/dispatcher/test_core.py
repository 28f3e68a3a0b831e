import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataservice import Dataset, errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import plan_of
from dataservice.dispatcher.core import Dispatcher
from dataservice.dispatcher.state import State


class Harness:
    def __init__(self):
        self.now = 0.0
        self.core = Dispatcher(lambda: self.now, worker_timeout=10, client_timeout=60)

    def restart(self):
        self.core = Dispatcher(lambda: self.now, worker_timeout=10, client_timeout=60, state=self.core.state)

    def job(self, dataset=None, transient=True, **options):
        definition = types_pb2.DatasetDef(outline=plan_of(dataset or Dataset.range(999)).outline)
        dataset_id = self.core.register_dataset(pb.RegisterDatasetRequest(dataset=definition, transient=transient))
        options.setdefault("processing_mode", types_pb2.DISTRIBUTED_EPOCH)
        return self.core.get_or_create_job(pb.GetOrCreateJobRequest(dataset_id=dataset_id, **options))

    def worker(self, name):
        return self.core.register_worker(pb.WorkerInfo(address=name, executors=1))

    def tasks(self, client):
        return self.core.get_tasks(pb.GetTasksRequest(job_client_id=client)).tasks

    def leases(self, task, max_splits, counts=(), epoch=0):
        request = pb.GetSplitRequest(
            job_id=task.job_id, task_id=task.task_id, max_splits=max_splits, counts=counts, epoch=epoch
        )
        return self.core.get_split(request, self.core.open(request), True).leases

    def wait(self, seconds):
        self.now += seconds
        self.core.collect()


@pytest.mark.parametrize("mode", [0, 9])
def test_an_unset_or_unknown_mode_is_refused_with_the_valid_ones(mode):
    with pytest.raises(errors.InvalidArgument, match="distributed_epoch and parallel_epochs"):
        Harness().job(processing_mode=mode)


def test_silent_workers_and_clients_are_dropped_and_a_transient_dataset_goes_with_its_job():
    harness = Harness()
    harness.worker("a")
    silent, polling = harness.job(), harness.job(Dataset.range(5), transient=False)
    harness.wait(9)
    assert len(harness.tasks(polling)) == 1
    harness.wait(2)
    assert not harness.tasks(polling)
    harness.wait(50)
    assert list(harness.core.state.clients) == [polling] != [silent]
    harness.core.client_hung_up(polling)
    harness.wait(3)
    assert not harness.core.state.jobs
    assert [dataset.transient for dataset in harness.core.state.datasets.values()] == [False]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=32, max_size=40))
def test_leases_cover_an_epoch_once_and_lowest_first(asks):
    harness = Harness()
    list(map(harness.worker, "abc"))
    tasks = harness.tasks(harness.job())
    leases = [lease for worker, size in asks for lease in harness.leases(tasks[worker], size)]
    assert [split for one in leases for split in range(one.first_split, one.first_split + one.splits)] == list(
        range(32)
    )


def test_a_later_split_is_leased_only_once_its_inputs_are_counted():
    harness = Harness()
    harness.worker("a")
    (task,) = harness.tasks(harness.job(Dataset.range(64).filter(bool).take(99).map(abs)))

    def stages(counts=()):
        return [(lease.address.stage, lease.first_split, lease.splits) for lease in harness.leases(task, 9, counts)]

    assert stages() == [(0, 0, 2)]
    assert stages([types_pb2.Count(first_split=1, splits=1, elements=32, bytes=9)]) == []
    assert stages([types_pb2.Count(first_split=0, splits=1, elements=5, bytes=9)]) == [(1, 0, 2)]


def test_after_a_restart_everyone_has_a_whole_timeout_to_come_back():
    harness = Harness()
    harness.worker("a")
    client = harness.job()
    (task,) = harness.tasks(client)
    harness.now += 1000
    harness.restart()
    harness.wait(9)
    assert list(harness.core.state.tasks) == [task.task_id]
    harness.wait(2)
    assert (harness.core.state.workers, list(harness.core.state.clients)) == ({}, [client])
    harness.wait(50)
    assert harness.core.state == State()


def test_after_a_restart_an_epoch_that_was_begun_does_not_hand_out_its_splits_again():
    harness = Harness()
    harness.worker("a")
    (task,) = harness.tasks(harness.job())
    harness.leases(task, 1)
    harness.restart()
    with pytest.raises(errors.Unavailable, match="dispatcher restarted"):
        harness.leases(task, 1)
    assert harness.leases(task, 1, epoch=1)[0].first_split == 0


def test_inputs_that_cannot_be_fetched_are_a_loss_only_while_their_reader_is_needed():
    harness = Harness()
    harness.worker("a")
    (task,) = harness.tasks(harness.job(Dataset.range(999).filter(bool).take(99).map(abs)))
    harness.leases(task, 1)
    fault = types_pb2.Error(kind="Unavailable", message="gone")
    harness.leases(task, 1, [types_pb2.Count(address=types_pb2.Address(pass_key=7), unfetched=fault)])
    with pytest.raises(errors.Unavailable, match="gone"):
        harness.leases(task, 1, [types_pb2.Count(unfetched=fault)])
