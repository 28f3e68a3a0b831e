"""Mixes and concatenations of very many datasets. A cost that grows too fast would pass the tests' time limit."""

import collections
import itertools

import pytest

from dataservice import Dataset, errors


@pytest.mark.parametrize("stop", ["first", "all"])
def test_a_mix_of_ten_thousand_members_keeps_its_weights(stop):
    members = [Dataset.range(100 * n, 100 * n + 50 + n % 50) for n in range(10_000)]
    mixed = Dataset.mix(members, [1 + n % 2 for n in range(10_000)], stop=stop)
    counts = collections.Counter(value // 100 for value in itertools.islice(mixed, 15_000))
    assert counts == {n: 1 + n % 2 for n in range(10_000)}
    if stop == "all":
        assert len(mixed) == sum(map(len, members))


def test_a_mix_that_runs_to_its_last_member_gives_every_element_once():
    members = [Dataset.range(100 * n, 100 * n + n % 37) for n in range(300)]
    mixed = Dataset.mix(members, [1 + n % 7 for n in range(300)], stop="all")
    assert sorted(mixed) == [value for member in members for value in member]


def test_concatenating_in_a_loop_at_either_end_keeps_the_order_and_each_seed():
    def part(n):
        return Dataset.range(5 * n, 5 * n + 5).shuffle().with_options(seed=n % 2)

    data, expected = part(0), collections.deque(part(0))
    for n in range(1, 60):
        if n % 20:
            data = data.concatenate(part(n))
            expected += part(n)
        else:
            data = part(n).concatenate(data)
            expected.extendleft(reversed(list(part(n))))
    assert len(data) == 300
    assert list(data) == list(expected)


def test_the_call_that_passes_the_step_limit_is_refused():
    part = data = Dataset.range(2)
    for _ in range(99_998):
        data = data.concatenate(part)
    assert len(data) == 2 * 99_999
    with pytest.raises(errors.InvalidArgument, match="at most 100,000 steps"):
        data.concatenate(part)
    for _ in range(15):
        part = part.zip(part)
    with pytest.raises(errors.InvalidArgument, match="at most 100,000 steps"):
        part.zip(part)
