import bisect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.equality import assert_same

from dataservice import Dataset, errors

lengths = st.lists(st.integers(0, 25), max_size=60)


def examples(sizes):
    """Token t of example e is 100 * e + t + 1, and its label the negative."""
    tokens = [100 * number + 1 + np.arange(size) for number, size in enumerate(sizes)]
    return Dataset.from_sequence([{"tokens": row, "labels": -row} for row in tokens]), tokens


def segments(rows, length):
    """Checks each row's layout, and returns its runs of tokens."""
    found = []
    for row in rows:
        assert all(field.shape == (length,) for field in row.values())
        used = int((row["segment_ids"] > 0).sum())
        assert used
        assert row["tokens"][used:].tolist() == row["positions"][used:].tolist() == [0] * (length - used)
        assert row["labels"].tolist() == [*-row["tokens"][:used], *[-100] * (length - used)]
        assert set(np.diff(row["segment_ids"][:used], prepend=0)) <= {0, 1}
        for segment in range(1, row["segment_ids"].max() + 1):
            part = row["segment_ids"] == segment
            assert row["positions"][part].tolist() == list(range(part.sum()))
            assert len(set(row["tokens"][part] // 100)) == 1
            found.append(row["tokens"][part].tolist())
    return found


@given(lengths, st.integers(1, 30))
def test_concat_cuts_the_token_stream_into_full_rows(sizes, length):
    dataset, tokens = examples(sizes)
    rows = list(dataset.pack(length, pad_value={"labels": -100}))
    assert [token for run in segments(rows, length) for token in run] == [token for row in tokens for token in row]
    assert len(rows) == -(-sum(sizes) // length)


@given(lengths, st.integers(25, 40), st.sampled_from([None, 7]))
def test_fit_places_every_example_whole_and_once(sizes, length, split_size):
    dataset, tokens = examples(sizes)
    rows = list(dataset.pack(length, mode="fit", pad_value={"labels": -100}).with_options(split_size=split_size))
    assert sorted(segments(rows, length)) == [row.tolist() for row in tokens if len(row)]
    if split_size is None and len(rows) > 1:  # no two rows could have been one
        assert sum(sorted(int((row["tokens"] > 0).sum()) for row in rows)[:2]) > length


def test_fit_chooses_the_best_row_and_not_the_first():
    rows = examples([3, 7, 6, 4, 5, 5])[0].pack(10, mode="fit")
    assert [sorted(set(row["tokens"] // 100)) for row in rows] == [[0, 1], [2, 3], [4, 5]]


def test_fit_says_what_it_does_with_an_example_that_is_too_long():
    dataset = Dataset.from_sequence([[1], [2, 3, 4, 5, 6]])

    def tokens(packed):
        return [row["tokens"].tolist() for row in packed]

    with pytest.raises(errors.InvalidArgument, match=r"5 tokens does not fit a row of 3.*truncate.*at sample 1"):
        list(dataset.pack(3, mode="fit"))
    assert tokens(dataset.pack(3, mode="fit", too_long="truncate")) == [[1, 0, 0], [2, 3, 4]]
    assert tokens(dataset.pack(3, mode="fit", too_long="split")) == [[1, 5, 6], [2, 3, 4]]
    assert tokens(dataset.pack(3, mode="fit").ignore_errors()) == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("element", "pad_value", "message"),
    [
        ({"tokens": [1], "text": "a"}, 0, r"cannot pack field \['text'\]"),
        ({"tokens": [1], "labels": [1, 2]}, 0, "must have one length"),
        ({"tokens": np.ones(1, np.uint16)}, -100, r"-100 does not fit field \['tokens'\].*uint16"),
        ({"tokens": [1]}, {"label": 1}, "pad_value names 'label'"),
    ],
)
def test_what_cannot_be_packed_is_named(element, pad_value, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        list(Dataset.from_sequence([element]).pack(4, pad_value=pad_value))


def test_padded_batch_pads_each_field_with_its_value_and_gives_the_lengths():
    rows = [
        {"ids": [5], "audio": np.ones((3, 1), np.float32), "speaker": 1, "text": "a", "fixed": np.ones(1)},
        {"ids": [], "audio": np.ones((1, 2), np.float32), "speaker": 2, "text": "b", "fixed": np.ones(1)},
    ]
    (batch,) = Dataset.from_sequence(rows).padded_batch(4, pad_value={"ids": -1, "fixed": None}, multiple=2)
    expected = {
        "ids": np.array([[5, -1], [-1, -1]]),
        "audio": np.array([[[1, 0]] * 3 + [[0, 0]], [[1, 1]] + [[0, 0]] * 3], np.float32),
        "speaker": np.array([1, 2]),
        "text": ["a", "b"],
        "fixed": np.ones((2, 1)),
        "lengths": {"ids": np.array([1, 0]), "audio": np.array([3, 1])},
    }
    assert_same(batch, expected)


def test_a_padded_batch_that_is_not_a_dict_comes_with_its_lengths_as_a_pair():
    torch = pytest.importorskip("torch")
    (batch,) = Dataset.from_sequence([(torch.ones(1), 7), (torch.ones(2), 8)]).padded_batch(2, pad_value=(9,))
    assert_same(batch, ((torch.tensor([[1.0, 9], [1, 1]]), np.array([7, 8])), (torch.tensor([1, 2]), None)))


bucket_sizes = st.lists(st.integers(1, 6), min_size=3, max_size=3)


def bucketed(sizes, batch_sizes, group):
    pairs = Dataset.from_sequence(list(enumerate(sizes)))
    return list(pairs.bucket_by_length(lambda pair: pair[1], [8, 16], batch_sizes, group=group, collate=list))


@given(lengths, bucket_sizes)
def test_each_element_is_batched_once_with_others_of_its_bucket(sizes, batch_sizes):
    batches = bucketed(sizes, batch_sizes, 1)
    for bucket, size in enumerate(batch_sizes):
        members = [pair for pair in enumerate(sizes) if bisect.bisect_right([8, 16], pair[1]) == bucket]
        assert [batch for batch in batches if batch[0] in members] == [
            members[at : at + size] for at in range(0, len(members), size)
        ]


@given(lengths, bucket_sizes, st.integers(2, 4))
def test_groups_are_whole_and_only_a_few_elements_leave_their_bucket(sizes, batch_sizes, group):
    batches = bucketed(sizes, batch_sizes, group)
    assert sorted(pair for batch in batches for pair in batch) == list(enumerate(sizes))
    assert all(0 < len(batch) <= max(batch_sizes) for batch in batches)
    if len(sizes) >= group and min(batch_sizes) > 1:
        assert len(batches) % group == 0
        strays = 0
        for start in range(0, len(batches), group):
            buckets = [bisect.bisect_right([8, 16], n) for batch in batches[start : start + group] for _, n in batch]
            strays += sum(bucket != max(buckets) for bucket in buckets)
        assert strays <= 3 * (group - 1)


def test_buckets_are_padded_by_default():
    (batch,) = Dataset.from_sequence([{"x": [1]}, {"x": [2, 3]}]).bucket_by_length(lambda e: len(e["x"]), [9], 2)
    assert_same(batch, {"x": np.array([[1, 0], [2, 3]]), "lengths": {"x": np.array([1, 2])}})


def test_map_split_sees_one_split_at_a_time_and_may_leave_elements():
    assert list(Dataset.range(70).map_split(lambda elements: [len(list(elements))])) == [32, 32, 6]
    assert list(Dataset.range(70).resplit(20).map_split(lambda elements: [next(elements)])) == [0, 20, 40, 60]


def test_a_mix_counts_what_reaches_it_and_ends_as_told():
    evens, rows = Dataset.range(60).filter(lambda x: x % 2 == 0), Dataset.from_sequence([[1] * 5] * 8).pack(2)
    first = [type(element) is int for element in Dataset.mix({"a": evens, "b": rows}, {"b": 0.25, "a": 0.75})]
    assert (sum(first), len(first)) == (30, 40)
    assert all(abs(sum(first[start : start + 12]) - 9) <= 1 for start in range(28))
    everything = list(Dataset.mix([evens, rows], [3, 1], stop="all"))
    assert [element for element in everything if type(element) is int] == list(evens)
    assert len(everything) == 50


def test_a_mix_of_indexed_datasets_is_indexed():
    mixed = Dataset.mix([Dataset.range(10**12), Dataset.range(-5, 0).repeat(), Dataset.range(3)], [2, 1, 0])
    assert abs(len(mixed) - 1.5e12) <= 1
    assert sorted(mixed[index] for index in range(3 * 10**11, 3 * 10**11 + 3)) == [-5, 2 * 10**11, 2 * 10**11 + 1]


@pytest.mark.parametrize("place", [0, 50])
@pytest.mark.parametrize("stray", [{"tokens": np.ones((2, 2), int)}, {"tokens": [1], "extra": [1]}])
def test_one_example_of_another_form_is_the_only_one_to_fail(stray, place):
    rows = [{"tokens": [1, 2]}] * 100
    packed = Dataset.from_sequence([*rows[:place], stray, *rows[place:]]).pack(4)
    assert len(list(packed.ignore_errors())) == 50
    with pytest.raises(
        errors.InvalidArgument, match=rf"most examples hold 'tokens' of shape \(n\).*at sample {place}\)"
    ):
        list(packed)


def test_a_small_resplit_before_pack_warns_of_the_padding():
    with pytest.warns(UserWarning, match=r"resplit\(8\) makes those short"):
        Dataset.range(9).resplit(8).map(list).pack(9)


def test_padding_takes_empty_arrays_words_and_nested_lists_as_users_mean_them():
    rows = [
        {"ids": np.array([]), "words": ["a", "b"], "boxes": [], "spans": [[1], [2, 3]]},
        {"ids": np.array([7]), "words": [], "boxes": [[1, 2]], "spans": []},
    ]
    (batch,) = Dataset.from_sequence(rows).padded_batch(2, pad_value={"spans": None})
    assert_same(batch["ids"], np.array([[0], [7]]))
    assert batch["boxes"].tolist() == [[[0, 0]], [[1, 2]]]
    assert (batch["words"], batch["spans"]) == ([["a", "b"], []], [[[1], [2, 3]], []])
    with pytest.raises(errors.InvalidArgument, match=r"cannot pad field \['spans'\]"):
        list(Dataset.from_sequence(rows).padded_batch(2))
