"""ds.DataLoader beside PyTorch's."""

import collections
import copy
import itertools
import json
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import Tally

import dataservice as ds
from dataservice import errors

torch = pytest.importorskip("torch")
data = torch.utils.data

Pair = collections.namedtuple("Pair", "left right")


def assert_equal(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs)
    elif isinstance(theirs, collections.abc.Mapping):
        assert list(ours) == list(theirs)
        assert_equal(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, (list, tuple)):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair)
    else:
        assert ours == theirs


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


@pytest.fixture(autouse=True)
def _seeded_alike():
    torch.manual_seed(0)


@pytest.fixture(params=["inline", "workers"])
def where(request, cluster):
    return {"num_workers": 0} if request.param == "inline" else {"service": cluster}


def records(count):
    return [
        {"image": np.full((40, 9), i, np.float32), "label": i, "pair": (f"s{i}", i / 2, torch.tensor([i]).bfloat16())}
        for i in range(count)
    ]


def noisy(count):
    class Noisy(data.Dataset):
        def __len__(self):
            return count

        def __getitem__(self, index):
            return index, random.random(), np.random.rand(), torch.rand(())

    return Noisy()


_LEAVES = [
    lambda i: i,
    lambda i: i / 3,
    lambda i: i % 2 == 0,
    lambda i: i if i % 2 == 0 else i / 2,
    lambda i: str(i),
    lambda i: bytes([i]),
    lambda i: np.int16(i),
    lambda i: np.float64(i),
    lambda i: np.full((2, 3), i, np.uint8),
    lambda i: np.full(2, i, np.int64 if i % 2 == 0 else np.float32),
    lambda i: np.array(i, np.float16),
    lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    lambda i: torch.tensor(i),
]
_NESTS = [tuple, list, lambda parts: dict(enumerate(parts)), lambda parts: Pair(parts[0], parts[-1])]
_NESTS += [
    lambda parts: collections.OrderedDict(enumerate(parts)),
    lambda parts: collections.UserDict(enumerate(parts)),
]
makers = st.recursive(
    st.sampled_from(_LEAVES),
    lambda inner: st.builds(
        lambda build, parts: lambda i: build([part(i) for part in parts]),
        st.sampled_from(_NESTS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)


@given(make=makers, count=st.integers(0, 9), size=st.none() | st.integers(1, 4), drop_last=st.booleans())
def test_any_sample_is_collated_as_pytorch_does(make, count, size, drop_last):
    samples = [make(i) for i in range(count)]
    options = {"batch_size": size, "drop_last": drop_last and size is not None, "num_workers": 0}
    ours, theirs = ds.DataLoader(samples, **options), data.DataLoader(samples, **options)
    assert len(ours) == len(theirs)
    assert_equal(list(ours), list(theirs))


def seeded():
    return torch.Generator().manual_seed(5)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 8},
        lambda: {"batch_size": None},
        lambda: {"batch_size": 7, "drop_last": True, "collate_fn": lambda rows: [row["label"] for row in rows]},
        lambda: {"batch_size": 8, "shuffle": True, "generator": seeded(), "pin_memory": False},
        lambda: {"batch_size": 8, "sampler": data.RandomSampler(range(50))},
        lambda: {"batch_size": 8, "sampler": data.WeightedRandomSampler(range(50), 99, generator=seeded())},
        lambda: {"batch_size": 3, "sampler": data.SubsetRandomSampler(torch.arange(9, 30), seeded())},
        lambda: {"batch_size": None, "sampler": [4, 4, -1]},
        lambda: {"batch_size": 2, "sampler": []},
        lambda: {"batch_sampler": [[1], [9, 8, 7], [2, 2]]},
    ],
)
def test_two_epochs_equal_pytorchs(where, options):
    epochs = []
    for kind, own in ((ds.DataLoader, where), (data.DataLoader, {})):
        torch.manual_seed(1)
        loader = kind(records(50), **options(), **own)
        epochs.append([len(loader), list(loader), list(loader)])
    assert_equal(*epochs)


