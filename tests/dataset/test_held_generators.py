"""Generators that user code holds give new draws for each sample and epoch, and the same ones wherever it runs."""

import functools
import itertools
import random
import types

import numpy as np
import pytest

import dataservice as ds
from dataservice import Dataset, errors


def torch_generator(seed):
    torch = pytest.importorskip("torch")
    generator = torch.Generator()
    generator.manual_seed(seed) if seed is not None else generator.seed()
    return generator


KINDS = {
    "random": random.Random,
    "NumPy": np.random.default_rng,
    "legacy NumPy": np.random.RandomState,
    "legacy NumPy on Philox": lambda seed: np.random.RandomState(np.random.Philox(seed)),
    "torch": torch_generator,
}


def draw(generator):
    if hasattr(generator, "manual_seed"):
        import torch

        return torch.rand((), generator=generator, dtype=torch.float64).item()
    return generator.random()


class Holder:
    __slots__ = ("parts",)

    def __init__(self, generator):
        self.parts = {"paths": [str(n) for n in range(5000)], "transforms": [types.SimpleNamespace(rng=generator)]}

    def __len__(self):
        return 100

    def __getitem__(self, _):
        return draw(self.parts["transforms"][0].rng)


class Lazy:
    """Seeds its generator with something that differs between executors."""

    rng = None

    def __call__(self, _):
        if self.rng is None:
            self.rng = np.random.default_rng()
        return self.rng.random()


def in_class(generator):
    class Augment:
        rng = generator

        def __call__(self, _):
            return draw(self.rng)

    return Augment()


def in_annotated_class(generator):
    class Augment:
        rng: np.random.Generator = generator

        def __call__(self, _):
            return draw(self.rng)

    return Augment()


def among_many(generator):
    parts = [types.SimpleNamespace(rng=random.Random(1)) for _ in range(1500)] + [types.SimpleNamespace(rng=generator)]
    return lambda _: draw(parts[-1].rng)


PLACES = {
    "a sequence": lambda generator: Dataset.from_sequence(Holder(generator)),
    "a closure": lambda generator: Dataset.range(100).map(lambda _: draw(generator)),
    "a partial": lambda generator: Dataset.range(100).map(functools.partial(lambda g, _: draw(g), generator)),
    "a class": lambda generator: Dataset.range(100).map(in_class(generator)),
    "an annotated class": lambda generator: Dataset.range(100).map(in_annotated_class(generator)),
    "a long list": lambda generator: Dataset.range(100).map(among_many(generator)),
    "a later stage": lambda generator: Dataset.range(101).filter(bool).resplit(8).flat_map(lambda _: [draw(generator)]),
    "a collation": lambda generator: Dataset.range(200).batch(2, collate=lambda _: draw(generator)),
    "setup": lambda _: Dataset.range(100).map(lambda _, rng: rng.random(), setup=np.random.default_rng),
    "the first call": lambda _: Dataset.range(100).map(Lazy()),
}


def check_draws(dataset, cluster):
    with dataset.distribute(cluster) as loader:
        distributed = [*loader, *loader]
    assert len(set(distributed)) == 200
    assert distributed == [*dataset, *dataset.with_options(epoch=1)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_generator_is_seeded_for_each_split(kind, cluster):
    check_draws(PLACES["a sequence"](KINDS[kind](None)), cluster)


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_found_wherever_it_is_held(place, clusters):
    check_draws(PLACES[place](np.random.default_rng()), clusters(3))


@pytest.mark.parametrize("place", ["a closure", "the first call"])
def test_an_index_a_resume_and_a_rank_give_the_sequences_own_draws(place, cluster):
    def dataset():
        return PLACES[place](np.random.default_rng(1))

    whole = list(dataset())
    assert dataset()[70] == whole[70]
    first, second = dataset().distribute(executors=0), dataset().distribute(cluster)
    assert list(itertools.islice(first, 45)) == whole[:45]
    second.load_state_dict(first.state_dict())
    assert list(second) == whole[45:]
    with dataset().distribute(cluster, num_consumers=4, consumer_index=1, target_workers="local") as rank:
        assert list(rank) == whole[1::4]


def test_the_generators_own_seed_matters_and_equal_generators_stay_equal():
    def pairs(left, right):
        left, right = random.Random(left), random.Random(right)
        return list(zip(*Dataset.range(99).map(lambda _: (left.random(), right.random())), strict=True))

    image, mask = pairs(1, 1)
    assert image == mask
    same, other = pairs(1, 2)
    assert image == same
    assert not set(same) & set(other)


def test_the_inline_run_leaves_the_programs_generator_as_it_was():
    generator, twin = random.Random(1), random.Random(1)
    for _ in Dataset.range(99).map(lambda _: generator.random()):
        assert generator.random() == twin.random()


def test_a_generator_that_read_holds_is_left_alone():
    generator, twin = random.Random(1), random.Random(1)
    stream = Dataset.from_shards([0], lambda _: (generator.random() for _ in range(99)))
    assert list(stream) == [twin.random() for _ in range(99)]


def test_a_state_that_unpickling_replaces_is_put_back(cluster):
    class Reseeding:
        def __init__(self):
            self.rng = np.random.default_rng()

        def __setstate__(self, _):
            self.__init__()

        def __call__(self, _):
            return self.rng.random()

    dataset = Dataset.range(100).map(Reseeding())
    check_draws(dataset, cluster)
    ds.check(dataset)


def test_too_many_generators_are_refused():
    samples = [types.SimpleNamespace(rng=random.Random(0)) for _ in range(10_001)]
    with pytest.raises(errors.ResourceExhausted, match="more than 10,000 random generators"):
        list(Dataset.from_sequence(samples))
