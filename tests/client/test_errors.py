import itertools
import logging
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import Gate, free_port, statuses, wait_until

import dataservice as ds
from dataservice import Dataset, errors


@pytest.fixture(params=["inline", "workers"])
def run(request, cluster):
    return lambda dataset: iter(dataset if request.param == "inline" else dataset.distribute(cluster, timeout=30))


def raising(error, at):
    def decode(sample):
        if sample == at:
            raise error()
        return sample

    return decode


def until_error(elements):
    received = []
    try:
        received.extend(elements)
    except (Exception, SystemExit) as error:
        return received, error, "".join(traceback.format_exception(error))
    raise AssertionError("nothing was raised")


def test_an_error_comes_after_the_batches_before_it_with_its_type_traceback_and_index(run):
    order = list(Dataset.range(500).shuffle())
    dataset = Dataset.range(500).shuffle().map(raising(lambda: ValueError("bad pixel"), order[253])).batch(10)
    batches, error, text = until_error(run(dataset))
    assert np.concatenate(batches).tolist() == order[:250]
    assert (type(error), str(error)) == (ValueError, f"bad pixel (in map(decode), at sample {order[253]})")
    assert "test_errors.py" in text
    assert "raise error()" in text


def test_an_error_in_a_later_stage_names_the_source_index(run):
    later = Dataset.range(1000, 1200).filter(lambda x: x % 2).skip(1).map(raising(ValueError, 1101))
    elements, _, text = until_error(run(later.filter(bool).batch(1)))
    assert len(elements) == 49
    assert "in map(decode), at sample 101" in text


def test_an_error_past_what_is_taken_is_never_raised(run):
    dataset = Dataset.range(100).map(raising(ValueError, 9)).filter(bool).take(8)
    assert list(run(dataset)) == list(run(dataset.map(abs))) == list(range(1, 9))


def test_an_error_is_not_lost_by_skipping_past_it(run):
    assert type(until_error(run(Dataset.range(100).filter(raising(KeyError, 9)).skip(50)))[1]) is KeyError


def test_a_failed_batch_step_names_its_samples(run):
    ragged = Dataset.range(40).map(lambda i: {"x": np.zeros(1 + (i == 37))}).batch(4)
    batches, error, _ = until_error(run(ragged))
    assert len(batches) == 9
    assert "field ['x']" in str(error)
    assert "at sample 37" in str(error)
    assert "at samples 0, 1, 2" in str(until_error(run(Dataset.range(9).batch(3, collate=lambda rows: 1 / 0)))[1])


def test_awkward_exceptions_keep_their_type_and_attributes(run):
    class Odd(Exception):
        def __init__(self, path, *, code):
            super().__init__(f"{path} gave {code}")
            self.code, self.lock = code, threading.Lock()

    _, error, text = until_error(run(Dataset.range(3).map(raising(lambda: Odd("a", code=4), 1))))
    assert (type(error), error.code) == (Odd, 4)
    assert "a gave 4" in text
    _, error, text = until_error(run(Dataset.range(3).map(lambda i: os.stat("/no/such/file"))))
    assert (type(error), error.filename) == (FileNotFoundError, "/no/such/file")
    assert "at sample 0" in text
    _, error, text = until_error(run(Dataset.range(3).map(lambda i: {}["key"])))
    assert (type(error), error.args) == (KeyError, ("key",))
    assert "at sample 0" in text


def test_stop_iteration_and_exit_in_user_code_do_not_end_the_epoch_in_silence(run):
    assert "StopIteration" in str(until_error(run(Dataset.range(9).map(raising(StopIteration, 4)).batch(2)))[1])
    assert type(until_error(run(Dataset.range(9).map(sys.exit)))[1]) is errors.UserCodeError


def test_a_failing_setup_is_reported_and_never_skipped(run):
    dataset = Dataset.range(9).map(max, setup=lambda: 1 / 0).ignore_errors()
    assert "in the setup of map(max)" in str(until_error(run(dataset))[1])


