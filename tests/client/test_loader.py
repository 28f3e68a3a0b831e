import collections
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.elements import elements
from support.equality import assert_same
from support.processes import Gate, Tally, run_python, statuses, wait_until

import dataservice as ds
from dataservice import Dataset, errors

SHUFFLED = Dataset.range(200).shuffle()


def epoch(number):
    return list(SHUFFLED.with_options(epoch=number))


@settings(max_examples=settings().max_examples // 4)
@given(values=st.lists(elements, max_size=4), compression=st.sampled_from(["auto", "lz4", None]))
def test_every_kind_of_element_crosses_every_transport(cluster, transport, values, compression):
    dataset = Dataset.range(len(values)).map(lambda index: values[index])
    with dataset.distribute(cluster, transport=transport, compression=compression) as loader:
        assert_same(list(loader), values)


@pytest.mark.parametrize("compression", ["lz4", None])
def test_large_batches_are_writable_and_stay_valid_after_the_loader_is_gone(cluster, transport, compression):
    dataset = Dataset.range(96).map(lambda i: {"x": np.full((300, 300), i), "id": i}).batch(8)
    with dataset.with_options(split_size=8).distribute(cluster, transport=transport, compression=compression) as loader:
        kept = list(loader)
        for batch in loader:
            batch["x"][:] = -1
    wait_until(lambda: not statuses(cluster)[0].tasks)
    assert_same(kept, list(dataset))


def test_each_iterator_runs_the_next_epoch_from_its_first_element_on(cluster):
    with SHUFFLED.with_options(epoch=5).distribute(cluster) as loader:
        iter(loader)
        assert (loader.epoch, len(loader)) == (5, 200)
        assert [list(loader), list(loader)] == [epoch(5), epoch(6)]
        loader.set_epoch(1)
        assert (list(loader), loader.epoch) == (epoch(1), 2)


def test_after_a_break_comes_a_whole_new_epoch_and_the_old_work_is_dropped(cluster):
    with SHUFFLED.repeat().distribute(cluster) as loader:
        for _ in loader:
            break
        wait_until(lambda: not any(task.buffered_bytes for task in statuses(cluster)[0].tasks))
    with SHUFFLED.distribute(cluster) as loader:
        for _ in loader:
            break
        assert list(loader) == epoch(1)


def test_two_iterators_can_be_open_even_on_one_epoch(cluster):
    with SHUFFLED.distribute(cluster, prefetch_bytes=1) as loader:
        first = iter(loader)
        start = next(first)
        loader.set_epoch(0)
        assert list(loader) == [start, *first] == epoch(0)


def test_close_ends_a_waiting_loop_in_another_thread(cluster, transport, tmp_path):
    gate = Gate(tmp_path)
    loader = Dataset.range(3).map(lambda _: gate.wait()).distribute(cluster, transport=transport)
    with ThreadPoolExecutor(1) as thread:
        loop = thread.submit(list, loader)
        gate.wait_for_arrival()
        loader.close()
        assert isinstance(loop.exception(10), errors.Cancelled)
    gate.open()
    with pytest.raises(errors.Cancelled):
        iter(loader)


def test_a_class_sent_by_value_comes_back_as_itself_and_unchanged(cluster):
    @dataclasses.dataclass
    class Sample:
        x: int

        def double(self):
            return 2 * self.x

    method = Sample.double
    (batch,) = Dataset.range(3).map(Sample).batch(3).distribute(cluster)
    assert type(batch) is Sample
    assert Sample.double is method
    assert batch.double().tolist() == [0, 2, 4]


def test_another_program_can_read_a_registered_dataset_without_its_code(cluster):
    Row = collections.namedtuple("Row", "value")
    dataset = Dataset.range(10).map(Row).filter(lambda row: row.value % 2).batch(3)
    dataset_id = ds.register_dataset(cluster, dataset)
    assert ds.register_dataset(cluster, dataset) == dataset_id
    program = (
        f"import dataservice as ds; print(*ds.from_dataset_id({cluster.address!r}, {dataset_id!r}, transport='tcp'))"
    )
    assert run_python("-c", program).stdout == "Row(value=array([1, 3, 5])) Row(value=array([7, 9]))\n"


def test_no_user_code_runs_in_the_trainer_and_resplit_spreads_a_later_stage(clusters, tmp_path):
    tally = Tally(tmp_path)

    def meet(batch):
        tally.add(os.getpid())
        wait_until(lambda: len(set(tally.lines)) == 3)
        return batch

    one_split = Dataset.range(1).flat_map(lambda _: range(200)).resplit(2)
    pids = list(one_split.batch(2, collate=lambda rows: os.getpid()).map(meet).distribute(clusters(3)))
    assert len(set(pids)) == 3
    assert os.getpid() not in pids


def test_one_endless_shard_feeds_every_executor_and_is_opened_once(clusters, tmp_path):
    (tmp_path / "opened").mkdir()
    tally, opened = Tally(tmp_path), Tally(tmp_path / "opened", epoch=0)

    def read(shard):
        opened.add(shard)
        yield from range(10**9)

    def meet(record):
        if record % 32 == 0:
            tally.add(os.getpid())
            wait_until(lambda: len(set(tally.lines)) == 3)
        return record

    assert list(Dataset.from_shards(["a"], read).map(meet).take(999).distribute(clusters(3))) == list(range(999))
    assert opened.lines == ["a"]


def test_thousands_of_shards_of_any_size_come_in_order(clusters):
    dataset = Dataset.from_shards(range(3000), lambda n: range(n % 3 if n % 500 else 700)).shuffle(64).batch(50)
    assert_same(list(dataset.distribute(clusters(2))), list(dataset))


def test_setup_runs_once_in_each_executor(cluster, tmp_path):
    tally = Tally(tmp_path)
    with (
        Dataset.range(2000).map(lambda _, pid: pid, setup=lambda: tally.add(os.getpid())).distribute(cluster) as loader
    ):
        pids = {*loader, *loader}
    assert sorted(tally.lines) == sorted(set(tally.lines))
    assert {str(pid) for pid in pids} <= set(tally.lines)


def test_in_parallel_epochs_each_worker_adds_a_copy_with_its_own_seed(clusters):
    options = {"service": clusters(2), "processing_mode": ds.ProcessingMode.PARALLEL_EPOCHS}
    assert sorted(Dataset.range(3).distribute(**options)) == [0, 0, 1, 1, 2, 2]
    drawn = Dataset.range(90).random_map(lambda _, rng: (rng.random(), ds.context().seed)).filter(bool)
    for dataset in (drawn.take(50), drawn.take(50).map(tuple)):
        draws, seeds = zip(*dataset.distribute(**options), strict=True)
        assert (len(set(draws)), len(set(seeds))) == (100, 2)


def test_frameworks_convert_the_numeric_leaves(cluster):
    torch = pytest.importorskip("torch")
    dataset = Dataset.range(2).map(lambda i: {"a": np.ones(2, ">f4"), "t": torch.ones(1).bfloat16(), "s": "x"}).batch(2)
    for options in ({"service": cluster}, {"executors": 0}):
        (batch,) = dataset.distribute(framework="torch", **options)
        assert_same(batch, {"a": torch.ones(2, 2), "t": torch.ones(2, 1).bfloat16(), "s": ["x", "x"]})
        (batch,) = dataset.distribute(framework="numpy", **options)
        assert (type(batch["t"]), batch["t"].dtype.name) == (np.ndarray, "bfloat16")


def test_no_executors_means_this_process():
    with Dataset.range(2).map(lambda _: (os.getpid(), ds.context().epoch)).distribute(executors=0) as loader:
        assert [*loader, *loader] == [(os.getpid(), epoch) for epoch in (0, 0, 1, 1)]


def test_an_epoch_that_belies_a_declared_length_is_reported(cluster, caplog):
    assert len(list(Dataset.range(9).filter(bool).with_options(length=5).distribute(cluster))) == 8
    assert "epoch 0 had 8 elements, but len() says 5" in caplog.text


def test_a_reused_buffer_gives_the_same_inline_and_on_workers(cluster):
    def refill(_):
        buffer = np.zeros((2, 2), order="F")
        for value in range(3):
            buffer[:] = value
            yield {"x": buffer}

    dataset = Dataset.range(1).flat_map(refill).skip(0).map(lambda row: (row["x"][0, 0], row["x"].flags.c_contiguous))
    assert list(dataset) == list(dataset.distribute(cluster)) == [(0, True), (1, True), (2, True)]


def test_executors_agree_on_the_hash_of_a_string(clusters):
    assert (
        len(
            set(Dataset.range(1).map(lambda _: hash("word")).distribute(clusters(3), processing_mode="parallel_epochs"))
        )
        == 1
    )


def test_each_loader_has_the_variables_of_its_own_distribute_call(cluster, monkeypatch):
    dataset = Dataset.range(99).map(lambda _: os.environ.get("PART"))
    monkeypatch.setenv("PART", "train")
    with dataset.distribute(cluster) as train:
        assert set(train) == {"train"}
        monkeypatch.delenv("PART")
        assert (set(dataset.distribute(cluster)), set(train)) == ({None}, {"train"})


@pytest.mark.parametrize("ending", [lambda d: d, lambda d: d.map(abs)], ids=["in the client", "on workers"])
@pytest.mark.parametrize("join", [lambda d: d.repeat(3), lambda d: d.concatenate(d, d)], ids=["repeat", "concatenate"])
def test_short_passes_are_computed_side_by_side(tmp_path, join, ending):
    tally = Tally(tmp_path, epoch=0)

    def meet(_):
        tally.add(0)
        return wait_until(lambda: len(tally.lines) == 3)

    with ds.LocalCluster(1, executors=3) as cluster:
        assert list(ending(join(Dataset.range(1).filter(meet))).distribute(cluster)) == [0, 0, 0]


def test_the_stuck_splits_of_a_dropped_epoch_do_not_hold_up_the_next(tmp_path):
    gate = Gate(tmp_path)
    dataset = Dataset.range(99).map(lambda i: gate.wait() if i >= 32 and ds.context().epoch == 0 else i)
    with ds.LocalCluster(1, executors=1) as cluster, dataset.distribute(cluster, timeout=20) as loader:
        for _ in loader:
            gate.wait_for_arrival()
            break
        assert list(loader) == list(range(99))
