import itertools

from hypothesis import given, settings
from support.equality import outcome
from support.pipelines import pipelines, split_sizes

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
