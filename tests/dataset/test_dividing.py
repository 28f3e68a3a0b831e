"""`take` and `skip` after a shuffle, as in a split into training and validation data."""

import pytest

from dataservice import Dataset, errors

STEPS = {
    "nothing": lambda d: d,
    "map and filter": lambda d: d.map(abs).filter(bool),
    "batch": lambda d: d.batch(2, collate=tuple),
    "shard": lambda d: d.shard(2, 0),
    "fixed shuffle": lambda d: d.shuffle(7, reshuffle=False),
    "mix": lambda d: Dataset.mix([d, Dataset.range(500, 600)]),
}


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("cuts", [("take", "skip"), ("skip", "take")])
def test_dividing_a_shuffle_that_changes_by_default_is_refused(steps, cuts):
    data = STEPS[steps](Dataset.range(100).shuffle())
    getattr(data, cuts[0])(20)
    with pytest.raises(errors.InvalidArgument, match=r"leak.*shuffle\(reshuffle=False\)"):
        getattr(data, cuts[1])(30)


def test_parts_that_are_built_by_two_calls_of_one_function_are_refused_too():
    def build():
        return Dataset.from_sequence(list(range(100))).shuffle(seed=1).map(abs)

    validation = build().take(20)
    with pytest.raises(errors.InvalidArgument, match="leak"):
        build().skip(20)
    assert len(validation) == 20


@pytest.mark.parametrize("steps", STEPS)
def test_a_fixed_shuffle_keeps_its_parts_apart_in_every_epoch(steps):
    data = STEPS[steps](Dataset.range(100).shuffle(reshuffle=False))
    validation, training = set(data.take(20)), data.skip(20).shuffle(30)
    assert all(validation.isdisjoint(training.with_options(epoch=epoch)) for epoch in range(3))


def test_cuts_that_leak_nothing_or_are_meant_stay_allowed(tmp_path):
    for data in (
        Dataset.range(100).shuffle(reshuffle=True),
        Dataset.range(100).shuffle().snapshot(tmp_path),
        Dataset.range(100).filter(lambda x: True).shuffle(9).snapshot(tmp_path),
        Dataset.range(50).shuffle().repeat(2),
    ):
        assert [*data.take(20), *data.skip(20)] == list(data)
    data = Dataset.range(100).shuffle()
    assert list(data.skip(10).take(5)) == list(data)[10:15]