def test_a_dataset_may_take_any_keys_and_whole_batches(cluster):
    class Table:
        def __getitem__(self, key):
            raise AssertionError

        def __getitems__(self, keys):
            return {"keys": keys}

    loader = ds.DataLoader(Table(), batch_sampler=[["a", ("b", 1)]], collate_fn=lambda rows: rows, service=cluster)
    assert list(loader) == [{"keys": ["a", ("b", 1)]}]


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": range(70)}])
def test_random_draws_differ_between_samples_and_epochs_and_repeat_on_any_workers(clusters, order):
    runs = []
    for own in ({"num_workers": 0}, {"service": clusters(1)}):
        loader = ds.DataLoader(noisy(70), 4, seed=3, **order, **own)
        runs.append([*loader, *loader])
    assert_equal(*runs)
    for field in (1, 2, 3):
        assert len(set(flat(batch[field] for batch in runs[0]))) == 140


def test_the_order_follows_pytorchs_seed_and_a_state_brings_its_own():
    def loader(seed):
        torch.manual_seed(seed)
        return ds.DataLoader(range(40), 4, shuffle=True, num_workers=0)

    first = flat(loader(1))
    assert first == flat(loader(1)) != flat(loader(2))
    state, other = loader(1).state_dict(), loader(2)
    other.load_state_dict(state)
    assert flat(other) == first


def test_a_distributed_sampler_is_honoured_and_not_sharded_again(where):
    for rank in range(2):
        sampler, theirs = (data.DistributedSampler(range(41), 2, rank) for _ in range(2))
        loader = ds.DataLoader(range(41), 4, sampler=sampler, num_consumers=2, consumer_index=rank, **where)
        for epoch in (0, 0, 5):
            sampler.set_epoch(epoch)
            theirs.set_epoch(epoch)
            assert (len(loader), flat(loader)) == (6, list(theirs))
        theirs.set_epoch(6)
        assert flat(loader) == list(theirs), "without set_epoch, the next epoch must still have a new order"
        assert type(pickle.loads(pickle.dumps(sampler)).epoch) is int


def test_a_sampler_is_read_when_its_epoch_starts_and_never_ahead(cluster):
    order = [0, 1, 2]
    loader = ds.DataLoader(range(9), 2, sampler=order, service=cluster)
    assert flat(loader) == [0, 1, 2]
    batches = iter(loader)
    order[:] = [8, 7, 6, 5, 4]
    assert (len(loader), flat(batches)) == (3, order)


def test_an_endless_sampler_is_read_in_parts_and_resumes(cluster):
    class Endless:
        def __iter__(self):
            return (random.randrange(1000) for _ in itertools.count())

    def loader():
        return ds.DataLoader(range(1000), 9, sampler=Endless(), service=cluster)

    random.seed(0)
    expected = list(itertools.islice(Endless(), 9 * 4200))
    random.seed(0)
    first, second = loader(), loader()
    received = []
    for batch in itertools.islice(first, 4100):
        received += batch.tolist()
        random.random()
    second.load_state_dict(first.state_dict())
    assert received + flat(itertools.islice(second, 100)) == expected


@pytest.mark.parametrize("remainder", ["drop", "pad", "uneven"])
def test_ranks_share_a_samplers_batches(where, remainder):
    whole = list(ds.DataLoader(noisy(20), 3, sampler=range(20), num_workers=0, seed=0))
    expected = {"drop": whole[:6], "pad": whole + whole[:2], "uneven": whole}[remainder]
    for rank in range(3):
        share = {"num_consumers": 3, "consumer_index": rank, "remainder": remainder}
        loader = ds.DataLoader(noisy(20), 3, sampler=range(20), **share, **where)
        assert len(loader) == len(expected[rank::3])
        assert_equal(list(loader), expected[rank::3])


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": seeded()},
        lambda: {"sampler": data.DistributedSampler(range(14), 2, 1)},
        lambda: {"sampler": data.WeightedRandomSampler([1.0] * 14, 10, generator=seeded())},
    ],
)
def test_a_state_restores_at_every_step_of_two_epochs(options):
    def loader():
        return ds.DataLoader(noisy(14), 3, num_workers=0, **options())

    def run(loader):
        for _ in range(loader.epoch, 2):
            for batch in loader:
                yield batch, json.dumps(loader.state_dict())

    steps = list(run(loader()))
    for done, (_, state) in enumerate(steps, 1):
        resumed = loader()
        assert json.loads(state).keys() == resumed.state_dict().keys()
        resumed.load_state_dict(json.loads(state))
        assert_equal(list(run(resumed)), steps[done:])


