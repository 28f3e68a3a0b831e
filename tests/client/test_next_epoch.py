import contextlib
import os
import signal
import socket
import socketserver
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from support.equality import assert_same
from support.processes import Gate, Tally, statuses, wait_until

import dataservice as ds
from dataservice import Dataset
from dataservice.client.prefetch import prefetcher

pytestmark = pytest.mark.long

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
@pytest.mark.linux
def test_the_next_epoch_is_begun_unasked_and_that_work_is_used(clusters, tmp_path, shape, workers):
    tally = Tally(tmp_path)
    with SHAPES[shape](tallied(tally)).distribute(clusters(workers)) as loader:
        assert_same(list(loader), reference(shape, 0))
        wait_until(lambda: 1 in epochs_in(tally))
        assert (loader.epoch, loader.state_dict()["position"]) == (1, 0)
        assert_same(list(loader), reference(shape, 1))
        if workers == 1:  # another worker may run a late split again
            assert epochs_in(tally).count(1) == 100


@pytest.mark.linux
def test_it_is_begun_while_the_loop_is_still_in_the_last_batches(cluster, tmp_path):
    tally = Tally(tmp_path)
    with tallied(tally, 3200).batch(32).distribute(cluster) as loader:
        batches = iter(loader)
        for _ in range(100):
            next(batches)
        wait_until(lambda: 1 in epochs_in(tally))


@pytest.mark.linux
def test_ranks_begin_it_together_and_compute_it_once(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetcher, "_ANSWER_SECONDS", 30)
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


@pytest.mark.linux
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


@pytest.mark.linux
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


