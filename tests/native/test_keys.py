import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import list_model

from dataservice._native.keys import permute
from dataservice._native.schedule import Schedule

keys = st.integers(0, 2**64 - 1)


@given(st.integers(1, 3000), st.integers(1, 4000), keys)
def test_each_window_is_permuted_within_itself(length, window, key):
    positions = np.arange(length)
    moved = permute(positions, length, window, key)
    assert sorted(moved) == list(positions)
    assert (moved // window == positions // window).all()
    assert (permute(positions[::-1].copy(), length, window, key) == moved[::-1]).all()


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_every_order_of_a_short_list_is_equally_likely(length):
    orders, each = math.factorial(length), 200
    counts = collections.Counter(tuple(permute(np.arange(length), length, length, key)) for key in range(orders * each))
    assert len(counts) == orders
    chi_square = sum((count - each) ** 2 / each for count in counts.values())
    assert chi_square < orders + 5 * math.sqrt(2 * orders)


def test_neighbours_in_a_huge_range_land_far_apart():
    moved = permute(np.arange(10_000), 10**18, 10**18, 1) / 10**18
    assert abs(moved.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(moved[1:], moved[:-1])[0, 1]) < 0.05


weights = st.lists(st.integers(1, 10) | st.integers(1, 1000) | st.integers(10**4, 10**5), min_size=1, max_size=24)


@given(weights, st.sampled_from([0, 10**6, 10**17]))
def test_a_mix_keeps_its_weights_over_any_window(weights, start):
    slots, _ = Schedule(weights).choose(np.arange(start, start + 3000))
    for slot, weight in enumerate(weights):
        lead = np.cumsum(np.append(0, (slots == slot) - weight / sum(weights)))
        assert lead.max() - lead.min() <= 2


@given(weights, st.integers(0, 10**15))
def test_the_schedules_three_views_agree(weights, start):
    schedule = Schedule(weights)
    counts, (slots, ranks) = schedule.counts(start), schedule.choose(np.arange(start, start + 600))
    assert sum(counts) == start
    for offset, (slot, rank) in enumerate(zip(slots.tolist(), ranks.tolist(), strict=True)):
        assert rank == counts[slot]
        counts[slot] += 1
        if offset % 100 == 0:
            available = [rank if other == slot else 2**62 for other in range(len(weights))]
            assert schedule.first_shortage(available) == (start + offset, slot)
    assert counts == schedule.counts(start + 600)


@given(st.lists(st.integers(2, 40), min_size=1, max_size=16), st.sampled_from([0, 1, 7, 10**12]))
def test_the_schedule_follows_its_stated_rule(weights, block):
    positions, expected = zip(*list_model.schedule(weights, block), strict=True)
    assert Schedule(weights).choose(np.array(positions))[0].tolist() == list(expected)