def test_a_sampler_that_draws_from_the_global_generator_resumes_and_leaves_it_alone(cluster):
    first, second = (ds.DataLoader(range(30), 4, sampler=data.RandomSampler(range(30)), service=cluster) for _ in "ab")
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    before = torch.get_rng_state()
    assert flat(second) == flat(batches)
    assert torch.equal(before, torch.get_rng_state())


def test_rank_zeros_state_restores_another_rank(monkeypatch):
    def rank(index, ranks=2):
        monkeypatch.setenv("RANK", str(index))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        return ds.DataLoader(noisy(30), 2, sampler=data.DistributedSampler(range(30), ranks, index), num_workers=0)

    states, rests = [], []
    for loader in map(rank, range(2)):
        batches = iter(loader)
        next(batches)
        states.append(loader.state_dict())
        rests.append(list(batches))
    assert states[0] == states[1]
    assert rests[0][0][1].tolist() != rests[1][0][1].tolist(), "ranks must not draw the same numbers"
    resumed, wider = rank(1), rank(1, 3)
    resumed.load_state_dict(states[0])
    assert_equal(list(resumed), rests[1])
    wider.load_state_dict(states[0])
    with pytest.raises(errors.FailedPrecondition, match="number of ranks was 2, not 3"):
        list(wider)


def test_a_sampler_that_gives_another_order_after_a_resume_is_named():
    first, second = (ds.DataLoader(range(9), 2, sampler=order, num_workers=0) for order in (range(9), range(1, 9)))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(errors.FailedPrecondition, match="range gives epoch 0 another order"):
        list(second)


def test_a_change_to_the_dataset_shows_in_the_next_epoch_unless_workers_are_persistent(cluster):
    samples = [1, 2]
    fresh, persistent = (ds.DataLoader(samples, service=cluster, persistent_workers=kept) for kept in (False, True))
    assert flat(fresh) == flat(persistent) == [1, 2]
    batches = iter(fresh)
    next(batches)
    samples.append(3)
    assert (flat(fresh), flat(persistent), flat(batches)) == ([1, 2, 3], [1, 2], [2])


def test_worker_init_fn_runs_once_in_each_executor_and_can_reach_the_dataset(cluster, tmp_path):
    tally = Tally(tmp_path)

    class Marked(list):
        def __getitem__(self, index):
            return self.worker == data.get_worker_info().id

    def mark(worker):
        info = data.get_worker_info()
        info.dataset.worker = worker
        tally.add((worker, info.num_workers))

    loader = ds.DataLoader(Marked(range(999)), 32, worker_init_fn=mark, service=cluster, persistent_workers=True)
    assert flat(loader) + flat(loader) == [True] * 1998
    assert {"(0, 2)"} <= set(tally.lines) <= {"(0, 2)", "(1, 2)"}


def stream(count, by_worker=False, by_rank=False):
    class Stream(data.IterableDataset):
        def __iter__(self):
            numbers, info = range(count), data.get_worker_info()
            if by_rank and torch.distributed.is_initialized():
                numbers = numbers[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
            return iter(numbers[info.id :: info.num_workers] if by_worker and info else numbers)

    return Stream()


@pytest.mark.parametrize("by_worker", [False, True])
def test_an_iterable_comes_once_and_resumes(where, by_worker):
    first, second = (ds.DataLoader(stream(200, by_worker), 7, **where) for _ in range(2))
    assert_equal(list(first), list(data.DataLoader(stream(200), 7)))
    received = flat(itertools.islice(first, 11))
    second.load_state_dict(first.state_dict())
    assert received + flat(second) == list(range(200))


def test_shards_are_what_that_many_of_pytorchs_workers_would_give(where):
    loader = ds.DataLoader(stream(11, by_worker=True), 2, shards=2, **where)
    assert [batch.tolist() for batch in loader] == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9]]


