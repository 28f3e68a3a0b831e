import itertools
import os
import random
import time

import numpy as np
import pytest

import dataservice as ds
from dataservice.client.check import check
from dataservice.dataset.dataset import plan_of
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.run.probe import Probe, first_difference
from dataservice.errors import DeadlineExceeded, FailedPrecondition, UserCodeError

SOURCE = ds.Dataset.range(1000)


def stream():
    return ds.Dataset.from_shards(range(3), lambda shard: (random.random() for _ in range(50))).shuffle(10)


def sound():
    def in_place(array):
        array += 1
        return {"x": array, "words": {"a", "b", "c", "d"}, "draw": np.random.random()}

    first = stream().filter(lambda x: random.random() < 0.7).batch(3).map(in_place).repeat()
    second = SOURCE.random_map(lambda x, rng: [rng.integers(9)] * (x % 5), threads=4).map(
        lambda x: x * random.randrange(3)
    )
    return first.zip(second.with_options(split_size=8).pack(8)).map(lambda pair: pair[0])


def test_a_sound_endless_pipeline_of_many_stages_passes_and_stores_nothing(tmp_path):
    assert check(sound().take(500).snapshot(tmp_path).repeat().zip(SOURCE.snapshot(tmp_path).repeat())) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "leak",
    [lambda: os.getpid(), lambda: int(time.time()), lambda: list(set("abcdefghijklmnop"))],
    ids=["pid", "clock", "set"],
)
def test_what_differs_between_processes_is_named(tmp_path, leak):
    def culprit(x):
        return {"id": x, "meta": (0, str(leak()) if x >= 7 else 0)}

    with pytest.raises(FailedPrecondition, match=r"map\(culprit\) is not .* sample 7, field \['meta'\]\[1\] differs"):
        check(SOURCE.map(abs).map(culprit).snapshot(tmp_path).map(str).batch(4))


def test_the_global_generators_are_deterministic_under_threads():
    assert check(SOURCE.map(lambda x: np.random.random() + random.random(), threads=2).map(str)) is None


def test_an_error_a_crash_and_a_hang_are_reported():
    with pytest.raises(ZeroDivisionError, match="at sample 5"):
        check(SOURCE.map(lambda x: 1 // (x - 5)).filter(bool).batch(2))
    with pytest.raises(UserCodeError, match=r"exited \(3\)"):
        check(SOURCE.map(lambda x: os._exit(3)))
    with pytest.raises(DeadlineExceeded, match=r"within 0\.1 s"):
        check(SOURCE.map(lambda x: time.sleep(1000)), timeout=0.1)


def difference(build):
    """Without processes. Each run has the state of a pipeline that was just built."""
    plans = [Plan.of(plan_of(dataset).steps[-1], plan_of(dataset).options) for dataset in (build(), build())]
    found = first_difference(Probe(plans[0], second=False).run(), Probe(plans[1], second=True).run())
    return found and f"{plans[0].steps[found[0]].label} {found[1]}"


def counting():
    counter = itertools.count()
    return lambda x: next(counter)


def by_the_first():
    first = {}
    return lambda x: x - first.setdefault("value", x)


def unseen():
    seen = set()
    return lambda x: x not in seen and not seen.add(x)


def numbered_shards():
    count = counting()
    return ds.Dataset.from_shards(range(2), lambda shard: map(count, range(5)))


class Unseeded:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return np.random.default_rng().random(5)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: SOURCE.map(counting()).map(str), "map(<lambda>) at sample 0, the element differs: 0, and then"),
        (lambda: SOURCE.take(1).map(counting()), "map(<lambda>) at sample 0"),
        (lambda: SOURCE.map(abs).map(by_the_first()), "map(<lambda>) at sample 0"),
        (lambda: SOURCE.filter(unseen()).batch(2).map(str), "filter(<lambda>) at sample 96, it gave an element in one"),
        (lambda: numbered_shards().map(str), "from_shards(2 shards, <lambda>) at sample 0 of shard 0"),
        (lambda: stream().repeat().filter(bool).batch(2, collate=counting()), "batch(2, collate=<lambda>) at samples"),
        (lambda: ds.Dataset.from_sequence(Unseeded()).repeat().map(sum), "from_sequence(Unseeded of 3) at sample 0"),
    ],
)
def test_state_between_splits_and_unseeded_generators_show(build, expected):
    assert difference(build).startswith(expected)
