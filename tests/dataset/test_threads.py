import random
import threading

import numpy as np
import pytest

from dataservice import Dataset
from dataservice.dataset.primitives.inputs import Inputs
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run.inline import ListSink


def in_one_run(dataset):
    """As an executor computes small splits."""
    plan = dataset._plan
    sink, scope = ListSink(plan.last), Scope(plan.address(0), Inputs())
    outcome = plan.last.run(range(plan.last.split_count), plan.length, scope, sink, lambda: False)
    assert outcome.failure is None
    return list(sink)


@pytest.mark.parametrize("source", [Dataset.range(8).shuffle(), Dataset.from_arrays(np.arange(8))])
def test_calls_overlap_across_the_splits_of_a_run(source):
    barrier = threading.Barrier(8, timeout=60)
    dataset = source.map(lambda x: barrier.wait() * 0 + x, threads=8).with_options(split_size=2)
    assert in_one_run(dataset) == list(source)


@pytest.mark.parametrize("before", [lambda d: d, lambda d: d.map(lambda x: x + random.random())])
def test_draws_before_and_after_threads_keep_their_split_s_seed(before):
    dataset = before(Dataset.range(50)).map(abs, threads=4).map(lambda x: x + np.random.random())
    assert in_one_run(dataset.with_options(split_size=4)) == list(dataset.with_options(split_size=4))