def test_an_iterable_is_divided_among_ranks_by_itself_or_by_us_and_never_twice(cluster, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert flat(ds.DataLoader(stream(8, by_rank=True), 2, service=cluster)) == [1, 3, 5, 7]
    assert flat(ds.DataLoader(stream(8, by_rank=True), 2, service=cluster, num_consumers="auto", drop_last=True)) == [
        2,
        3,
        6,
        7,
    ]


def test_an_iterable_gets_the_epoch_that_the_program_forgot_to_set(cluster):
    class Epochal(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader = ds.DataLoader(Epochal(), service=cluster)
    assert flat(loader) + flat(loader) == [0, 1]
    loader.dataset.set_epoch(9)
    assert flat(loader) == [9]


@pytest.mark.parametrize("order", [{}, {"sampler": range(99)}])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_failing_sample_is_named_after_the_batches_before_it(cluster, order, in_bulk):
    class Flawed(list):
        def __getitem__(self, index):
            return 1 // (index - 42)

    if in_bulk:
        Flawed.__getitems__ = lambda self, indices: [self[index] for index in indices]
    batches = iter(ds.DataLoader(Flawed(range(99)), 10, service=cluster, **order))
    assert len(list(itertools.islice(batches, 4))) == 4
    with pytest.raises(ZeroDivisionError, match=r"in fetch\(Flawed\), at sample 42\)"):
        next(batches)


def test_a_pipeline_of_ours_can_be_the_dataset(where):
    loader = ds.DataLoader(ds.Dataset.range(20).filter(lambda x: x % 2).map(lambda x: (x, "a")), 6, **where)
    assert_equal(list(loader), list(data.DataLoader([(x, "a") for x in range(1, 20, 2)], 6)))


def test_a_copy_is_a_loader_of_its_own():
    loader = ds.DataLoader(range(9), 2, shuffle=True, num_workers=0, seed=4, framework="numpy")
    first = flat(loader)
    assert flat(copy.deepcopy(loader)) == flat(pickle.loads(pickle.dumps(loader))) == first != flat(loader)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(9), {"batch_size": 0}, "batch_size must be at least 1"),
        (range(9), {"shuffle": True, "sampler": [0]}, "not both"),
        (range(9), {"batch_size": 2, "batch_sampler": [[0]]}, "batch_sampler takes the place"),
        (range(9), {"batch_size": None, "drop_last": True}, "no batches"),
        (range(9), {"shards": 2}, "shards is for an iterable"),
        (range(9), {"sampler": [0], "job_name": "x"}, "cannot be kept with job_name"),
        (range(9), {"num_worker": 2}, "num_worker"),
        (stream(9), {"shuffle": True}, "Stream is iterable"),
        (iter(range(9)), {}, "only once"),
        (7, {}, "int has neither"),
    ],
)
def test_wrong_arguments_are_refused_at_once(dataset, options, message):
    with pytest.raises((TypeError, errors.InvalidArgument), match=message):
        ds.DataLoader(dataset, **options)


def test_seeds_that_worker_init_fn_sets_leave_an_iterables_sequence_alone(cluster):
    class Draws(data.IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(4))

    plain, seeded = (ds.DataLoader(Draws(), worker_init_fn=fn, service=cluster, seed=1) for fn in (None, random.seed))
    assert flat(plain) == flat(seeded)


def test_naming_an_epoch_that_has_begun_does_not_make_its_last_state_repeat_it():
    loader = ds.DataLoader(stream(4), num_workers=0)
    for _ in loader:
        loader.sampler.set_epoch(0)
    assert loader.state_dict()["epoch"] == 1


