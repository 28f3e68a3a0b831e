"""The global generators in a map with `threads`."""

import copy
import pickle
import random
import threading
import time
from random import gauss, randint, seed
from random import random as uniform

import numpy as np
import pytest
from numpy.random import standard_normal
from support.processes import run_python

from dataservice import Dataset, errors
from dataservice.dataset.primitives import executor_hook


def make_draws(jitter):
    """A function that travels by value, with names that were imported before any pipeline ran."""

    def draws(x):
        values = []
        for draw in (
            uniform,
            lambda: gauss(0, 1),
            lambda: randint(0, 10**9),
            standard_normal,
            lambda: np.random.permutation(50).tolist(),
            lambda: np.random.mtrand._rand.normal(),  # as SciPy and scikit-learn draw
            lambda: random.gauss(0, 1),
        ):
            if jitter:  # only to vary the order of the threads
                time.sleep(random.SystemRandom().random() / 5000)
            values.append(draw())
        return x, values

    return draws


def around(dataset, **options):
    """The steps before and after draw in the calling thread, while the calls run."""
    before = dataset.map(lambda x: (x, random.random(), np.random.normal()))
    return before.map(make_draws(options.pop("jitter")), **options).map(lambda x: (x, gauss(0, 1), standard_normal()))


def test_draws_depend_on_neither_timing_nor_the_workers_nor_a_crash(cluster, monkeypatch):
    source = Dataset.range(100).shuffle()
    expected = list(around(source, threads=4, jitter=False))
    assert list(around(source, threads=4, jitter=True)) == expected
    with around(source, threads=4, jitter=True).distribute(cluster, timeout=60) as loader:
        assert list(loader) == expected
    assert around(source, threads=4, jitter=True)[77] == expected[77]
    monkeypatch.setattr(executor_hook.installed(), "one_by_one", True)  # as after a crash
    assert list(around(source, threads=4, jitter=False)) == expected


def test_draws_do_not_depend_on_the_number_of_threads():
    few, many = (Dataset.range(100).map(make_draws(True), threads=threads) for threads in (2, 32))
    assert list(few) == list(many)


def test_each_call_step_epoch_pass_and_seed_has_other_draws():
    def draw(values):
        return (*values, random.random(), np.random.random())

    dataset = Dataset.range(20).flat_map(lambda _: [(), ()]).map(draw, threads=4).map(draw, threads=4).repeat(2)
    variants = dataset, dataset.with_options(epoch=1), dataset.with_options(seed=1)
    values = [value for variant in variants for element in variant for value in element]
    assert len(set(values)) == len(values) == 960


def test_a_call_that_seeds_gets_that_seeds_draws_and_disturbs_no_other():
    together = threading.Barrier(4)

    def seeded(x):
        seed(x)
        np.random.seed(x)
        together.wait(60)
        return uniform(), np.random.normal()

    expected = [(random.Random(x).random(), np.random.RandomState(x).normal()) for x in range(8)]
    assert list(Dataset.range(8).map(seeded, threads=4)) == expected


def test_the_programs_own_generators_go_on_as_if_nothing_had_run():
    random.seed(5)
    np.random.seed(5)
    plain, plain_numpy = random.Random(5), np.random.RandomState(5)
    for _ in Dataset.range(70).map(make_draws(False), threads=4):
        assert (gauss(0, 1), uniform(), standard_normal()) == (plain.gauss(0, 1), plain.random(), plain_numpy.normal())
    for twin in (copy.deepcopy(np.random.mtrand._rand), pickle.loads(pickle.dumps(np.random.mtrand._rand))):
        assert twin.random() == copy.deepcopy(plain_numpy).random()


def test_another_bit_generator_and_a_forked_child_work_too():
    code = """
import os, numpy as np, dataservice as ds
def forked(x):
    for _ in range(50):
        np.random.rand(999)
    if not (child := os.fork()):
        os._exit(int(np.random.rand() > 1))
    return os.waitpid(child, 0)[1]
assert list(ds.Dataset.range(32).map(forked, threads=8)) == [0] * 32
np.random.set_bit_generator(np.random.PCG64())
assert len({tuple(ds.Dataset.range(200).map(lambda x: np.random.randn(), threads=n)) for n in (2, 8, 8)}) == 1"""
    assert run_python("-c", code).returncode == 0


def test_a_snapshot_keeps_its_key_once_a_threaded_map_has_run(tmp_path):
    code = """
from random import gauss, random
from numpy.random import rand
import dataservice as ds
key = lambda: ds.Dataset.range(3).map(lambda x: gauss(0, 1) + random() + rand()).snapshot("s")._step.key
before = key()
list(ds.Dataset.range(3).map(abs, threads=2))
assert key() == before"""
    assert run_python("-c", code, cwd=tmp_path).returncode == 0


def test_a_draw_from_torchs_global_generator_raises_and_cannot_be_skipped_or_caught(cluster):
    torch = pytest.importorskip("torch")

    def swallowed(x):
        try:
            return torch.rand(1)
        except Exception:
            return None

    for draw in (
        swallowed,
        lambda x: torch.empty(2).uniform_(generator=torch.default_generator),
        lambda x: torch.nn.functional.dropout(torch.ones(9), 0.5),
    ):
        dataset = Dataset.range(9).map(lambda x, draw=draw: draw(x) if x == 5 else x, threads=4).ignore_errors()
        with dataset.distribute(cluster, timeout=120) as loader:
            for source in (dataset, loader):
                with pytest.raises(errors.FailedPrecondition, match=r"torch's global.*random_map.*at sample 5"):
                    list(source)


def test_torch_works_under_threads_with_a_generator_of_the_calls_own_and_in_the_steps_around():
    torch = pytest.importorskip("torch")

    def own(x, rng):
        noise = torch.rand(1, 1, 4, 2, generator=torch.Generator().manual_seed(int(rng.integers(2**63))))
        with torch.inference_mode():
            noise = torch.nn.functional.dropout(noise, 0.5, training=False)
            return x, torch.nn.functional.scaled_dot_product_attention(noise, noise, noise).sum().item()

    dataset = Dataset.range(70).map(lambda _: torch.rand(1).item()).random_map(own, threads=4)
    assert list(dataset) == list(dataset)


def test_a_draw_raises_also_in_the_call_that_imports_torch():
    pytest.importorskip("torch")
    code = """
import dataservice as ds
try:
    list(ds.Dataset.range(1).map(lambda x: __import__("torch").rand(1), threads=2))
except ds.errors.FailedPrecondition as error:
    print(error)"""
    assert "random_map" in run_python("-c", code).stdout