def test_skipped_errors_are_logged_by_index_and_counted_in_any_stage(cluster, caplog):
    skipping = Dataset.range(1000).map(lambda x: x // (x % 4)).ignore_errors(ZeroDivisionError)
    for dataset, options in itertools.product(
        (skipping, skipping.batch(2), skipping.batch(2, collate=sum).filter(bool).enumerate().map(str)),
        ({"service": cluster}, {"executors": 0}),
    ):
        caplog.clear()
        with dataset.distribute(**options) as loader:
            assert len(list(loader)) >= 375
            assert loader.stats()["skipped"] == 250
        assert "ZeroDivisionError in map(<lambda>), at sample 396" in caplog.text
        assert 100 <= len(caplog.records) < 110


def test_the_error_past_the_limit_and_one_of_another_type_are_raised_at_their_place(run):
    failing = Dataset.range(1, 999).map(lambda x: x if x % 50 else 1 / 0)
    for dataset in (failing.ignore_errors(limit=3), failing.ignore_errors(limit=3).skip(0).map(abs)):
        elements, error, _ = until_error(run(dataset))
        assert elements == [x for x in range(200) if x % 50]
        assert "at sample 199, after the 3 errors that ignore_errors may skip" in str(error)
    assert len(until_error(run(failing.ignore_errors(KeyError)))[0]) == 49


def test_errors_of_an_earlier_stage_can_be_ignored(run):
    dataset = Dataset.range(8).map(raising(KeyError, 3)).filter(bool).batch(2, collate=list).ignore_errors(KeyError)
    assert list(run(dataset)) == [[1, 2], [5, 6], [7]]


def test_an_element_that_cannot_leave_the_worker_is_named(cluster):
    dataset = Dataset.range(9).map(lambda i: {"guard": threading.Lock() if i == 5 else None})
    elements, error, _ = until_error(dataset.distribute(cluster))
    assert len(elements) == 5
    assert "field ['guard'] is a lock" in str(error)
    assert "at sample 5" in str(error)


def test_a_module_that_the_worker_lacks_is_named_with_the_worker(cluster):
    class Needy:
        def __call__(self, x):
            return x

        def __reduce__(self):
            return __import__, ("not_installed_anywhere",)

    _, error, text = until_error(Dataset.range(3).map(Needy()).distribute(cluster))
    assert type(error) is ModuleNotFoundError
    assert "while the dataset was loaded on the worker at 127.0.0.1:" in text


def test_a_sample_that_kills_its_executor_is_reported_and_the_pool_goes_on(cluster):
    dataset = Dataset.range(3000).map(lambda i: os.kill(os.getpid(), signal.SIGKILL) if i == 2000 else i)
    elements, error, _ = until_error(dataset.distribute(cluster))
    assert elements == list(range(1984))
    assert type(error) is errors.UserCodeError
    assert "SIGKILL" in str(error)
    assert "at sample 2000" in str(error)
    assert list(Dataset.range(99).distribute(cluster)) == list(range(99))


def test_an_unreachable_dispatcher_and_a_job_without_workers_are_reported_and_raise_at_the_timeout(servers, caplog):
    empty, nowhere = servers.dispatcher().address, f"127.0.0.1:{free_port()}"
    with (
        Dataset.range(3).distribute(nowhere, timeout=0.3) as lost,
        Dataset.range(3).distribute(empty, timeout=0.3) as idle,
    ):
        began = time.time()
        for loader, cause in ((lost, f"cannot reach the dispatcher at {nowhere}"), (idle, f"{empty} has no workers")):
            with pytest.raises(errors.DeadlineExceeded, match=cause):
                next(iter(loader))
            record = wait_until(lambda cause=cause: [r for r in caplog.records if cause in r.getMessage()])[0]
            assert record.levelno == logging.WARNING
            assert record.created - began < 10
    with pytest.raises(errors.DeadlineExceeded, match="cannot reach"):
        ds.register_dataset(nowhere, Dataset.range(3), timeout=0.3)


def test_a_stuck_step_and_an_endless_search_raise_at_the_timeout(cluster, tmp_path):
    gate, nothing = Gate(tmp_path), Dataset.range(9).repeat().filter(lambda x: False)
    for dataset in (Dataset.range(3).map(lambda _: gate.wait()), nothing, nothing.batch(2), nothing.skip(1).map(abs)):
        with dataset.distribute(cluster, timeout=0.3) as loader, pytest.raises(errors.DeadlineExceeded, match="stuck"):
            next(iter(loader))
    gate.open()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"service": "localhost"}, errors.InvalidArgument, "host:port"),
        ({"service": 5050}, TypeError, "a service is an address"),
        ({"service": "localhost:1", "executors": 2}, errors.InvalidArgument, "executors is for"),
        ({"processing_mode": "one_epoch"}, errors.InvalidArgument, "distributed_epoch and parallel_epochs"),
        ({"transport": "udp"}, errors.InvalidArgument, "'auto', 'shm', 'tcp', 'grpc'"),
        ({"compression": "zip"}, errors.InvalidArgument, "'auto', 'lz4', None"),
        ({"framework": "tf"}, errors.InvalidArgument, "'numpy', 'torch'"),
        ({"prefetch_bytes": "1GB"}, TypeError, "prefetch_bytes must be an integer"),
        ({"timeout": 0}, errors.InvalidArgument, "positive number of seconds"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, kind, message):
    with pytest.raises(kind, match=message):
        Dataset.range(3).distribute(**options)