@pytest.mark.parametrize(
    "order",
    [
        lambda: {"sampler": data.RandomSampler(range(24))},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(torch.initial_seed())},
    ],
)
def test_ranks_that_are_seeded_differently_still_divide_one_order(monkeypatch, order):
    monkeypatch.setenv("WORLD_SIZE", "2")
    received = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(rank)
        received += flat(ds.DataLoader(range(24), 3, num_workers=0, num_consumers="auto", **order()))
    assert received != sorted(received) == list(range(24))


def test_what_a_worker_changes_in_the_dataset_is_gone_in_the_next_epoch(cluster):
    class Scaled:
        def __init__(self):
            self.pixels = torch.full((4, 999), 8.0)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.pixels[index].div_(2)[0], self.seed

    def note_seed(worker):
        data.get_worker_info().dataset.seed = data.get_worker_info().seed - worker

    loader = ds.DataLoader(Scaled(), 4, service=cluster, worker_init_fn=note_seed)
    values, seeds = zip(*(batch for _ in range(4) for batch in loader), strict=True)
    assert flat(values) == [4.0] * 16
    assert len(set(flat(seeds))) == 4


def test_each_shard_of_an_iterable_has_a_copy_of_its_own(where):
    class Files(data.IterableDataset):
        def __init__(self):
            self.files = list(range(8))

        def __iter__(self):
            random.Random(0).shuffle(self.files)
            self.files = self.files[data.get_worker_info().id :: 4]
            while self.files:
                yield self.files.pop()

    loader = ds.DataLoader(Files(), None, shards=4, **where)
    assert sorted(loader) == sorted(loader) == list(range(8))


def test_a_samplers_own_error_is_raised_and_its_list_may_be_reused():
    class Flawed:
        def __len__(self):
            return 8

        def __iter__(self):
            yield from range(8 / 1)

    with pytest.raises(TypeError, match="float"):
        list(ds.DataLoader(range(8), 2, sampler=Flawed(), num_workers=0))

    def refilled(batch):
        for index in range(3):
            batch[:] = [index]
            yield batch

    assert flat(ds.DataLoader(np.arange(8), None, sampler=refilled([]), num_workers=0)) == [0, 1, 2]


def test_loaders_that_share_a_sampler_stay_in_step_with_or_without_set_epoch():
    sampler, orders = data.DistributedSampler(range(16), 2, 0), []
    first, second = (ds.DataLoader(range(16), 2, sampler=sampler, num_workers=0) for _ in range(2))
    for epoch in (None, None, 7, None, 3):
        if epoch is not None:
            sampler.set_epoch(epoch)
        ours, theirs = map(flat, zip(*zip(first, second, strict=True), strict=True))
        assert ours == theirs not in orders
        orders.append(ours)


def test_rank_zeros_state_never_gives_another_rank_its_draws(monkeypatch, caplog):
    def rank(index, own_generator):
        monkeypatch.setenv("RANK", str(index))
        generator = torch.Generator().manual_seed(index) if own_generator else None
        sampler = data.WeightedRandomSampler([1.0] * 999, 20, generator=generator)
        return ds.DataLoader(range(999), 2, sampler=sampler, num_workers=0)

    monkeypatch.setenv("WORLD_SIZE", "2")
    for own_generator in (False, True):
        rests = []
        for index in (1, 0):
            batches = iter(loader := rank(index, own_generator))
            next(batches)
            state = loader.state_dict()
            rests.insert(0, flat(batches))
        resumed = rank(1, own_generator)
        resumed.load_state_dict(state)
        assert flat(resumed) == rests[1] != rests[0]
        assert ("seeded otherwise" in caplog.text) == own_generator


