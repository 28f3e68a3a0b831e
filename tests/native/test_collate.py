import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.elements import Pair, Record, strided_arrays
from support.equality import assert_same
from support.frames import new_writer

from dataservice import errors
from dataservice._native.collate import Collator


def collate(rows):
    return Collator(len(rows)).fill(iter(rows))


@given(strided_arrays(), st.integers(1, 4))
def test_arrays_of_any_dtype_and_strides_are_stacked(array, count):
    batch = collate([array] * count)
    assert (batch.shape, batch.dtype, batch.tobytes()) == ((count, *array.shape), array.dtype, array.tobytes() * count)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([1, 2], np.array([1, 2], np.int64)),
        ([1.5, 2.0], np.array([1.5, 2.0])),
        ([True, False], np.array([True, False])),
        ([1, 2.5], np.array([1.0, 2.5])),
        ([True, 2], np.array([1, 2])),
        ([np.float32(1), np.float32(2)], np.array([1, 2], np.float32)),
        ([np.ones(1, np.int8), np.full(1, 0.5)], np.array([[1.0], [0.5]])),
        ([np.array(["a"]), np.array(["bcd"])], np.array([["a"], ["bcd"]])),
        ([np.array([None]), np.array([None])], np.array([[None], [None]])),
        (["a", None, b"b"], ["a", None, b"b"]),
        ([[1, "a"], [2, "b"]], [np.array([1, 2]), ["a", "b"]]),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
        ([Pair(1, "a"), Pair(2, "b")], Pair(np.array([1, 2]), ["a", "b"])),
        ([Record(1, ()), Record(2, ())], Record(np.array([1, 2]), ())),
        ([collections.OrderedDict(a=1)] * 2, collections.OrderedDict(a=np.array([1, 1]))),
    ],
)
def test_a_batch_keeps_the_nest_and_stacks_its_leaves(rows, expected):
    assert_same(collate(rows), expected)


def test_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    for rows in ([torch.ones(3, 2).T] * 2, [torch.ones(2).bfloat16()] * 2, [torch.tensor(1), torch.tensor(2.5)]):
        assert_same(collate(rows), torch.stack(rows))


def test_a_sample_is_copied_before_the_next_is_made():
    reused = np.zeros(2)

    def rows():
        for value in range(3):
            reused[:] = value
            yield reused

    assert Collator(3).fill(rows())[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"x": np.zeros(2)}, {"x": np.zeros(3)}], r"field \['x'\].*shape \(2,\).*\(3,\)"),
        ([{"x": [1]}, {"x": [1, 2]}], r"field \['x'\].*1 items.*2"),
        ([{"x": 1}, {"y": 1}], r"keys \['x'\].*\['y'\]"),
        ([{"x": 1}, {"x": 1, "y": 1}], r"keys \['x'\].*\['x', 'y'\]"),
        ([(1, 2), (1, None)], r"field \[1\].*int.*NoneType.*fill_null"),
        ([(1, None), (1, 2)], r"field \[1\].*NoneType.*int"),
        ([(1,), [1]], "tuple.*list"),
        ([{"x": 1}, {"x": 2**63}], r"field \['x'\].*int64"),
    ],
)
def test_unlike_elements_are_refused_by_field(rows, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        collate(rows)


@pytest.mark.parametrize("width", [16_384, 16_385, 1_000_003])
def test_a_batch_too_large_for_the_caches_is_whole_at_any_alignment(width):
    noise = np.random.default_rng(0).integers(0, 256, 2 * width + 1200, np.uint8)
    rows = [noise[row :: 1 + (row == 3)][:width] for row in range((9 << 20) // width)]
    assert np.array_equal(Collator(len(rows), new_writer()[1]).fill(iter(rows)), np.stack(rows))
