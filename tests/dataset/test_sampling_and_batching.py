"""`sample`, `window`, `batch_by_size`, `group_by`, `from_generator`, `reduce` and slices."""

import collections
import itertools
import os
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.equality import assert_same, outcome

from dataservice import Dataset, errors


def draw(x):
    return x + random.random()


def own_draw(x, rng):
    return x + rng.random()


WEIGHTS = np.arange(40) % 5
FILTERED = Dataset.range(150).shuffle().filter(lambda x: x % 4)
PIPELINES = {
    "sample": Dataset.range(40).random_map(own_draw).map(draw, threads=2).sample(WEIGHTS, 150).map(draw).batch(3),
    "sample once each": Dataset.range(40).sample(WEIGHTS, replace=False).repeat(2),
    "window": Dataset.range(120).shuffle().map(draw).window(4, shift=1),
    "window after a filter": FILTERED.window(5, shift=2).shuffle(6).map(sum),
    "window with gaps": FILTERED.window(2, shift=5),
    "by size": FILTERED.batch_by_size(lambda x: x % 9, 20, window=40, group=3, collate=np.array).map(draw),
    "by key": FILTERED.group_by(lambda x: x % 3, 4).map(draw).with_options(split_size=50),
    "generator": Dataset.from_generator(lambda: map(draw, range(90))).map(abs).cache().shuffle(9)[4::2],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_ranks_get_the_one_sequence_and_resume_on_another_number(name, cluster):
    dataset = PIPELINES[name]
    whole = list(dataset)

    def ranks(count):
        options = {"job_name": f"{name} {count}", "num_consumers": count, "remainder": "uneven", "timeout": 60}
        return [dataset.distribute(cluster, consumer_index=index, **options) for index in range(count)]

    before = ranks(2)
    received = [element for pair in itertools.islice(zip(*before, strict=True), 5) for element in pair]
    after = ranks(3)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    received += [element for turn in itertools.zip_longest(*after) for element in turn if element is not None]
    for loader in before + after:
        loader.close()
    assert_same(received, whole)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_resume_goes_on_from_every_position(name):
    loader = PIPELINES[name].distribute(executors=0)
    elements, states = zip(*[(element, loader.state_dict()) for element in loader], strict=True)
    for position, state in enumerate(states[:-1], 1):
        loader.load_state_dict(state)
        assert_same(tuple(itertools.islice(loader, 3)), elements[position : position + 3])


def test_a_sample_follows_its_weights_and_is_new_in_each_epoch():
    dataset = Dataset.range(4).sample([1, 0, 2, 7], 20_000)
    assert np.bincount(list(dataset)) / 20_000 == pytest.approx([0.1, 0, 0.2, 0.7], abs=0.01)
    assert list(dataset[:50]) != list(dataset[:50].with_options(epoch=1))
    pairs = Dataset.range(3).sample([1, 2, 7], 2, replace=False).repeat(1000).batch(2)
    counts = collections.Counter(tuple(pair) for pair in pairs)
    assert counts[2, 1] / 1000 == pytest.approx(0.7 * 2 / 3, abs=0.05)
    assert all(first != second for first, second in counts)


def test_an_element_that_is_drawn_again_is_the_same_element():
    dataset = Dataset.range(3).random_map(own_draw).sample([1, 1, 1], 40)
    assert len(set(dataset)) == 3
    assert [dataset[index] for index in range(40)] == list(dataset)


def test_files_may_be_sampled_and_read_in_windows(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"n": range(40)}), tmp_path / "a.parquet", row_group_size=7)
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(40)))
    expected = list(Dataset.range(40).sample(WEIGHTS, 100))
    table = Dataset.from_parquet(tmp_path / "a.parquet")
    assert [n for batch in table.sample(WEIGHTS, 100).batch(50) for n in batch["n"]] == expected
    assert list(Dataset.from_text(tmp_path / "a.txt").sample(WEIGHTS, 100).map(int)) == expected
    assert [window["n"].tolist() for window in table.window(2, shift=1)] == [[n, n + 1] for n in range(39)]


def test_a_state_knows_the_weights():
    state = Dataset.range(2).sample([1, 2]).distribute(executors=0).state_dict()
    with pytest.raises(errors.FailedPrecondition, match=r"the weights of sample\(2\)"):
        Dataset.range(2).sample([2, 1]).distribute(executors=0).load_state_dict(state)


def test_windows_of_one_split_share_their_elements_even_from_a_reused_buffer():
    calls = []
    buffer = np.zeros(1, int)

    def fill(x):
        calls.append(x)
        buffer[0] = x
        return buffer

    windows = Dataset.range(20).map(fill).window(3, shift=1)
    assert [window.ravel().tolist() for window in windows] == [[n, n + 1, n + 2] for n in range(18)]
    assert calls == list(range(20))


