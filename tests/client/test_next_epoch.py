import os
import signal

import numpy as np
import pytest
from support.equality import assert_same
from support.processes import Gate, Tally, statuses, wait_until

import dataservice as ds
from dataservice import Dataset
from dataservice.client import next_epoch

SHAPES = {
    "indexed": lambda data: data.batch(8),
    "filtered": lambda data: data.filter(lambda x: x % 3).batch(8),
    "staged": lambda data: data.filter(lambda x: x % 3).batch(8).map(np.sum),
}


def tallied(tally, size=100):
    def note(x):
        tally.add(f"{ds.context().epoch} {x}")
        return x

    return Dataset.range(size).shuffle().map(note)


def epochs_in(tally):
    return [int(line.split()[0]) for line in tally.lines]


def reference(shape, epoch):
    return list(SHAPES[shape](Dataset.range(100).shuffle()).with_options(epoch=epoch))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_next_epoch_is_begun_unasked_and_that_work_is_used(clusters, tmp_path, shape, workers):
    tally = Tally(tmp_path)
    with SHAPES[shape](tallied(tally)).distribute(clusters(workers)) as loader:
        assert_same(list(loader), reference(shape, 0))
        wait_until(lambda: 1 in epochs_in(tally))
        assert (loader.epoch, loader.state_dict()["position"]) == (1, 0)
        assert_same(list(loader), reference(shape, 1))
        if workers == 1:  # another worker may run a late split again
            assert epochs_in(tally).count(1) == 100


def test_it_is_begun_while_the_loop_is_still_in_the_last_batches(cluster, tmp_path):
    tally = Tally(tmp_path)
    with tallied(tally, 3200).batch(32).distribute(cluster) as loader:
        batches = iter(loader)
        for _ in range(100):
            next(batches)
        wait_until(lambda: 1 in epochs_in(tally))


def test_ranks_begin_it_together_and_compute_it_once(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(next_epoch, "_ANSWER_SECONDS", 30)
    tally = Tally(tmp_path)
    data = tallied(tally, 640).batch(8)
    options = {"job_name": tmp_path.name, "num_consumers": 2}
    with (
        data.distribute(cluster, consumer_index=0, **options) as first,
        data.distribute(cluster, consumer_index=1, **options) as second,
    ):
        for epoch in range(3):
            expected = list(Dataset.range(640).shuffle().batch(8).with_options(epoch=epoch))
            assert_same([batch for pair in zip(first, second, strict=True) for batch in pair], expected)
            wait_until(lambda epoch=epoch: epoch + 1 in epochs_in(tally))
    assert [epochs_in(tally).count(epoch) for epoch in range(3)] == [640] * 3


def test_a_wrong_guess_changes_no_batch_and_a_repeated_epoch_is_foreseen(cluster, tmp_path):
    tally = Tally(tmp_path)
    with tallied(tally).batch(8).distribute(cluster) as loader:
        state = loader.state_dict()
        for epoch in (0, 7, 7):
            loader.set_epoch(epoch)
            assert_same(list(loader), reference("indexed", epoch))
        wait_until(lambda: epochs_in(tally).count(7) > 200)
        loader.load_state_dict(state)
        assert_same(list(loader), reference("indexed", 0))


def test_a_position_restored_in_the_foreseen_epoch_is_kept(cluster):
    data = Dataset.range(100).shuffle().batch(8)
    with data.with_options(epoch=1).distribute(cluster) as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        batches.close()
    with data.distribute(cluster) as loader:
        list(loader)
        loader.load_state_dict(state)
        assert_same(list(loader), reference("indexed", 1)[1:])


def test_an_error_in_the_next_epoch_waits_for_its_place(cluster, tmp_path):
    tally = Tally(tmp_path)
    with tallied(tally, 3).map(lambda x: x // (1 - ds.context().epoch)).distribute(cluster) as loader:
        assert sorted(loader) == [0, 1, 2]
        wait_until(lambda: 1 in epochs_in(tally))
        with pytest.raises(ZeroDivisionError):
            list(loader)


def test_both_epochs_share_one_budget(cluster):
    data = Dataset.range(12).map(lambda i: np.full(1 << 20, i, np.uint8)).with_options(split_size=1)
    with data.distribute(cluster, prefetch_bytes=5 << 20) as loader:
        for _ in loader:
            assert sum(task.buffered_bytes for task in statuses(cluster)[0].tasks) <= 5 << 20
        wait_until(lambda: any(task.buffered_bytes for task in statuses(cluster)[0].tasks))


def test_a_budget_below_one_split_computes_nothing_unasked(cluster, tmp_path):
    def read(x):
        return (tmp_path / "data").read_text()

    with Dataset.range(64).map(read).distribute(cluster, prefetch_bytes=1) as loader:
        for text in ("old", "new", "newer"):
            (tmp_path / "data").write_text(text)
            assert set(loader) == {text}


def test_it_survives_the_loss_of_the_executor_that_began_it(tmp_path):
    gate = Gate(tmp_path)

    def stall(x):
        if ds.context().epoch == 1:
            gate.wait()
        return x

    with ds.LocalCluster(1, 1) as cluster, Dataset.range(100).map(stall).distribute(cluster) as loader:
        list(loader)
        gate.wait_for_arrival()
        os.kill(statuses(cluster)[0].executor_pids[0], signal.SIGKILL)
        gate.open()
        assert list(loader) == list(range(100))
