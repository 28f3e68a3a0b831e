import itertools
import pickle
import threading

import numpy as np
import pytest
from support.elements import Pair
from support.equality import assert_same

import dataservice as ds
from dataservice import Dataset, errors

TEN = Dataset.range(10)


def test_range_takes_the_built_ins_arguments():
    for arguments in [(0,), (5,), (2, 9), (9, 2), (9, -9, -4)]:
        assert list(Dataset.range(*arguments)) == list(range(*arguments))


def test_index_steps_never_call_a_function_on_what_they_skip():
    calls = []
    dataset = Dataset.range(10**10).map(lambda x: calls.append(x) or x).skip(10**9).shard(1000, 1).take(3)
    assert list(dataset) == calls == [10**9 + 1, 10**9 + 1001, 10**9 + 2001]


def test_a_huge_shuffle_starts_at_once():
    dataset = Dataset.range(10**15).shuffle().repeat().batch(4)
    assert dataset[10**16].shape == next(iter(dataset)).shape == (4,)


class Bulk:
    def __init__(self, broken=()):
        self.calls, self.broken = [], broken

    def __len__(self):
        return 70

    def __getitem__(self, index):
        raise AssertionError("__getitems__ is to be used")

    def __getitems__(self, indices):
        self.calls.append(len(indices))
        return [1 // (index not in self.broken) * index for index in indices]


def test_getitems_gets_a_split_at_once():
    source = Bulk()
    assert list(Dataset.from_sequence(source)) == list(range(70))
    assert source.calls == [32, 32, 6]


def test_a_failure_in_getitems_is_traced_to_its_sample():
    elements = iter(Dataset.from_sequence(Bulk(broken=[40])))
    assert list(itertools.islice(elements, 40)) == list(range(40))
    with pytest.raises(ZeroDivisionError, match="at sample 40"):
        next(elements)


def test_user_code_cannot_corrupt_the_arrays_of_from_arrays():
    def spoil(row):
        row["x"] += 100
        row["record"]["a"] = 9
        return row

    arrays = {"x": np.zeros((4, 2)), "record": np.zeros(4, [("a", int)])}
    assert [row["x"][0] for row in Dataset.from_arrays(arrays).map(spoil).repeat(2)] == [100] * 8
    assert not arrays["x"].any()
    assert not arrays["record"]["a"].any()


def test_unbatch_undoes_batch():
    rows = [{"x": np.full(2, i), "names": [f"a{i}", f"b{i}"], "pair": Pair(np.float32(i), None)} for i in range(5)]
    assert_same(list(Dataset.from_sequence(rows).batch(2).unbatch()), rows)


def test_threads_run_at_once_keep_the_order_and_see_the_context():
    barrier = threading.Barrier(8, timeout=30)
    dataset = Dataset.range(32).map(lambda x: (barrier.wait() * 0 + x, ds.context().epoch), threads=8)
    assert list(dataset.with_options(epoch=3)) == [(x, 3) for x in range(32)]


def test_setup_runs_once_and_its_result_is_passed_on():
    runs = []

    def setup():
        runs.append(1)
        return 1000

    dataset = Dataset.range(100).map(lambda x, n: x + n, setup=setup).random_map(lambda x, rng, n: x + n, setup=setup)
    assert list(dataset) == list(dataset) == list(range(2000, 2100))
    assert runs == [1]


def test_context_outside_a_pipeline_says_where_it_works():
    with pytest.raises(errors.FailedPrecondition, match="only in a function that a pipeline calls"):
        ds.context()


def test_lengths_are_known_where_they_can_be_and_may_be_declared():
    odd = TEN.filter(lambda x: x % 2)
    assert len(TEN.map(str).batch(3).repeat(2).skip(1)) == 7
    assert len(odd.with_options(length=5).batch(2)) == 3
    assert list(odd.with_options(length=2)) == [1, 3, 5, 7, 9]
    with pytest.raises(TypeError, match="with_options"):
        len(odd)
    with pytest.raises(TypeError, match="endless"):
        len(TEN.repeat())


def test_repeating_nothing_without_end_is_empty():
    assert list(Dataset.range(0).repeat()) == list(TEN.filter(lambda x: False).repeat()) == []


def test_concatenating_in_a_loop_has_no_depth_limit():
    dataset = Dataset.range(0)
    for start in range(300):
        dataset = dataset.concatenate(Dataset.range(start, start + 1))
    assert list(dataset) == list(range(300))


def test_a_dataset_survives_pickling():
    dataset = TEN.shuffle().filter(bool).batch(4).with_options(seed=5)
    assert_same(list(pickle.loads(pickle.dumps(dataset))), list(dataset))


def test_explain_shows_each_stage_and_where_it_runs():
    dataset = Dataset.range(1000).shuffle().map(abs).filter(bool).batch(4, collate=sum).filter(bool).batch(2)
    assert dataset.explain().splitlines() == [
        "an unknown number of elements, seed 0, sequence version 2",
        "stage 0, on workers: 32 splits of 32 samples",
        "  range(1000) -> shuffle() -> map(abs) -> filter(bool)",
        "stage 1, on workers: splits of 32 samples",
        "  stage 0 -> batch(4, collate=sum) -> filter(bool)",
        "stage 2, in the client",
        "  stage 1 -> batch(2)",
    ]


def deep_pipeline():
    dataset = TEN
    for _ in range(300):
        dataset = dataset.map(abs)


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: TEN.filter(bool).shuffle(), errors.InvalidArgument, r"shuffle\(\).filter\(f\), or write shuffle"),
        (lambda: TEN.repeat().shuffle(), errors.InvalidArgument, r"shuffle\(\).repeat\(\)"),
        (lambda: TEN.repeat().concatenate(TEN), errors.InvalidArgument, "nothing can follow an endless"),
        (lambda: TEN.batch(0), errors.InvalidArgument, "size must be at least 1, not 0"),
        (lambda: TEN.batch(2.5), TypeError, "size must be an integer, not float"),
        (lambda: TEN.take(-1), errors.InvalidArgument, "n must be at least 0"),
        (lambda: TEN.shard(2, 2), errors.InvalidArgument, "index must be at most 1"),
        (lambda: TEN.map(3), TypeError, "fn must be callable"),
        (lambda: TEN.zip([1]), TypeError, "expected a Dataset, not list"),
        (lambda: TEN.with_options(length=3), errors.InvalidArgument, "has 10 elements"),
        (lambda: TEN.with_options(epoch=1).zip(TEN.with_options(epoch=2)), errors.InvalidArgument, "epoch option"),
        (lambda: TEN[10], IndexError, "outside a dataset of 10"),
        (lambda: TEN.filter(bool)[0], TypeError, "no index"),
        (lambda: Dataset.range(2**40).repeat(2**40), errors.InvalidArgument, r"2\*\*62"),
        (lambda: Dataset.from_sequence(iter([])), TypeError, "from_shards"),
        (lambda: Dataset.from_arrays({"a": np.ones(2), "b": np.ones(3)}), errors.InvalidArgument, r"\['b'\] has 3"),
        (lambda: Dataset.from_arrays({"a": 1}), errors.InvalidArgument, r"\['a'\] has no rows"),
        (lambda: Dataset.from_shards("data/*.txt", open), TypeError, "must be a list"),
        (lambda: Dataset.mix([TEN, TEN], [1]), errors.InvalidArgument, "a weight for each"),
        (lambda: Dataset.mix({"a": TEN}, {"b": 1}), errors.InvalidArgument, r"name \['b'\]"),
        (lambda: Dataset.mix([TEN, TEN], [1, -1]), errors.InvalidArgument, "dataset 1 must be finite and not negative"),
        (lambda: Dataset.mix([TEN, TEN], [1, 1e-9]), errors.InvalidArgument, "at least 1e-06"),
        (lambda: TEN.pack(4, mode="best"), errors.InvalidArgument, "'concat', 'fit'"),
        (lambda: TEN.bucket_by_length(abs, [3, 2], 1), errors.InvalidArgument, "must increase"),
        (lambda: TEN.bucket_by_length(abs, [3], [1]), errors.InvalidArgument, "need 2 batch_sizes"),
        (lambda: TEN.ignore_errors("KeyError"), TypeError, "exception class"),
        (deep_pipeline, errors.InvalidArgument, "200 steps deep"),
    ],
)
def test_what_has_no_sound_meaning_is_refused_when_it_is_built(build, kind, message):
    with pytest.raises(kind, match=message):
        build()


def test_a_split_that_never_ends_is_an_error_that_names_the_remedies(monkeypatch):
    monkeypatch.setattr("dataservice.dataset.plan.stage.MAX_SPLIT_ELEMENTS", 1000)
    with pytest.raises(errors.ResourceExhausted, match=r"split_size.*from_shards"):
        list(TEN.flat_map(itertools.count))
