"""The native loops give what plain Python gives, and refuse what would take them outside their memory."""

import bisect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataservice._native import routing, rows
from dataservice._native.loops import Along, Mapped

NUMBERS = st.lists(st.integers(0, 20), max_size=30)


def integers(values):
    return np.array(values, np.int64)


@given(NUMBERS, NUMBERS)
def test_a_position_is_found_at_the_last_start_that_is_not_above_it(starts, positions):
    starts = sorted([0, *starts])
    expected = [bisect.bisect_right(starts, position) - 1 for position in positions]
    numbers, indices, highest = routing.find(starts, integers(positions))
    assert (numbers.tolist(), highest) == (expected, max(expected, default=-1))
    assert (integers(starts)[numbers] + indices).tolist() == positions


@given(NUMBERS)
def test_groups_hold_the_places_of_each_value(values):
    found = [(value, places.tolist()) for value, places in routing.groups(integers(values)[::-1])]
    assert found == [(one, np.flatnonzero(integers(values)[::-1] == one).tolist()) for one in sorted(set(values))]


@given(st.binary(max_size=15), st.lists(st.tuples(st.integers(3, 25), st.integers(3, 25))))
def test_runs_of_bytes_are_slices(block, spans):
    expected = [block[start - 3 : stop - 3] for start, stop in spans]
    assert rows.byte_runs(block, integers(spans).reshape(-1, 2), 3) == expected


def test_an_origin_is_left_before_its_element_is_made():
    cell = memoryview(bytearray(8)).cast("q")
    along = Along(cell, [7, -2], iter(lambda: cell[0], None))
    assert (list(along), along.taken) == ([7, -2], 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: routing.find([5], integers([4])),
        lambda: routing.find([], integers([4])),
        lambda: next(routing.Picks([[1]], integers([1]), integers([0]))),
        lambda: routing.Picks([], integers([-1]), integers([0])).origins(),
        lambda: rows.array_runs(np.arange(3), integers([0, 4])),
        lambda: rows.array_runs(np.arange(3), integers([2, 1])),
        lambda: rows.array_runs(np.arange(6)[::2], integers([0, 1])),
        lambda: rows.dicts(["a"], [[1]], 2),
        lambda: rows.segment_marks(4, integers([2]), integers([3]), integers([1])),
    ],
)
def test_what_lies_outside_is_refused(call):
    with pytest.raises((IndexError, ValueError)):
        call()


@given(st.integers(-5, 30), st.integers(-5, 30))
def test_consecutive_positions_are_a_range(start, stop):
    assert routing.consecutive(start, stop).tolist() == list(range(start, stop))


@given(NUMBERS, st.integers(1, 9), st.integers(0, 9), st.integers(1, 9), st.integers(0, 200))
def test_the_members_of_batches_stop_at_the_length(positions, size, lead, most, length):
    expected = [one for at in positions for one in range(at * size + lead, at * size + lead + most) if one < length]
    assert routing.members(integers(positions)[::-1][::-1], size, lead, most, length).tolist() == expected


def test_a_map_passes_failures_on_and_turns_errors_into_them():
    def mapped(function, extra, elements):
        positions = integers([7, 8, 9])
        return Mapped(function, extra, positions, iter(elements), str, (Exception,), lambda error, at: f"at {at}")

    assert list(mapped(pow, (-1,), [2, "failed", 0, "unread"])) == [0.5, "failed", "at 9"]
    assert list(mapped(next, (), [iter([1]), iter([]), iter([3])])) == [1, "at 8", 3]
    with pytest.raises(ValueError, match="fewer elements"):
        list(mapped(abs, (), [1, 2]))
