import itertools
import random
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import list_model
from support.equality import outcome
from support.pipelines import pipelines, split_sizes

from dataservice import Dataset, errors

MANY = settings(max_examples=5 * settings().max_examples)


@MANY
@given(pipelines(), split_sizes)
def test_the_inline_run_equals_a_plain_list(case, split_size):
    assert list(case.dataset.with_options(split_size=split_size)) == case.model


@given(pipelines())
def test_a_known_length_and_indexing_agree_with_the_list(case):
    if case.indexed:
        assert len(case.dataset) == len(case.model)
        for index in itertools.islice(range(-len(case.model), len(case.model)), 0, None, 17):
            assert case.dataset[index] == case.model[index]


@given(pipelines(modelled=False), split_sizes)
def test_a_dataset_gives_the_same_each_time(case, split_size):
    dataset = case.dataset.with_options(split_size=split_size)
    assert outcome(dataset) == outcome(dataset)


# The steps below depend on the epoch or on the splits, so they are modelled directly after a source.

seeds = st.integers(0, 2**64 - 1)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(1, 30), seeds, st.integers(0, 3))
def test_a_shuffled_stream_equals_a_plain_list(sizes, window, seed, epoch):
    shards = [range(100 * number, 100 * number + size) for number, size in enumerate(sizes)]
    mixed = list(list_model.in_turn(list_model.shard_order(shards, seed, epoch), 16))
    dataset = Dataset.from_shards(shards, iter).shuffle(window).with_options(seed=seed, epoch=epoch)
    assert list(dataset) == list_model.shuffle(mixed, window, seed, epoch=epoch)


@given(st.integers(0, 80), st.integers(1, 40), seeds, st.integers(0, 3))
def test_random_draws_equal_those_of_plainly_seeded_generators(size, split_size, seed, epoch):
    source = Dataset.range(size).with_options(seed=seed, epoch=epoch, split_size=split_size)
    own = source.random_map(lambda _, rng: rng.random())
    assert list(own) == [list_model.element_generator(seed, epoch, position).random() for position in range(size)]
    expected = []
    for split, members in enumerate(list_model.chunks(range(size), split_size)):
        generator = list_model.split_generator(seed, epoch, split)
        expected += [generator.random() for _ in members]
    assert list(source.map(lambda _: random.random())) == expected


@given(st.lists(st.integers(0, 9), max_size=60), st.integers(9, 20), st.sampled_from(["concat", "fit"]), split_sizes)
def test_packed_rows_equal_a_plain_list(lengths, row_length, mode, split_size):
    examples = [[number + 1] * length for number, length in enumerate(lengths)]
    rows = Dataset.from_sequence(examples).pack(row_length, mode=mode).with_options(split_size=split_size)
    splits = list_model.chunks(examples, split_size or 4096)
    expected = [row for split in splits for row in list_model.pack(split, row_length, mode)]
    assert [{name: field.tolist() for name, field in row.items()} for row in rows] == expected


@given(st.lists(st.integers(0, 30), max_size=80), st.lists(st.integers(1, 5), min_size=3, max_size=3), split_sizes)
def test_buckets_and_a_rule_for_each_split_equal_a_plain_list(values, sizes, split_size):
    source = Dataset.from_sequence(values).with_options(split_size=split_size)
    splits = list_model.chunks(values, split_size or 4096)
    expected = [batch for split in splits for batch in list_model.buckets(split, [10, 20], sizes)]
    assert list(source.bucket_by_length(int, [10, 20], sizes, collate=list)) == expected
    assert list(source.map_split(lambda split: [sum(split)])) == list(
        map(sum, list_model.chunks(values, split_size or 32))
    )


@given(st.lists(st.integers(0, 30), max_size=80), st.integers(1, 5), st.integers(1, 50), split_sizes)
def test_batches_by_key_and_by_size_equal_a_plain_list(values, size, window, split_size):
    source = Dataset.from_sequence(values).with_options(split_size=split_size)
    splits = list_model.chunks(values, split_size or 4096)
    expected = [batch for split in splits for batch in list_model.by_key(split, lambda x: x % 4, size)]
    assert list(source.group_by(lambda x: x % 4, size, collate=list)) == expected
    expected = [batch for part in list_model.chunks(values, window) for batch in list_model.by_size(part, 30 * size)]
    assert list(source.batch_by_size(int, 30 * size, window=window, collate=list)) == expected


@given(st.lists(st.integers(0, 8), max_size=50), st.integers(0, 70), st.booleans(), seeds, st.integers(0, 3))
def test_a_sample_equals_a_plain_list(weights, count, replace, seed, epoch):
    weights = [*weights, 8]
    count = count if replace else min(count, sum(map(bool, weights)))
    dataset = Dataset.range(len(weights)).sample(weights, count, replace=replace).with_options(seed=seed, epoch=epoch)
    assert list(dataset) == list_model.sample(range(len(weights)), weights, count, replace, seed, epoch)


@settings(max_examples=settings().max_examples // 4)
@given(pipelines())
def test_a_snapshot_equals_the_plain_list_when_it_is_filled_and_when_it_is_read(case):
    with tempfile.TemporaryDirectory() as folder:
        stored = case.dataset.snapshot(folder)
        assert list(stored) == list(stored.with_options(epoch=1)) == case.model


def test_a_length_that_an_empty_repeat_belies_raises(cluster):
    dataset = Dataset.range(9).filter(lambda x: x < 0).repeat().take(300).batch(4)
    with dataset.distribute(cluster, timeout=60) as loader:
        for source in (dataset, loader):
            with pytest.raises(errors.FailedPrecondition, match=r"after 0 elements, but its len\(\) is 75"):
                list(source)
