"""States that DataLoaders of the first release have saved in their second epoch. Never change what is expected."""

import json
import random
from pathlib import Path

import pytest

import dataservice as ds

torch = pytest.importorskip("torch")
data = torch.utils.data

STORED = json.loads(Path(__file__).with_name("states_version_1.json").read_text())


class Noisy(data.Dataset):
    def __len__(self):
        return 44

    def __getitem__(self, index):
        return index * 1000 + random.randrange(1000)


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return (x * 1000 + random.randrange(1000) for x in range(44)[info.id :: info.num_workers])


LOADERS = {
    "own order": lambda where: ds.DataLoader(Noisy(), 4, shuffle=True, **where),
    "rank": lambda where: ds.DataLoader(Noisy(), 3, shuffle=True, num_consumers=2, consumer_index=1, **where),
    "generator": lambda where: ds.DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(3), **where),
    "sampler": lambda where: ds.DataLoader(Noisy(), 4, sampler=data.RandomSampler(range(44)), **where),
    "iterable": lambda where: ds.DataLoader(Stream(), 4, **where),
}


def plain(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_state_of_version_1_finishes_its_epoch_with_the_same_batches_and_draws(name, context):
    def resumed(state):
        loader = LOADERS[name]({"num_workers": 2, "multiprocessing_context": context})
        loader.load_state_dict(state)
        return loader

    first = resumed(STORED[name]["state"])
    assert plain([next(iter(first))]) == STORED[name]["rest"][:1]
    second = resumed(first.state_dict())
    assert plain(second) == STORED[name]["rest"][1:]
    assert second.epoch == 2
    assert len(plain(second)) == len(STORED[name]["rest"]) + 3