@pytest.mark.parametrize("steps", [0, 3])
def test_rank_zeros_state_gives_another_rank_its_own_order_in_a_later_epoch_or_raises(monkeypatch, steps):
    def rank(index):
        monkeypatch.setenv("RANK", str(index))
        return ds.DataLoader(range(20), 2, True, generator=torch.Generator().manual_seed(index), num_workers=0)

    monkeypatch.setenv("WORLD_SIZE", "2")
    for index in (1, 0):
        loader = rank(index)
        assert flat(loader) != flat(loader)
        batches = iter(loader)
        list(itertools.islice(batches, steps))
        state = loader.state_dict()
        if index == 1:
            expected = flat(batches), flat(loader)
    torch.rand(1, generator=loader.generator)  # nobody else can know of this draw
    unknowable = loader.state_dict() if not steps else None
    resumed = rank(1)
    resumed.load_state_dict(state)
    assert (flat(resumed), flat(resumed)) == expected
    if unknowable:
        with pytest.raises(errors.FailedPrecondition, match="Load on each rank the state that it saved"):
            rank(1).load_state_dict(unknowable)


def test_ranks_agree_on_the_seed_before_they_know_that_they_are_ranks():
    received = []
    for rank in range(2):
        torch.manual_seed(rank)
        received += flat(ds.DataLoader(range(12), 2, True, num_workers=0, num_consumers=2, consumer_index=rank))
    assert sorted(received) == list(range(12))


def test_a_state_can_be_saved_after_any_number_of_peeks():
    loader = ds.DataLoader(range(12), 2, sampler=data.RandomSampler(range(12)), num_workers=0)
    for step, _ in enumerate(itertools.islice(loader, 5), 1):
        next(iter(loader))
        assert step == 1 or loader.state_dict()["position"] == step


def test_two_loaders_are_independent_and_a_loaders_shape_is_fixed():
    first, second = (ds.DataLoader(range(99), 2, shuffle=True, num_workers=0) for _ in range(2))
    assert flat(first) != flat(second)
    with pytest.raises(errors.InvalidArgument, match="batch_size cannot be changed"):
        first.batch_size = 4


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": data.RandomSampler(range(20))}])
def test_seeding_torch_again_before_an_epoch_repeats_it_as_in_pytorch(options):
    def epoch(loader, seed):
        torch.manual_seed(seed)
        return [[part.tolist() for part in batch] for batch in loader]

    loader, resumed = (ds.DataLoader(noisy(20), 4, num_workers=0, **options) for _ in range(2))
    first = epoch(loader, 1)
    assert epoch(loader, 2) != first == epoch(loader, 1)
    torch.manual_seed(1)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert (epoch(resumed, 1), epoch(resumed, 1), resumed.epoch) == (first[1:], first, 5)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_the_program_updates_is_read_only_a_few_batches_ahead(workers):
    class Hardest:
        def __init__(self):
            self.losses = np.zeros(100)

        def __len__(self):
            return 60

        def __iter__(self):
            for _ in range(60):
                yield [int(self.losses.argmax())]

        def update(self, index, loss):
            self.losses[index] = loss

    sampler, seen = Hardest(), []
    for step, batch in enumerate(ds.DataLoader(range(100), batch_sampler=sampler, num_workers=workers)):
        seen.append(batch.item())
        sampler.update(step, step)
    assert len(seen) == 60
    assert all(step - 2 * workers - 3 <= index <= step for step, index in enumerate(seen))


def test_a_state_beyond_the_end_of_an_iterable_is_refused():
    class Once(data.IterableDataset):
        def __init__(self):
            self.numbers = iter(range(5))

        def __iter__(self):
            return self.numbers

    dataset = Once()
    first, second = (ds.DataLoader(dataset, num_workers=0) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(errors.FailedPrecondition, match="before the state was saved"):
        list(second)


def test_a_workers_seed_is_torchs_and_fits_into_a_tensor():
    class Seeds(list):
        def __getitem__(self, _):
            return torch.initial_seed(), data.get_worker_info().seed

    torchs, workers = zip(*ds.DataLoader[int](Seeds(range(40)), num_workers=1), strict=True)
    assert flat(torchs) == flat(workers)
