"""While the loop is busy, the receiving threads make its next batches. Nothing that it sees may show that."""

import threading
import tracemalloc

import numpy as np
import pytest
from support.equality import assert_same
from support.processes import Tally, run_python, statuses, wait_until, write_script

import dataservice as ds
from dataservice import Dataset

SHAPES = {
    "indexed": lambda data: data.batch(8),
    "in the client": lambda data: data.filter(lambda row: row[0] % 3).batch(8),
    "staged": lambda data: data.filter(lambda row: row[0] % 3).batch(8).map(np.negative),
    "skipping": lambda data: data.map(lambda row: row + 1 // int(row[0] % 50)).ignore_errors().batch(8),
    "mixed": lambda data: Dataset.mix([data.filter(np.any), data.filter(np.all).take(30).repeat(3)]).batch(8),
}


def rows(count=600):
    """Large enough for an epoch to take more frames than the budget holds."""
    return Dataset.range(count).shuffle().map(lambda index: np.full(1 << 14, index))


def step(service):
    """Takes a few milliseconds without the GIL, as a step on an accelerator does."""
    statuses(service)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_busy_loop_gets_the_inline_batches_and_states(clusters, shape):
    data, cluster = SHAPES[shape](rows()), clusters(2)
    with data.distribute(executors=0) as inline, data.distribute(cluster, framework="numpy") as loader:
        for _ in range(2):
            for expected, batch in zip(inline, loader, strict=True):
                step(cluster)
                assert_same(batch, expected)
                assert loader.state_dict() == inline.state_dict()


def test_busy_ranks_get_their_shares(cluster, transport, tmp_path):
    data = rows(200).batch(4)
    options = {"job_name": tmp_path.name, "num_consumers": 2, "transport": transport, "framework": "numpy"}
    with (
        data.distribute(cluster, consumer_index=0, **options) as first,
        data.distribute(cluster, consumer_index=1, **options) as second,
    ):
        batches = [batch for pair in zip(first, second, strict=True) for batch in step(cluster) or pair]
    assert_same(batches, list(data))


@pytest.mark.parametrize("shape", ["indexed", "in the client"])
def test_a_paused_loop_stops_the_workers_and_each_batch_that_it_takes_frees_room(cluster, transport, shape, tmp_path):
    tally, per_batch = Tally(tmp_path), {"indexed": 8, "in the client": 12}[shape]
    data = SHAPES[shape](Dataset.range(10_000).map(lambda index: np.full(150_000, tally.add(index))))
    with data.with_options(split_size=8).distribute(cluster, transport=transport) as loader:
        batches = iter(loader)
        for taken in range(1, 8):
            next(batches)
            wait_until(lambda taken=taken: len(tally.lines) >= taken * per_batch + 4 * 8)
        assert len(list(Dataset.range(999).map(abs).distribute(cluster))) == 999
        assert len(tally.lines) <= 7 * per_batch + 8 * 8


def test_an_error_comes_after_the_batches_that_were_ready(cluster):
    data, seen = rows(400).enumerate().map(lambda pair: pair[1] + 1 // (pair[0] - 333)).batch(8), 0
    with data.distribute(cluster) as loader, pytest.raises(ZeroDivisionError):  # noqa: PT012
        for _ in loader:
            seen += 1
            step(cluster)
    assert seen == 333 // 8


@pytest.mark.parametrize("at", range(0, 18, 3))
def test_a_lost_connection_does_not_hide_an_error_that_lies_ahead(cluster, at):
    kept = Dataset.range(150).map(lambda index: np.full(2000, index)).filter(lambda row: row[0] % 3)
    data, seen = kept.map(lambda row: row + 1 // int(row[0] - 115)).batch(4).with_options(split_size=2), 0
    with data.distribute(cluster, timeout=60) as loader, pytest.raises(ZeroDivisionError):  # noqa: PT012
        for _ in loader:
            step(cluster)
            if seen == at:
                (link,) = loader._job.links.by_task.values()
                (connection := link.connection).close()
                wait_until(lambda link=link, connection=connection: link.connection not in (None, connection))
            seen += 1
    assert seen == 19


@pytest.mark.linux
def test_a_stage_in_the_client_copies_little_ahead_of_a_window_that_has_all_come(cluster):
    data = Dataset.range(400).map(lambda index: np.full(500_000, index, np.uint16)).filter(len).shuffle(300).batch(10)
    tracemalloc.start()
    try:
        with data.distribute(cluster, transport="shm") as loader:
            for _ in loader:
                for _ in range(3):
                    step(cluster)
        assert tracemalloc.get_traced_memory()[1] < 120e6  # of 400
    finally:
        tracemalloc.stop()


def test_a_batch_taken_in_inference_mode_leaves_the_later_ones_fit_for_training(cluster):
    torch = pytest.importorskip("torch")
    data = Dataset.range(400).map(lambda index: np.full(512, index)).batch(4)
    with data.distribute(cluster, framework="torch") as loader:
        list(loader)
        wait_until(lambda: any(task.buffered_bytes for task in statuses(cluster)[0].tasks))
        with torch.inference_mode():
            next(batches := iter(loader))
        assert not any(batch.is_inference() for batch in batches)


def test_a_worker_may_die_while_batches_are_ready(servers):
    dispatcher = servers.dispatcher()
    workers = [servers.worker(dispatcher) for _ in range(2)]
    data = rows(2000).batch(8)
    with data.distribute(dispatcher.address, framework="numpy") as loader:
        batches, expected = iter(loader), iter(data)
        for _ in range(20):
            assert_same(next(batches), next(expected))
            step(dispatcher)
        workers[0].kill()
        for batch, wanted in zip(batches, expected, strict=True):
            assert_same(batch, wanted)


def test_only_the_loop_asks_a_sampler(cluster):
    pytest.importorskip("torch")
    threads = set()

    def order():
        for index in range(5000):
            threads.add(threading.current_thread())
            yield [index]

    class Sampler:
        __iter__ = staticmethod(order)

    with ds.DataLoader(range(5000), batch_sampler=Sampler(), service=cluster) as loader:
        for index, batch in enumerate(loader):
            assert batch.tolist() == [index]
            if index % 100 == 0:
                step(cluster)
    assert threads == {threading.current_thread()}


def test_a_loop_that_runs_during_an_import_may_use_that_modules_classes(cluster, tmp_path):
    """Another thread that unpickled one would wait for the import to end, and the loop for that thread."""
    module = f"""
        import sys
        import numpy as np
        import dataservice as ds

        class Label:
            pass

        def sample(index):
            return np.full(1 << 14, index), Label() if index > 200 else None

        if "importer" in sys.argv[0]:
            data = ds.Dataset.range(600).map(sample)
            with ds.DispatcherClient({cluster.address!r}) as dispatcher:
                for shape in data.batch(8), data.filter(bool).batch(8):
                    batches = shape.distribute({cluster.address!r}, timeout=60)
                    print(sum(type(one) is Label for _, some in batches if dispatcher.get_workers() for one in some))
    """
    write_script(tmp_path, module, "training.py")
    assert run_python(write_script(tmp_path, "import training", "importer.py")).stdout == "399\n399\n"