def test_a_failure_takes_every_window_that_holds_it():
    windows = Dataset.range(8).map(lambda x: x + 0 // (x - 3)).window(2, shift=1).ignore_errors()
    assert [window.tolist() for window in windows] == [[0, 1], [1, 2], [4, 5], [5, 6], [6, 7]]


@given(st.lists(st.floats(0, 10), max_size=120), st.integers(1, 6), st.floats(10, 80))
def test_batches_by_size_keep_the_budget_and_come_in_balanced_groups(sizes, group, budget):
    batches = list(Dataset.range(len(sizes)).batch_by_size(sizes.__getitem__, budget, group=group, collate=list))
    assert sorted(itertools.chain(*batches)) == list(range(len(sizes)))
    assert all(len(batch) * max(sizes[at] for at in batch) <= budget for batch in batches)
    for start in range(0, len(batches), group):
        lengths = list(map(len, batches[start : start + group]))
        assert max(lengths) - min(lengths) <= 1
    assert len(batches) % group == 0 or all(len(batch) == 1 for batch in batches)


def test_batches_by_size_are_padded_and_the_map_after_them_is_a_stage_of_single_batches():
    batches = Dataset.from_sequence([{"t": [1]}, {"t": [2, 3]}]).batch_by_size(lambda x: len(x["t"]), 4)
    assert [batch["t"].tolist() for batch in batches] == [[[1, 0], [2, 3]]]
    assert "stage 0 -> map(len)" in batches.map(len).explain()
    assert batches.map(len)._plan.last.split_length == 1


def test_keys_that_are_arrays_count_by_their_values():
    batches = Dataset.range(4).group_by(lambda x: (np.array([x % 2]), "k"), 2)
    assert [batch.tolist() for batch in batches] == [[0, 2], [1, 3]]


edges = st.none() | st.integers(-15, 15)


@given(edges, edges, st.none() | st.integers(1, 4))
def test_a_slice_is_that_of_a_list(start, stop, step):
    assert list(Dataset.range(11)[start:stop:step]) == list(range(11))[start:stop:step]


def test_reduce_folds_in_order_what_workers_compute(cluster):
    dataset = Dataset.range(100).shuffle().map(lambda x: (x, os.getpid()))
    pairs = dataset.reduce(lambda seen, pair: [*seen, pair], [], service=cluster)
    assert [x for x, _ in pairs] == [x for x, _ in dataset]
    assert os.getpid() not in {process for _, process in pairs}
    assert Dataset.range(0).reduce(max, 7, executors=0) == 7


def test_a_generators_error_names_its_place():
    def lines():
        yield 1
        raise ValueError("bad line")

    assert outcome(Dataset.from_generator(lines))[1:] == (
        ValueError,
        "bad line (in from_generator(lines), at sample 1)",
    )


THREE = Dataset.range(3)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: THREE.sample([1, 2]), "one weight for each of the 3"),
        (lambda: THREE.sample([1, -1, 1]), "weight 1 must be finite"),
        (lambda: THREE.sample([1, 1, np.nan]), "weight 2 must be finite"),
        (lambda: THREE.sample([0, 0, 0]), "must be positive"),
        (lambda: THREE.sample({"a": 1}), "list or an array"),
        (lambda: THREE.sample([1, 0, 1], 3, replace=False), "only 2 have a weight"),
        (lambda: THREE.filter(bool).sample([1, 1]), "by its index"),
        (lambda: THREE.repeat().sample([1]), "finite dataset"),
        (lambda: THREE.window(0), "size must be at least 1"),
        (lambda: THREE.window(2, shift=0), "shift must be at least 1"),
        (lambda: THREE.batch_by_size(int, 0), "budget must be"),
        (lambda: list(THREE.batch_by_size(int, 1)), "size 2 does not fit the budget of 1.*at sample 2"),
        (lambda: list(THREE.batch_by_size(lambda x: np.nan, 1)), "gave nan"),
        (lambda: list(THREE.group_by(lambda x: {}, 2)), "not a dict"),
        (lambda: list(THREE.group_by(lambda x: np.nan, 2)), "NaN"),
        (lambda: Dataset.from_generator(x for x in "ab"), "read only once"),
        (lambda: THREE.repeat().reduce(max, 0), "endless"),
        (lambda: THREE[::-1], "step must be at least 1"),
        (lambda: THREE.filter(bool)[-1:], "length is known only"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(use, message):
    with pytest.raises((errors.InvalidArgument, TypeError), match=message):
        use()
