"""Generated datasets and options go through ds.DataLoader and through PyTorch's, and must give the same."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataservice as ds

torch = pytest.importorskip("torch")
data = torch.utils.data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def worker():
    info = data.get_worker_info()
    return (-1, 0) if info is None else (info.id, info.num_workers)


class Indexed(data.Dataset):
    offset = 0

    def __init__(self, length, failing):
        self.length = length
        self.failing = failing
        self.scale = 1
        self.initialised_as = -1

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.failing:
            raise KeyError(index)
        return {"x": np.full(3, index * self.scale + self.offset), "name": f"s{index}", "init": self.initialised_as}


class Bulk(Indexed):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class KnowsItsWorker(Indexed):
    def __getitem__(self, index):
        return super().__getitem__(index), worker()


class Stream(data.IterableDataset):
    offset = 0

    def __init__(self, length, _):
        self.numbers = list(range(length))
        self.scale = 1
        self.passes = 0

    def own_part(self):
        number, count = worker()
        return [x * self.scale + self.offset for x in (self.numbers[number::count] if count else self.numbers)]

    def __iter__(self):
        yield from self.own_part()


class CountsAtTheStart(Stream):
    def __iter__(self):
        self.passes += 1
        yield from np.random.default_rng(self.passes).permutation(self.own_part()).tolist()


class CountsAtTheEnd(Stream):
    def __iter__(self):
        yield from (x + 100 * self.passes for x in self.own_part())
        self.passes += 1


class ShufflesItself(Stream):
    def __init__(self, length, _):
        super().__init__(length, _)
        self.rng = random.Random(3)

    def __iter__(self):
        self.rng.shuffle(self.numbers)
        yield from self.own_part()


def initialise(number):
    data.get_worker_info().dataset.initialised_as = number


def collate_with_worker(samples):
    return data.default_collate(samples), worker()


ORDERS = [
    lambda length: {},
    lambda length: {"shuffle": True, "generator": torch.Generator().manual_seed(2)},
    lambda length: {"sampler": data.RandomSampler(range(length))},
    lambda length: {"sampler": data.WeightedRandomSampler([1.0] * length, 7)},
    lambda length: {"sampler": list(range(length))[::-2]},
]


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, (list, tuple)) else value


def observe(kind, dataset, options, monkeypatch):
    """All that a script sees in three epochs, between which it changes the dataset and its class."""
    torch.manual_seed(5)
    loader = kind(dataset, **options)
    seen = [loader.batch_size, loader.drop_last, loader.num_workers, type(loader.sampler), type(loader.batch_sampler)]
    for epoch in range(3):
        dataset.scale = epoch + 1
        monkeypatch.setattr(type(dataset), "offset", 1000 * epoch)
        batches = iter(loader)
        if isinstance(dataset, Indexed):
            seen.append((len(loader), len(batches)))
        while True:
            try:
                seen.append(plain(next(batches)))
            except KeyError:
                seen.append("an error")
            except StopIteration:
                break
        seen.append(torch.rand(()).item())
    return seen


@settings(max_examples=60)
@given(
    kind=st.sampled_from([Indexed, Bulk, KnowsItsWorker, Stream, CountsAtTheStart, CountsAtTheEnd, ShufflesItself]),
    length=st.integers(1, 40),
    failing=st.none() | st.integers(0, 20),
    order=st.sampled_from(ORDERS),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.none() | st.integers(1, 9),
            "drop_last": st.booleans(),
            "num_workers": st.sampled_from([0, 2, 3]),
            "persistent_workers": st.booleans(),
            "worker_init_fn": st.sampled_from([None, initialise]),
            "collate_fn": st.sampled_from([None, collate_with_worker]),
        }
    ),
)
def test_a_script_sees_what_it_sees_under_pytorch(kind, length, failing, order, options):
    options["persistent_workers"] &= options["num_workers"] > 0
    if options["batch_size"] is None:
        options |= {"drop_last": False, "collate_fn": None}
    observed = []
    for loader in (ds.DataLoader, data.DataLoader):
        with pytest.MonkeyPatch.context() as monkeypatch:
            ordering = order(length) if issubclass(kind, Indexed) else {}
            observed.append(observe(loader, kind(length, failing), options | ordering, monkeypatch))
    assert observed[0] == observed[1]
