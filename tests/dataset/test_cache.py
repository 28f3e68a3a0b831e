import contextlib
import fcntl
import gc
import os
import random
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.equality import assert_same, outcome
from support.pipelines import pipelines, split_sizes
from support.processes import wait_until, write_script

import dataservice as ds
from dataservice import Dataset, errors
from dataservice.dataset.primitives import cache_memory


def epochs(dataset, count=3):
    return [outcome(dataset.with_options(epoch=epoch)) for epoch in range(count)]


def draw(x):
    return x + random.random() + np.random.random()


class Counted:
    def __init__(self, function=lambda x: x + 1):
        self.function = function
        self.calls = []

    def __call__(self, x):
        self.calls.append(x)
        return self.function(x)


def cache_files(process="self"):
    """The size of each cache that the process has open, by its name."""
    sizes = {}
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{process}/fd"):
            path = f"/proc/{process}/fd/{number}"
            with contextlib.suppress(OSError):
                if "dataservice-cache" in (name := os.readlink(path)):
                    sizes[name] = os.stat(path).st_size
    return sizes


@settings(max_examples=settings().max_examples // 2)
@given(pipelines(modelled=False, steps=4), split_sizes, st.sampled_from([None, 4096]))
def test_a_cache_changes_no_element_and_no_later_draw_in_any_epoch(case, split_size, max_bytes):
    def finished(data):
        return data.map(draw).random_map(lambda x, rng: x + rng.random()).with_options(split_size=split_size)

    try:
        cached = case.dataset.cache(max_bytes)
    except errors.InvalidArgument:
        assume(False)
    assert epochs(finished(cached), 2) == epochs(finished(case.dataset), 2)


STREAM = Dataset.from_shards([range(50), range(50, 100)], iter)
COSTLY = {
    "plain": lambda f: Dataset.range(100).map(f),
    "shuffled": lambda f: Dataset.range(100).shuffle().map(f),
    "threads": lambda f: Dataset.range(100).shuffle().map(f, threads=4),
    "before batches": lambda f: Dataset.range(100).shuffle().map(f).batch(7).map(sum),
    "before a random step": lambda f: Dataset.range(100).map(f).random_map(lambda x, rng: x + rng.random()),
    "after fixed batches": lambda f: Dataset.range(300).batch(3).map(sum).map(f),
    "after a filter": lambda f: Dataset.range(200).shuffle().filter(lambda x: x % 2).map(abs).map(f),
    "after a mix": lambda f: Dataset.mix([Dataset.range(50).shuffle(), Dataset.range(50, 100).shuffle()]).map(f),
    "on a stream": lambda f: STREAM.shuffle(30).map(f),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_later_epoch_makes_only_its_first_element_again(name):
    function = Counted()
    cached = COSTLY[name](function).cache().map(lambda x: x + random.random() + ds.context().epoch, threads=2)
    plain = COSTLY[name](Counted()).map(lambda x: x + random.random() + ds.context().epoch, threads=2)
    assert epochs(cached) == epochs(plain)
    assert len(function.calls) == 100 + 2


class HoldsGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __call__(self, x):
        return x + self.rng.random()


class MakesGenerator:
    def __call__(self, x):
        if not hasattr(self, "rng"):
            self.rng = random.Random()
        return x + self.rng.random() if x % 2 else x


class DrawsInBulk:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return draw(index) if index % 40 == 39 else index

    def __getitems__(self, indices):
        return [self[index] for index in indices]


VARYING = {
    "global": lambda d: d.map(draw),
    "global, for a few": lambda d: d.map(lambda x: draw(x) if x % 40 == 39 else x),
    "global, under threads": lambda d: d.map(draw, threads=3),
    "global, after a filter": lambda d: d.filter(bool).map(draw),
    "held": lambda d: d.map(HoldsGenerator()),
    "made by the first call": lambda d: d.map(MakesGenerator()),
    "made by setup": lambda d: d.map(lambda x, rng: x + rng.random(), setup=lambda: random.Random()),
    "context": lambda d: d.map(lambda x: x + ds.context().epoch),
    "context, under threads": lambda d: d.map(lambda x: x + ds.context().epoch, threads=3),
    "in bulk": lambda d: Dataset.from_sequence(DrawsInBulk()).shuffle(),
    "before another cache": lambda d: d.map(draw, threads=3).cache().map(abs),
}


@pytest.mark.parametrize("name", VARYING)
def test_code_that_varies_before_a_cache_still_varies(name):
    source = Dataset.range(100).shuffle()
    assert epochs(VARYING[name](source).cache().map(draw)) == epochs(VARYING[name](source).map(draw))


def test_torchs_draws_are_noticed_and_its_tensors_are_kept(caplog):
    torch = pytest.importorskip("torch")
    drawing = Dataset.range(80).map(lambda x: x + torch.rand(2))
    assert epochs(drawing.cache()) == epochs(drawing)
    assert "cache() does not keep" in caplog.text
    views = Dataset.range(9).map(lambda x: torch.arange(24, dtype=torch.bfloat16).reshape(2, 3, 4).permute(2, 0, 1) + x)
    assert epochs(views.cache().map(lambda x: (x, x.stride()))) == epochs(views.map(lambda x: (x, x.stride())))


def test_a_later_step_may_change_an_element_in_place_and_sees_its_layout():
    def change(image):
        image += 1
        return image, image.strides

    images = Dataset.range(5).map(lambda x: np.full((2, 3, 4), x).transpose(2, 0, 1))
    assert epochs(images.cache().map(change)) == epochs(images.map(change))


def test_failures_and_elements_that_cannot_be_pickled_are_not_kept():
    function = Counted(lambda x: (threading.Lock(), 10 // x))
    cached = Dataset.range(4).map(function).cache().ignore_errors().map(lambda pair: pair[1])
    assert list(cached) == list(cached) == [10, 5, 3]
    assert len(function.calls) == 8


@pytest.mark.linux
def test_the_budget_holds_and_the_memory_goes_with_the_dataset():
    before = cache_files().keys()
    function = Counted(lambda x: np.full(1000, x, np.uint8))
    cached = Dataset.range(200).shuffle().map(function).cache(max_bytes=100_000)
    assert epochs(cached, 2) == epochs(Dataset.range(200).shuffle().map(function.function), 2)
    ((name, size),) = ((name, size) for name, size in cache_files().items() if name not in before)
    assert 98_000 < size <= 100_000
    assert 300 < len(function.calls) < 330
    del cached
    gc.collect()
    assert name not in cache_files()


def test_the_workers_of_a_host_and_the_ranks_share_one_cache(clusters, tmp_path):
    def noted(x):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{x}\n")
        return x

    def build():
        return Dataset.range(600).shuffle().map(noted).cache().map(draw).batch(10)

    options = {"job_name": "cached", "num_consumers": 2, "timeout": 60}
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(build().distribute(clusters(3), consumer_index=n, **options)) for n in range(2)]
        received = [[batch for pair in zip(*ranks, strict=True) for batch in pair] for _ in range(4)]
    assert 600 <= len((tmp_path / "calls").read_text().split()) < 900
    plain = Dataset.range(600).shuffle().map(int).map(draw).batch(10)
    assert_same(received, [list(plain.with_options(epoch=epoch)) for epoch in range(4)])


@pytest.mark.linux
def test_nothing_holds_the_memory_once_the_program_is_killed(tmp_path):
    source = """
        import sys
        import dataservice as ds

        loader = ds.Dataset.range(200).map(str).cache().distribute(executors=2)
        print(len(list(loader)), flush=True)
        sys.stdin.read()
    """
    command = [sys.executable, write_script(tmp_path, source)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "200\n"
        children = [child.pid for child in psutil.Process(program.pid).children(recursive=True)]
        (name,) = {name for child in children for name in cache_files(child)}
        assert name.startswith("/memfd:")  # it has no path that could outlast the processes
        program.kill()
    wait_until(lambda: not any(name in cache_files(child) for child in children))


def test_a_writer_that_keeps_the_lock_does_not_block_others(monkeypatch):
    def refuse(*_):
        raise BlockingIOError

    memory = cache_memory.memory_named("locked", 10_000)
    memory.add(b"a" * 16, b"first")
    monkeypatch.setattr(cache_memory, "_TRIES", 2)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    memory.add(b"b" * 16, b"second")
    assert memory.find(b"b" * 16) is None
    assert memory.load(memory.find(b"a" * 16)) == b"first"


def test_states_and_snapshot_keys_are_those_without_the_cache(tmp_path):
    plain = Dataset.range(50).shuffle().map(abs)
    states = []
    for dataset in (plain, plain.cache()):
        loader = dataset.batch(4).distribute(executors=0)
        next(iter(loader))
        states.append(loader.state_dict())
        assert list(dataset.snapshot(tmp_path)) == list(plain)
    assert states[0] == states[1]
    assert len(list(tmp_path.iterdir())) == 1


def test_a_cache_hides_no_leak_between_the_parts_of_a_shuffle():
    shuffled = Dataset.range(50).map(abs).shuffle().cache()
    shuffled.take(5)
    with pytest.raises(errors.InvalidArgument, match="would leak"):
        shuffled.skip(5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: STREAM.cache(), "would keep nothing"),
        (lambda: STREAM.filter(bool).map(abs, threads=2).cache(), r"Write resplit\(32\)"),
        (lambda: Dataset.range(3).cache(10), "max_bytes must be at least 4096"),
    ],
)
def test_a_cache_that_cannot_work_is_refused(build, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        build()
