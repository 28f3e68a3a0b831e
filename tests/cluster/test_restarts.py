"""Servers are restarted, and one that cannot stay up raises its own last error in the loop."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys

import pytest
from support.processes import Tally, customize_servers, rank_variables, run_python, wait_until, write_script

from dataservice import Dataset, errors
from dataservice.cluster import restarts

pytestmark = pytest.mark.long

KILLED, CRASHED = -signal.SIGKILL, 70


def lives(statuses, seconds_each=1.0, with_progress=False):
    """How many lives a server gets, out of one for each of the statuses with which it would end."""
    counter = restarts.Restarts(itertools.count(0.0, seconds_each).__next__)
    for life, status in enumerate(statuses, 1):
        if with_progress:
            counter.note_progress()
        if not counter.note_end(status):
            return life
    return len(statuses)


@pytest.mark.parametrize("status", [KILLED, 0, CRASHED, -signal.SIGSEGV])
def test_a_server_gets_five_short_lives_and_any_number_of_long_ones(status):
    assert lives([status] * 100) == 5
    assert lives([status] * 100, seconds_each=600) == 100


def test_progress_of_the_loop_forgives_kills_but_not_crashes():
    assert lives([KILLED, 0] * 50, with_progress=True) == 100
    assert lives([KILLED, CRASHED] * 50, with_progress=True) == 9
    assert lives([-signal.SIGSEGV] * 100, with_progress=True) == 5


# The worker fails at the first lease that it is given, in a thread of gRPC.
BUG_IN_WORKER = """
    if module in ("dataservice.embedded_main", "dataservice.worker"):
        from dataservice.worker.core.supervisor import Supervisor

        Supervisor.leased = lambda *_: {}["a bug in the worker"]
    elif module == "dataservice.cluster.node":
        from dataservice.cluster import restarts

        restarts.MOST_ENDS = 2
"""
READ = """
    import dataservice as ds
    from dataservice.cluster import restarts

    restarts.MOST_ENDS = 2  # each life takes a second
    try:
        list(ds.Dataset.range(9).map(abs).distribute({arguments}, timeout=120))
    except ds.errors.DataServiceError as error:
        print(f"{{type(error).__name__}}: {{error}}")
"""


def error_in_loop(folder, arguments, **options):
    return run_python(write_script(folder, READ.format(arguments=arguments)), **options).stdout


@pytest.mark.parametrize("variables", [None, rank_variables()], ids=["embedded", "shared by ranks"])
def test_a_worker_that_keeps_failing_raises_its_error_in_the_loop(tmp_path, variables):
    customize_servers(tmp_path, BUG_IN_WORKER)
    error = error_in_loop(tmp_path, "executors=1, num_consumers=1", env=variables)
    assert "cannot stay up: it has ended 2 times in a row. The last time, it exited with status 70" in error
    assert "KeyError: 'a bug in the worker'" in error


def test_a_local_cluster_whose_worker_has_failed_raises_its_error_even_by_address(tmp_path):
    customize_servers(tmp_path, BUG_IN_WORKER)
    error = error_in_loop(tmp_path, "(cluster := ds.LocalCluster(executors=1)).address")
    assert "has no worker left" in error
    assert "KeyError: 'a bug in the worker'" in error


@pytest.mark.parametrize(
    ("broken", "missing", "status"),
    [
        ("dataservice.embedded_main", "numpy", CRASHED),
        ("dataservice.cluster.node", "dataservice.cluster.machine_part", 1),
        ("dataservice.executor", "numpy", 1),
    ],
)
def test_a_process_that_fails_in_an_import_raises_that_error(tmp_path, broken, missing, status):
    customize_servers(tmp_path, f"if module == {broken!r}: sys.modules[{missing!r}] = None")
    error = error_in_loop(tmp_path, "executors=1, num_consumers=1", env=rank_variables())
    assert f"exited with status {status}" in error
    assert f"import of {missing} halted" in error


def test_a_server_that_is_killed_again_and_again_is_restarted_while_the_loop_goes_on(tmp_path):
    script = """
        import psutil
        import dataservice as ds
        from dataservice.cluster import restarts

        restarts.MOST_ENDS = 2
        received = []
        dataset = ds.Dataset.range(40).map(abs).with_options(split_size=1)
        for value in dataset.distribute(executors=1, prefetch_bytes=1, timeout=120):
            received.append(value)
            if value % 10 == 9 and value < 30:
                psutil.Process().children()[0].kill()
        print(received == list(range(40)))
    """
    done = run_python(write_script(tmp_path, script))
    assert done.stdout == "True\n"
    assert done.stderr.count("Starting it again") == 3


@pytest.mark.parametrize("role", ["dispatcher", "coordination"])
def test_an_exception_in_a_thread_ends_a_server(role):
    program = f"""
import runpy, threading
from dataservice import serving

serving.Shell.announce = lambda *_: threading.Thread(target=lambda: 1 / 0).start()
runpy.run_module("dataservice.{role}", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program, "--port=0"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 70
    assert "Traceback" in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_a_death_counts_against_its_sample_even_if_another_executor_has_begun_the_same_split(cluster, tmp_path):
    """Each executor dies once another has begun the same split, or when no other does."""
    tally = Tally(tmp_path, epoch=0)

    def load(x):
        if x == 300:
            tally.add(x)
            attempt = len(tally.lines)
            with contextlib.suppress(AssertionError):
                wait_until(lambda: len(tally.lines) > attempt, 1.5)
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    with pytest.raises(errors.UserCodeError, match="at sample 300"):
        list(Dataset.range(301).map(load).with_options(split_size=1).distribute(cluster, timeout=30))
    assert len(tally.lines) == 3
