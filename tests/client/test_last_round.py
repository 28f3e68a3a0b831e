"""`remainder="auto"`: ranks take equal steps, and unshuffled data comes exactly once."""

import contextlib
import itertools
import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dataservice as ds
from dataservice import Dataset, errors
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.steps.batch_edges import BatchEdges

pytestmark = pytest.mark.long

names = (f"last round {number}" for number in itertools.count())


def with_draw(batch):
    return [(int(sample), random.random()) for sample in batch]


SHAPES = {
    "indexed": lambda n, size: Dataset.range(n).batch(size).map(with_draw),
    "long splits": lambda n, size: Dataset.range(n).batch(size).map(with_draw).with_options(split_size=16),
    "filtered": lambda n, size: Dataset.range(2 * n).filter(lambda x: x < n).batch(size).map(with_draw),
    "in the client": lambda n, size: Dataset.range(2 * n).filter(lambda x: x < n).batch(size),
    "streamed": lambda n, size: (
        Dataset.from_shards([range(n // 2), range(n // 2, n)], iter)
        .batch(size)
        .map(with_draw)
        .with_options(split_size=7)
    ),
    "before a stage": lambda n, size: Dataset.range(n).batch(size + 32).resplit(3).map(with_draw),
}


def samples_of(batches):
    return [sample[0] if isinstance(sample, tuple) else int(sample) for batch in batches for sample in batch]


def plain(batch):
    return batch if isinstance(batch, list) else batch.tolist()


@contextlib.contextmanager
def ranks(make, count, state=None):
    name = next(names)
    with contextlib.ExitStack() as stack:
        loaders = [stack.enter_context(make(name, num_consumers=count, consumer_index=index)) for index in range(count)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        yield loaders


def read(loaders):
    """The batches of an epoch in turn, and the state after each round."""
    batches, states = [], []
    for one_round in zip(*loaders, strict=True):
        batches += map(plain, one_round)
        states.append(loaders[0].state_dict())
        assert all(loader.state_dict() == states[-1] for loader in loaders)
    return batches, states


def check_epoch_and_resumes(make, length, count, other_count, back):
    with ranks(make, count) as loaders:
        batches, states = read(loaders)
    assert samples_of(batches) == list(range(length))
    assert all(batches)
    rounds = max(1, len(states) - back)
    if rounds == len(states):
        return batches
    with ranks(make, count, states[rounds - 1]) as loaders:
        assert read(loaders)[0] == batches[rounds * count :]
    rest = samples_of(batches[rounds * count :])
    with ranks(make, other_count, states[rounds - 1]) as loaders:
        if len(rest) >= other_count:
            assert samples_of(read(loaders)[0]) == rest
        else:
            with pytest.raises(errors.InvalidArgument, match="cannot take equal steps"):
                read(loaders)
    return batches


@pytest.mark.parametrize("place", ["inline", "service", "on demand"])
@settings(max_examples=settings().max_examples // 8)
@given(
    shape=st.sampled_from(list(SHAPES)),
    length=st.integers(5, 150),
    size=st.integers(2, 9),
    counts=st.tuples(st.integers(2, 5), st.integers(1, 5)),
    back=st.integers(0, 3),
)
@example(shape="long splits", length=49, size=4, counts=(4, 3), back=1)
@example(shape="streamed", length=49, size=4, counts=(4, 2), back=1)
def test_every_sample_comes_once_in_equal_steps_also_after_a_resume(clusters, place, shape, length, size, counts, back):
    dataset = SHAPES[shape](length, size)

    def make(name, **share):
        if place == "service":
            return dataset.distribute(clusters(2), job_name=name, timeout=60, **share)
        return dataset.distribute(executors=0 if place == "inline" else 1, timeout=60, **share)

    batches = check_epoch_and_resumes(make, length, *counts, back)
    inline = list(map(plain, dataset))
    whole = max(0, len(batches) - 2 * counts[0])
    assert batches[:whole] == inline[:whole]
    assert max(map(len, batches)) <= max(map(len, inline))


@given(
    size=st.integers(2, 6),
    ranks=st.integers(2, 6),
    first=st.integers(0, 5),
    length=st.integers(0, 90),
    count=st.integers(1, 40),
)
def test_what_is_said_before_the_end_is_known_holds_wherever_the_end_is(size, ranks, first, length, count):
    edges = BatchEdges(size, ranks=ranks, first_round=first)
    assert edges.certain_count(edges.needed_for(count)) >= count > edges.certain_count(edges.needed_for(count) - 1)
    if length >= edges.needed_for(count):
        assert edges.members(count - 1, length) == edges.members(count - 1, ENDLESS)
    assert edges.earliest_start(count) <= edges.start(count, length) or count >= edges.count(length)


def share_of(dataset, index=0, count=4, **options):
    return dataset.distribute(executors=0, num_consumers=count, consumer_index=index, **options)


@pytest.mark.parametrize(
    ("dataset", "steps"),
    [
        (Dataset.range(45).batch(4), 3),
        (Dataset.range(49).batch(4), 4),
        (Dataset.range(49).shuffle(reshuffle=False).batch(4), 4),
        (Dataset.range(49).shuffle().batch(4), 3),
        (Dataset.range(55).batch(4, drop_remainder=True), 3),
        (Dataset.range(12), 3),
        (Dataset.range(98).filter(lambda x: x % 2).with_options(length=49).batch(4), 4),
    ],
)
def test_len_is_the_number_of_steps_and_only_a_new_shuffle_or_drop_remainder_drops(dataset, steps, caplog):
    assert [(len(loader), len(list(loader))) for loader in (share_of(dataset, n) for n in range(4))] == [
        (steps, steps)
    ] * 4
    assert not caplog.records


@pytest.mark.parametrize(
    "dataset",
    [
        Dataset.range(13),
        Dataset.range(13).batch(1),
        Dataset.range(3).batch(2),
        Dataset.range(9).filter(lambda x: x < 3).batch(2),
        Dataset.range(99).filter(bool),
        Dataset.range(99).batch(4).filter(len),
    ],
)
def test_where_no_cut_is_possible_the_first_batch_raises_and_names_the_choices(dataset):
    with pytest.raises(errors.InvalidArgument, match=r'remainder="uneven".*remainder="pad".*remainder="drop"'):
        next(iter(share_of(dataset)))
    assert next(iter(share_of(dataset, remainder="uneven"))) is not None


def test_an_endless_dataset_has_no_last_round():
    assert next(iter(share_of(Dataset.range(9).filter(bool).repeat(), index=1))) == 2


@pytest.mark.parametrize("sampler", [None, "with a length", "without one"])
@pytest.mark.parametrize(("length", "back"), [(45, 1), (49, 1), (49, 2), (49, 3)])
def test_a_data_loader_evaluates_every_sample_once(sampler, length, back):
    data = pytest.importorskip("torch").utils.data

    class Stream:
        def __iter__(self):
            return iter(range(length))

    def make(_, **share):
        given = {None: None, "with a length": data.SequentialSampler(range(length)), "without one": Stream()}[sampler]
        return ds.DataLoader(range(length), 4, sampler=given, num_workers=0, **share)

    check_epoch_and_resumes(make, length, 4, 3, back)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"drop_last": True}, {"sampler": "random"}])
def test_a_data_loader_that_shuffles_or_has_drop_last_drops(options):
    data = pytest.importorskip("torch").utils.data
    options = {"sampler": data.RandomSampler(range(55))} if "sampler" in options else options
    loader = ds.DataLoader(range(55), 4, num_workers=0, num_consumers=4, consumer_index=0, **options)
    assert len(loader) == len(list(loader)) == 3
