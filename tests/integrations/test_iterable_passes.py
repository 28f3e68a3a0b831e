"""An iterable whose passes change it gives the same batches after a crash, a resume and a second reading."""

import itertools
import json
import os
import random
import signal

import pytest

import dataservice as ds
from dataservice import errors

torch = pytest.importorskip("torch")
data = torch.utils.data


class Changing(data.IterableDataset):
    def __init__(self):
        self.numbers = list(range(96))
        self.passes = 0

    def own_part(self):
        info = data.get_worker_info()
        part = self.numbers[info.id :: info.num_workers] if info else self.numbers
        return ((x + 1000 * self.passes, os.getpid()) for x in part)


class CountsAtTheStart(Changing):
    def __iter__(self):
        self.passes += 1
        return self.own_part()


class CountsAtTheEnd(Changing):
    def __iter__(self):
        yield from self.own_part()
        self.passes += 1


class ShufflesInPlace(Changing):
    def __iter__(self):
        random.shuffle(self.numbers)
        return self.own_part()


class DrawsAsItGoes(Changing):
    def __init__(self):
        super().__init__()
        self.rng = random.Random(1)

    def __iter__(self):
        return ((x + self.rng.random(), pid) for x, pid in self.own_part())


KINDS = pytest.mark.parametrize("kind", [CountsAtTheStart, CountsAtTheEnd, ShufflesInPlace, DrawsAsItGoes])
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def values(batches):
    return [value for batch, _ in batches for value in batch.tolist()]


def loader_of(kind, **options):
    return ds.DataLoader(kind(), 4, seed=1, **options)


@KINDS
@pytest.mark.parametrize("options", [{"num_workers": 0}, PERSISTENT], ids=["inline", "persistent"])
def test_a_resume_in_a_later_epoch_goes_on_as_the_unbroken_run(kind, options):
    whole, resumed = loader_of(kind, **options), loader_of(kind, **options)
    assert values(whole) != values(whole)
    batches = iter(whole)
    list(itertools.islice(batches, 5))
    state = json.loads(json.dumps(whole.state_dict()))
    expected = values(batches), values(whole)
    for _ in range(2):  # Lightning reads ahead, and then loads the state again
        resumed.load_state_dict(state)
        next(iter(resumed))
    resumed.load_state_dict(state)
    assert (values(resumed), values(resumed)) == expected


@KINDS
@pytest.mark.parametrize("persistent", [False, True])
def test_a_killed_executor_is_replaced_by_one_that_has_made_the_same_passes(kind, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "prefetch_bytes": 1}
    whole, harmed = loader_of(kind, **options), loader_of(kind, **options)
    for _ in range(2):
        assert values(whole) == values(harmed)
    batches = iter(harmed)
    first = next(batches)
    os.kill(int(first[1][0]), signal.SIGKILL)
    assert values([first, *batches]) == values(whole)
    assert values(harmed) == values(whole)


@pytest.mark.parametrize("kind", [CountsAtTheStart, ShufflesInPlace])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_service_gives_the_passes_that_forks_give(kind, workers, clusters):
    forked, served = loader_of(kind, **PERSISTENT), loader_of(kind, service=clusters(workers), **PERSISTENT)
    for _ in range(3):
        assert values(served) == values(forked)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1}], ids=["inline", "forked"])
def test_padding_reads_the_same_pass_again(options):
    share = {"num_consumers": 5, "consumer_index": 4, "remainder": "pad"}
    whole, rank = loader_of(CountsAtTheStart, **options), loader_of(CountsAtTheStart, **options, **share)
    for _ in range(2):
        assert values(rank)[-4:] == values(whole)[:4]


def test_the_programs_own_dataset_cannot_be_taken_back_by_several_passes():
    loader = loader_of(CountsAtTheStart, num_workers=0)
    state = loader.state_dict()
    assert values(loader) != values(loader)
    loader.load_state_dict(state)
    with pytest.raises(errors.FailedPrecondition, match="each pass changes this CountsAtTheStart"):
        values(loader)


def test_a_state_brings_its_number_of_shards():
    first, second = (loader_of(CountsAtTheStart, num_workers=workers) for workers in (2, 3))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert values(second) == values(batches)


def test_an_iterable_that_ignores_its_worker_comes_once(caplog):
    class Plain(data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

    assert list(ds.DataLoader(Plain(), None, num_workers=2)) == list(range(9))
    assert "pass shards=2" in caplog.text


def test_a_peek_does_not_move_the_epoch_that_a_dataset_is_given():
    class Epochal(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * 99)

    loader = ds.DataLoader(Epochal(), None, num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert (set(loader), set(loader)) == ({0}, {1})
    loader.dataset.set_epoch(7)
    assert set(loader) == {7}


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 0, "shards": 2}])
def test_a_data_pipe_is_shuffled_and_sharded(options):
    pipe = data.datapipes.iter.IterableWrapper(range(50)).shuffle().sharding_filter()
    loader = ds.DataLoader(pipe, None, shuffle=True, **options)
    first, second = list(loader), list(loader)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_check_takes_an_iterable_that_counts_its_passes(context):
    class Counting(data.IterableDataset):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([self.passes + data.get_worker_info().id] * 99)

    class Erratic(data.IterableDataset):
        def __iter__(self):
            return iter([os.getpid()] * 99)

    ds.check(loader_of(Counting, num_workers=2, multiprocessing_context=context))
    with pytest.raises(errors.FailedPrecondition, match="is not deterministic"):
        ds.check(loader_of(Erratic, multiprocessing_context=context))


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("peeks", [0, 1, 2])
def test_a_counter_of_the_class_resumes_also_after_peeks(options, peeks):
    class Counting(data.IterableDataset):
        passes = 0

        def __iter__(self):
            yield from range(100 * self.passes, 100 * self.passes + 50)
            self.passes += 1

    saved, resumed = (ds.DataLoader(Counting(), None, **options) for _ in range(2))
    for _ in range(2):
        list(saved)
    for _ in range(peeks):
        next(iter(resumed))
    resumed.load_state_dict(saved.state_dict())
    assert [min(resumed), min(resumed)] == [200, 300]


def test_seeding_torch_again_repeats_a_data_pipes_shuffle_also_with_persistent_workers():
    pipe = data.datapipes.iter.IterableWrapper(range(99)).shuffle(buffer_size=9).sharding_filter()
    loader = ds.DataLoader(pipe, None, shuffle=True, num_workers=2, persistent_workers=True)

    def epoch(seed):
        torch.manual_seed(seed)
        return list(loader)

    assert epoch(1) == epoch(1) != epoch(2)