def test_an_unknown_dataset_id_is_not_found(cluster):
    with pytest.raises(errors.NotFound, match="no dataset 'nothing'"):
        ds.from_dataset_id(cluster, "nothing")


def test_an_error_in_an_earlier_stage_waits_for_the_slower_splits_before_it(cluster, tmp_path):
    gate = Gate(tmp_path)

    def check(x):
        if x == 0:
            gate.wait()
        return x != 40 or 1 / 0

    with Dataset.range(64).filter(check).skip(0).map(abs).distribute(cluster, timeout=20) as loader:
        with ThreadPoolExecutor(1) as thread:
            loop = thread.submit(until_error, loader)
            wait_until(lambda: any(task.elements_computed == 8 for task in statuses(cluster)[0].tasks))
            gate.open()
        assert (loop.result()[0], type(loop.result()[1])) == (list(range(40)), ZeroDivisionError)


def test_what_ends_a_stage_is_not_skipped_by_a_later_one(run):
    no_setup = Dataset.range(99).map(max, setup=lambda: 1 / 0).filter(bool)
    over_limit = Dataset.range(99).map(lambda x: 1 / (x % 9)).ignore_errors(limit=2)
    for dataset in (no_setup, over_limit):
        assert type(until_error(run(dataset.batch(4, collate=sum).ignore_errors()))[1]) is ZeroDivisionError


def test_a_frame_that_a_limit_cut_short_still_gives_the_right_elements(run):
    cut = Dataset.range(1, 999).map(lambda x: x if x % 50 else 1 / 0).ignore_errors(limit=3)
    elements = until_error(run(cut.resplit(7).map(abs).with_options(split_size=500)))[0]
    assert elements == [x for x in range(200) if x % 50]


def test_an_exception_that_holds_much_data_keeps_its_message(run):
    error = until_error(run(Dataset.range(1).map(lambda _: (b"\xff" * 300_000).decode())))[1]
    assert "can't decode byte 0xff" in str(error)


def test_closing_a_local_cluster_ends_its_loaders():
    with ds.LocalCluster(1, executors=1) as cluster:
        elements = iter(Dataset.range(9).repeat().distribute(cluster, timeout=60))
        next(elements)
    with pytest.raises(errors.FailedPrecondition, match="closed"):
        sum(elements)
