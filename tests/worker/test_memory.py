import collections
import itertools
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.processes import Tally, shared_bytes, statuses, wait_until

from dataservice import Dataset

pytestmark = pytest.mark.linux  # memory is measured by the names of memory files

MEGABYTE = 1 << 20


def images(count):
    return Dataset.range(count).map(lambda i: {"x": np.full(MEGABYTE, i % 256, np.uint8), "label": i})


@pytest.fixture
def service(servers):
    dispatcher = servers.dispatcher()
    dispatcher.worker = servers.worker(dispatcher, executors=2)
    return dispatcher


def settle(service):
    """Returns once a later job has been served, by when the executors have done all that they may."""
    for _ in range(3):
        assert len(list(Dataset.range(999).map(abs).distribute(service.address))) == 999


@pytest.mark.parametrize("stages", [1, 2])
def test_a_paused_consumer_costs_no_more_than_its_budget(service, transport, stages, tmp_path):
    tally = Tally(tmp_path)
    dataset = images(1000).map(lambda image: tally.add(0) or image)
    dataset = dataset if stages == 1 else dataset.resplit(1).map(dict)
    with dataset.with_options(split_size=1).distribute(
        service.address, transport=transport, prefetch_bytes=10 * MEGABYTE
    ) as loader:
        elements = iter(loader)
        collections.deque(itertools.islice(elements, 30), maxlen=0)
        wait_until(lambda: len(tally.lines) >= 36)
        settle(service)
        assert len(tally.lines) <= 30 + 10
        assert max(task.buffered_bytes for task in statuses(service)[0].tasks) <= 10 * MEGABYTE
        assert shared_bytes(service.worker.pid) <= 16 * MEGABYTE


def test_buffers_are_recycled_and_a_kept_label_does_not_pin_its_images(service):
    with images(2000).batch(8).with_options(split_size=8).distribute(service.address) as loader:
        labels = [batch["label"] for batch in loader]
        assert shared_bytes(service.worker.pid) <= 12 * 8 * MEGABYTE
    assert np.concatenate(labels).tolist() == list(range(2000))


def test_large_batches_take_two_slots_for_each_executor_and_three_more_at_most(service):
    with images(1800).batch(9).with_options(split_size=9).distribute(service.address) as loader:
        for _ in range(2):
            for _ in loader:
                assert shared_bytes(service.worker.pid) < 8 * 9 * MEGABYTE


def test_the_pool_grows_while_batches_are_kept_and_shrinks_afterwards(service):
    with images(200).batch(2).with_options(split_size=2).distribute(service.address) as loader:
        kept = list(loader)
        assert shared_bytes(service.worker.pid) >= 200 * MEGABYTE
        del kept[1:]
        # The kept batch's frame and the next epoch's start remain, in up to 8 frames of 8 MB.
        wait_until(lambda: shared_bytes(service.worker.pid) <= 64 * MEGABYTE)
    assert (kept[0]["x"] == [[0], [1]]).all()


def test_a_batch_that_outlives_its_job_holds_only_its_own_memory(service):
    with images(100).with_options(split_size=1).distribute(service.address) as loader:
        kept = list(loader)
        link = next(fd for fd in Path(f"/proc/{service.worker.pid}/fd").iterdir() if "frames" in str(fd.readlink()))
        file = link.open("rb")
    with file:
        wait_until(lambda: not shared_bytes(service.worker.pid))
        del kept[1:]
        wait_until(lambda: os.fstat(file.fileno()).st_blocks * 512 < 3 * MEGABYTE)
    assert not kept[0]["x"].any()


def test_an_endless_stream_holds_memory_flat_in_every_process(service):
    stream = (
        Dataset.from_shards(range(4), lambda _: itertools.repeat(bytes(2000)))
        .shuffle(500)
        .filter(bool)
        .batch(50, collate=len)
    )
    processes = [psutil.Process(service.pid), psutil.Process(service.worker.pid)]
    with stream.distribute(service.address, prefetch_bytes=12 * MEGABYTE) as loader:
        elements, sizes = iter(loader), []
        for _ in range(2):
            collections.deque(itertools.islice(elements, 3000), maxlen=0)  # 300 MB
            family = [*processes, *processes[1].children()]
            private = sum(process.memory_info().rss - process.memory_info().shared for process in family)
            sizes.append((private, shared_bytes(service.worker.pid)))
    assert sizes[1][0] - sizes[0][0] < 20 * MEGABYTE
    assert sizes[1][1] < 100 * MEGABYTE