@pytest.mark.linux
def test_an_error_in_the_next_epoch_waits_for_its_place(cluster, tmp_path):
    tally = Tally(tmp_path)
    with tallied(tally, 3).map(lambda x: x // (1 - ds.context().epoch)).distribute(cluster) as loader:
        assert sorted(loader) == [0, 1, 2]
        wait_until(lambda: 1 in epochs_in(tally))
        with pytest.raises(ZeroDivisionError):
            list(loader)


@pytest.mark.linux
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


def natively(path):
    with pa.OSFile(str(path)) as file:
        return file.read().decode()


READERS = {
    "open": lambda path: Dataset.range(64).map(lambda x: path.read_text()),
    "threads": lambda path: Dataset.range(64).map(lambda x: path.read_text(), threads=4),
    "native code": lambda path: Dataset.range(64).map(lambda x: natively(path)),
    "a native memory map": lambda path: Dataset.range(64).map(lambda x: pa.memory_map(str(path)).read().decode()),
    "a child process": lambda path: Dataset.range(2).map(lambda x: subprocess.check_output(["cat", path], text=True)),
    "an open file": lambda path: Dataset.range(64).map(
        lambda x, file: os.pread(file.fileno(), 9, 0).decode(), setup=lambda: path.open("rb")
    ),
    "a memory map": lambda path: Dataset.range(64).map(
        lambda x, array: array.tobytes().decode(), setup=lambda: np.memmap(path, mode="r")
    ),
    "an earlier stage": lambda path: Dataset.range(64).map(lambda x: path.read_text()).resplit(8).map(str),
    "a stage in the client": lambda path: Dataset.range(64).map(lambda x: path.read_text()).filter(bool).skip(1),
    "a shard": lambda path: Dataset.from_shards([path], lambda shard: [shard.read_text()] * 64),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.linux
def test_a_file_that_is_rewritten_between_epochs_is_read_anew(clusters, tmp_path, reader):
    path, tally = tmp_path / "data", Tally(tmp_path)
    dataset = READERS[reader](path)
    if reader != "a stage in the client":
        dataset = dataset.map(lambda text: tally.add(f"{ds.context().epoch} {text}").split()[1])
    path.write_text("one")
    with dataset.distribute(clusters(2), timeout=60) as loader:
        assert set(loader) == {"one"}
        wait_until(lambda: 1 in epochs_in(tally) or has_buffered(clusters(2)))
        for text in ("two", "six", "ten"):
            with path.open("r+") as file:
                file.write(text)
            assert set(loader) == {text}


@pytest.mark.parametrize("reads_natively", [False, True])
@pytest.mark.linux
def test_a_large_source_neither_hides_a_native_read_nor_costs_its_early_work(cluster, tmp_path, reads_natively):
    tally, mask = Tally(tmp_path), tmp_path / "masks" / "0"
    (tmp_path / "lines.txt").write_text(f"{mask}\n" * 20_000)
    mask.parent.mkdir()
    mask.write_text("old")
    read = natively if reads_natively else len
    lines = Dataset.from_text(tmp_path / "lines.txt").take(64)
    with lines.map(lambda path: (read(path), tally.add(ds.context().epoch))[0]).distribute(cluster) as loader:
        list(loader)
        wait_until(lambda: epochs_in(tally).count(1) == 64 and has_buffered(cluster))
        mask.write_text("new")
        assert set(loader) == {read(str(mask))}
        assert epochs_in(tally).count(1) == (128 if reads_natively else 64)


@pytest.mark.linux
def test_early_work_that_cannot_be_checked_does_not_run_setup_again(tmp_path):
    loads = Tally(tmp_path)
    dataset = Dataset.range(2).map(lambda x, _: subprocess.call(["true"]), setup=lambda: loads.add("loaded"))
    with ds.LocalCluster(1, 1) as cluster, dataset.distribute(cluster, timeout=60) as loader:
        assert list(loader) == [0, 0]
        wait_until(lambda: has_buffered(cluster))
        assert list(loader) == list(loader) == [0, 0]
    assert loads.lines == ["loaded"]


@pytest.mark.linux
def test_what_user_code_has_cached_from_early_work_goes_with_it(cluster, tmp_path):
    path, cache = tmp_path / "data", {}

    def read(x):
        epoch = ds.context().epoch
        if epoch not in cache:
            cache[epoch] = path.read_text()
        return cache[epoch]

    path.write_text("old")
    with Dataset.range(64).map(read).distribute(cluster, timeout=60) as loader:
        assert set(loader) == {"old"}
        wait_until(lambda: has_buffered(cluster))
        path.write_text("new")
        assert set(loader) == {"new"}


@pytest.mark.parametrize("stays_mapped", [True, False])
@pytest.mark.linux
def test_a_write_through_a_memory_map_that_is_not_flushed_is_seen(cluster, tmp_path, stays_mapped):
    weights = np.memmap(tmp_path / "weights", np.uint8, "w+", shape=4096)
    weights[0] = 1
    view = np.memmap(tmp_path / "weights", np.uint8, "r") if stays_mapped else None

    def read(x):
        return int((view if stays_mapped else np.memmap(tmp_path / "weights", np.uint8, "r"))[0])

    with Dataset.range(64).map(read).distribute(cluster, timeout=60) as loader:
        assert set(loader) == {1}
        wait_until(lambda: has_buffered(cluster))
        weights[0] = 2
        assert set(loader) == {2}


@pytest.mark.linux
def test_ranks_get_nothing_that_one_worker_made_from_another_workers_stale_work(clusters, tmp_path):
    path = tmp_path / "data"
    data = Dataset.range(320).map(lambda x: path.read_text()).filter(bool).batch(8, collate=set)
    for run in range(12):  # each job stops its early work after two wasted epochs
        options = {"job_name": f"{tmp_path.name} {run}", "num_consumers": 4, "timeout": 60}
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
            ranks = [stack.enter_context(data.distribute(clusters(3), consumer_index=r, **options)) for r in range(4)]
            for epoch in range(3):
                path.write_text(text := f"{run} {epoch}")
                assert list(pool.map(lambda rank: set().union(*rank), ranks)) == [{text}] * 4


@pytest.mark.linux
def test_a_file_whose_existence_the_code_tests_is_seen_to_appear(cluster, tmp_path):
    flag = tmp_path / "flag"
    with Dataset.range(64).map(lambda x: flag.exists()).distribute(cluster, timeout=60) as loader:
        assert set(loader) == {False}
        wait_until(lambda: has_buffered(cluster))
        flag.touch()
        assert set(loader) == {True}


def has_buffered(cluster):
    return any(task.buffered_bytes for status in statuses(cluster) for task in status.tasks)


@pytest.mark.linux
def test_a_file_that_is_rewritten_while_early_work_runs_is_read_anew(cluster, tmp_path):
    path, gate = tmp_path / "data", Gate(tmp_path)

    def read(x):
        text = path.read_text()
        if ds.context().epoch == 1:
            gate.wait()
        return text

    path.write_text("old")
    with Dataset.range(3).map(read).distribute(cluster, timeout=60) as loader, ThreadPoolExecutor(1) as pool:
        assert set(loader) == {"old"}
        gate.wait_for_arrival()
        path.write_text("new")
        second = pool.submit(set, loader)
        wait_until(lambda: loader.epoch == 2)
        gate.open()
        assert second.result() == {"new"}


@pytest.mark.linux
def test_an_answer_from_a_server_is_never_fetched_early_and_used(tmp_path):
    answers, tally = [b"old"], Tally(tmp_path)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            while self.request.recv(1):
                self.request.sendall(answers[-1])

    def ask(x, connection):
        connection.sendall(b"?")
        answer = connection.recv(3)
        tally.add(ds.context().epoch)
        return answer

    with socketserver.ThreadingUnixStreamServer(address := f"\0{uuid.uuid4()}", Handler) as server:

        def connect():
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(address)
            return connection

        threading.Thread(target=server.serve_forever, daemon=True).start()
        with ds.LocalCluster(1, 1) as cluster, Dataset.range(9).map(ask, setup=connect).distribute(cluster) as loader:
            assert set(loader) == {b"old"}
            wait_until(lambda: 1 in epochs_in(tally))
            answers.append(b"new")
            assert set(loader) == {b"new"}
        server.shutdown()


@pytest.mark.linux
def test_ranks_read_a_rewritten_file_anew_and_use_early_work_on_one_that_is_unchanged(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetcher, "_ANSWER_SECONDS", 30)
    path, tally = tmp_path / "data", Tally(tmp_path)
    data = Dataset.range(64).map(lambda x: tally.add(f"{ds.context().epoch} {path.read_text()}").split()[1])
    options = {"job_name": tmp_path.name, "num_consumers": 2, "timeout": 60}
    with (
        data.distribute(cluster, consumer_index=0, **options) as first,
        data.distribute(cluster, consumer_index=1, **options) as second,
    ):
        for epoch, text in enumerate(["old", "new", None]):
            if text is not None:
                path.write_text(text)
            assert set(zip(first, second, strict=True)) == {(text or "new",) * 2}
            wait_until(lambda epoch=epoch: epoch + 1 in epochs_in(tally))
    assert epochs_in(tally).count(2) == 64


@pytest.mark.linux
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
