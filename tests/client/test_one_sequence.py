import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.equality import outcome
from support.pipelines import pipelines, split_sizes

budgets = st.sampled_from([None, 1, 3000])
endings = st.sampled_from([lambda d: d, lambda d: d.batch(7), lambda d: d.enumerate().take(90)])


@pytest.fixture(autouse=True)
def no_recovery(caplog):
    """Recovery would hide a lost frame, and no fault is planted here."""
    caplog.set_level(logging.INFO, "dataservice")
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if "reading again" in record.getMessage()]


@pytest.mark.parametrize("workers", [2, *(pytest.param(count, marks=pytest.mark.long) for count in (1, 3))])
@settings(max_examples=settings().max_examples * 2 // 5)
@given(case=pipelines(modelled=False), split_size=split_sizes, budget=budgets, ending=endings)
def test_the_distributed_run_equals_the_inline_one(clusters, workers, transport, case, split_size, budget, ending):
    dataset = ending(case.dataset).with_options(split_size=split_size)
    with dataset.distribute(clusters(workers), transport=transport, prefetch_bytes=budget, timeout=30) as loader:
        assert outcome(loader) == outcome(dataset)
        assert outcome(loader) == outcome(dataset.with_options(epoch=1))


@pytest.mark.long
@settings(max_examples=settings().max_examples // 2)
@given(first=pipelines(False, 1, 3), second=pipelines(False, 0, 3), budget=budgets, workers=st.sampled_from([1, 3]))
def test_a_tree_of_three_stages_and_more_neither_differs_nor_deadlocks(clusters, first, second, budget, workers):
    left = first.dataset.filter(lambda x: x % 3).batch(2).map(lambda batch: int(batch.sum())).resplit(2)
    tree = type(left).mix([left.shuffle(9, reshuffle=True), second.dataset.filter(bool)], stop="all").map(str)
    with tree.distribute(clusters(workers), prefetch_bytes=budget, timeout=30) as loader:
        assert outcome(loader) == outcome(tree)


@settings(max_examples=settings().max_examples // 3)
@given(case=pipelines(), split_size=split_sizes)
def test_an_unordered_run_has_the_same_elements(clusters, case, split_size):
    with case.dataset.with_options(split_size=split_size).distribute(clusters(3), ordered=False, timeout=30) as loader:
        assert sorted(loader) == sorted(case.model)
