"""User code that forks, or calls sys.exit(), inline and on workers."""

import os
import signal
import sys

import numpy as np
import psutil
import pytest
from support.equality import assert_same
from support.processes import Gate, Tally, is_gone, wait_until

import dataservice as ds
from dataservice import Dataset, errors

pytestmark = pytest.mark.long


@pytest.fixture(params=["inline", "workers"])
def run(request, cluster):
    def elements(dataset):
        if request.param == "inline":
            return list(dataset)
        with dataset.distribute(cluster, timeout=60) as loader:
            return list(loader)

    return elements


class Rows:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.function(index)


class RowsInBulk(Rows):
    def __getitems__(self, indices):
        last_seven = sorted(indices, key=lambda index: index == 7)  # a child that is forked there leaves at once
        results = {index: self.function(index) for index in last_seven}
        return [results[index] for index in indices]


NUMBERS = Dataset.range(12)
# Each calls `f` with the number 7, among others, from another kind of user code.
PLACES = {
    "map": lambda f: NUMBERS.map(f),
    "map after filter": lambda f: NUMBERS.filter(bool).map(f),
    "random_map": lambda f: NUMBERS.random_map(lambda x, rng: f(x)),
    "threads": lambda f: NUMBERS.map(f, threads=3),
    "filter": lambda f: NUMBERS.filter(lambda x: f(x) % 2 == 0),
    "flat_map": lambda f: NUMBERS.flat_map(lambda x: (f(y) for y in [x])),
    "map_split": lambda f: NUMBERS.map_split(lambda elements: map(f, elements)),
    "collate": lambda f: NUMBERS.batch(1, collate=lambda rows: f(rows[0])),
    "bucket length": lambda f: NUMBERS.map(lambda x: np.ones(x)).bucket_by_length(lambda x: f(len(x)), [5], [2, 2]),
    "setup": lambda f: NUMBERS.map(max, setup=lambda: f(7)),
    "read": lambda f: Dataset.from_shards([range(12)], lambda shard: map(f, shard)),
    "__getitem__": lambda f: Dataset.from_sequence(Rows(f)),
    "__getitems__": lambda f: Dataset.from_sequence(RowsInBulk(f)),
}


def forking(ending, tally):
    """Its child calls `ending`. The tally gets each child's exit status, and a line if a child goes on."""

    def function(x):
        if "FORKED_BY_TEST" in os.environ:
            tally.add("the child went on")
            os._exit(99)
        if x == 7:
            if child := os.fork():
                tally.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            else:
                os.environ["FORKED_BY_TEST"] = "1"
                ending()
        return x

    return function


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("ending", "status"), [(lambda: sys.exit(3), 3), (lambda: None, 0)], ids=["exits", "returns"])
def test_a_forked_child_ends_where_it_leaves_user_code(run, place, ending, status, tmp_path):
    tally, build = Tally(tmp_path), PLACES[place]
    assert_same(run(build(forking(ending, tally))), list(build(lambda x: x)))
    assert set(tally.lines) == {str(status)}


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("ending", "status"),
    [(sys.exit, 0), (lambda: sys.exit("no luck"), 1), (lambda: 1 / 0, 1), (interrupt, 1)],
    ids=["no status", "message", "exception", "interrupt"],
)
def test_a_forked_child_ends_with_the_status_that_it_asked_for(run, ending, status, tmp_path):
    tally = Tally(tmp_path)
    assert run(NUMBERS.map(forking(ending, tally)).ignore_errors()) == list(range(12))
    assert set(tally.lines) == {str(status)}


def test_a_forked_child_does_not_write_to_a_snapshot(run, tmp_path):
    def load(x):
        if x == 7:
            if not (child := os.fork()):
                return np.zeros(5000, int)
            os.waitpid(child, 0)
        return np.full(5000, x + 1)

    for _ in range(2):
        assert_same(run(NUMBERS.map(load).snapshot(tmp_path)), [np.full(5000, x + 1) for x in range(12)])


def test_a_child_that_is_forked_while_an_element_is_pickled_cannot_write_to_the_frame(cluster, tmp_path):
    gate, tally = Gate(tmp_path), Tally(tmp_path, epoch=0)

    class ForksWhenPickled:
        def __reduce__(self):
            if child := os.fork():
                tally.add(child)
            else:
                os.environ["FORKED_BY_TEST"] = "1"
                gate.wait()
            return int, ()

    def load(x):
        return ForksWhenPickled() if x == 0 else np.full(50_000, -1 if "FORKED_BY_TEST" in os.environ else x)

    with NUMBERS.map(load).distribute(cluster, timeout=60) as loader:
        kept = list(loader)
        children = [psutil.Process(int(line)) for line in tally.lines]
        gate.open()
        wait_until(lambda: all(map(is_gone, children)))
    assert_same(kept[1:], [np.full(50_000, x) for x in range(1, 12)])


def test_a_forked_child_may_run_a_pipeline_of_its_own(run, tmp_path):
    tally = Tally(tmp_path)
    run(NUMBERS.map(forking(lambda: sys.exit(sum(Dataset.range(5).map(abs).filter(bool))), tally)))
    assert set(tally.lines) == {"10"}


def test_a_child_that_a_data_loaders_dataset_forks_ends_there(tmp_path):
    pytest.importorskip("torch")
    tally = Tally(tmp_path)
    loader = ds.DataLoader(Rows(forking(lambda: sys.exit(3), tally)), batch_size=12, num_workers=0)
    assert [batch.tolist() for batch in loader] == [list(range(12))]
    assert tally.lines == ["3"]


@pytest.mark.parametrize("place", PLACES)
def test_sys_exit_in_user_code_is_an_error_that_names_its_place(run, place):
    where = "in the setup of map" if place == "setup" else r"in .+, at sample 7"
    with pytest.raises(errors.UserCodeError, match=rf"called sys.exit\(0\) \({where}"):
        run(PLACES[place](lambda x: sys.exit(0) if x == 7 else x))


def test_a_signal_handler_may_end_the_program_during_an_inline_step():
    former = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))
    try:
        with pytest.raises(SystemExit) as raised:
            list(NUMBERS.map(lambda _: signal.raise_signal(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert raised.value.code == 42
