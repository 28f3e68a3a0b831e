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
    with pytest.raises(errors.InvalidArgument, match=r"leak.*reshuffle=False\)"):
        getattr(data, cuts[1])(30)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda d: d.take(50).take(10), lambda d: d.take(50).skip(10)),
        (lambda d: d.skip(0).take(80), lambda d: d.skip(80).take(20)),
        (lambda d: d.skip(40).take(20), lambda d: d.skip(20).take(20)),
    ],
)
def test_parts_of_a_subset_and_folds_are_refused_too(first, second):
    data = Dataset.range(100).shuffle()
    first(data)
    with pytest.raises(errors.InvalidArgument, match="leak"):
        second(data)


def test_parts_of_a_fixed_shuffle_may_not_run_under_different_seeds_unless_it_has_its_own():
    def parts(**options):
        data = Dataset.range(100).shuffle(reshuffle=False, **options)
        return data.take(20), data.skip(20).shuffle().repeat(2).take(90)

    validation, training = parts()
    assert len(list(validation)) == 20
    with pytest.raises(errors.InvalidArgument, match=r"different seeds.*shuffle\(seed=0"):
        list(training.with_options(seed=3))
    validation, training = parts()
    for seed in (1, 2):
        assert set(validation.with_options(seed=seed)).isdisjoint(training.with_options(seed=seed))
    validation, training = parts(seed=0)
    assert set(validation).isdisjoint(training.with_options(seed=3))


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
