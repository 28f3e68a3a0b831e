"""Separately started servers that come and go."""

import itertools
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.equality import assert_same
from support.processes import (
    Gate,
    Tally,
    free_port,
    is_gone,
    run_python,
    shared_bytes,
    statuses,
    wait_until,
    worker_pid,
)

import dataservice as ds
from dataservice import Dataset

ONE_STAGE = Dataset.range(4000).shuffle().random_map(lambda x, rng: rng.random(50) + x).batch(8)
STAGES = (
    Dataset.from_shards(range(9), lambda n: np.random.random((400, 5))).shuffle(99).filter(any).batch(8).map(np.sum)
)


@pytest.mark.parametrize("role", ["dispatcher", "worker"])
def test_a_server_has_help_and_refuses_bad_flags_by_name(role):
    assert "--port" in run_python("-m", f"dataservice.{role}", "--help").stdout
    done = subprocess.run(
        [sys.executable, "-m", f"dataservice.{role}", "--port", "70000"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "--port: '70000' is not a whole number from 0 to 65535" in done.stderr


def test_servers_bind_loopback_print_one_line_and_exit_cleanly_on_sigterm(servers):
    dispatcher = servers.dispatcher()
    worker = servers.worker(dispatcher, executors=2)
    elements = iter(Dataset.range(9).repeat().distribute(dispatcher.address))
    next(elements)
    executors = psutil.Process(worker.pid).children(recursive=True)
    for server, role in ((worker, "worker"), (dispatcher, "dispatcher")):
        assert server.ready_line == f"dataservice {role} listening on {server.address}\n"
        sockets = psutil.Process(server.pid).net_connections("tcp")
        assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}
        server.terminate()
        assert (server.wait(20), server.stdout.read()) == (0, "")
    assert len(executors) in (3, 4), "the starter, the template, and the executors that have had a run"
    assert all(map(is_gone, executors))


def test_a_port_in_use_is_an_error_that_names_it(servers):
    address = servers.dispatcher().address
    command = [sys.executable, "-m", "dataservice.dispatcher", "--port", address.split(":")[1]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"cannot listen on {address}: Address already in use" in done.stderr


def test_the_client_may_start_first_and_the_dispatcher_last(servers):
    port = free_port()
    with ONE_STAGE.distribute(f"localhost:{port}") as loader, ThreadPoolExecutor(1) as thread:
        batches = thread.submit(list, loader)
        servers.worker(f"127.0.0.1:{port}")
        servers.dispatcher(port=port)
        assert_same(batches.result(60), list(ONE_STAGE))


def test_a_worker_that_joins_in_mid_epoch_takes_its_share():
    with ds.LocalCluster(1, executors=1) as cluster:
        elements = iter(Dataset.range(10**9).map(lambda x: (x, worker_pid())).distribute(cluster))
        first = next(elements)[1]
        cluster.add_worker()
        for position, (value, worker) in enumerate(elements, 1):
            assert value == position
            if worker != first:
                break
    with pytest.raises(ds.errors.FailedPrecondition, match="closed"):
        Dataset.range(1).distribute(cluster)


@pytest.mark.parametrize("dataset", [ONE_STAGE, STAGES], ids=["one stage", "three stages"])
def test_the_sequence_survives_the_death_of_any_server_process(servers, dataset, transport):
    port = free_port()
    dispatcher = servers.dispatcher(port=port)
    workers = [servers.worker(dispatcher) for _ in range(2)]
    with dataset.distribute(dispatcher.address, transport=transport, prefetch_bytes=50_000, timeout=60) as loader:
        elements = iter(loader)
        received = list(itertools.islice(elements, 50))
        psutil.Process(workers[0].pid).children()[0].kill()
        received += itertools.islice(elements, 100)
        workers[1].kill()
        received += itertools.islice(elements, 100)
        dispatcher.kill()
        dispatcher.wait()
        servers.dispatcher(port=port)
        assert_same([*received, *elements], list(dataset))


def test_an_unordered_epoch_has_each_element_once_after_a_worker_dies(servers):
    dispatcher = servers.dispatcher()
    workers = [servers.worker(dispatcher) for _ in range(3)]
    elements = iter(Dataset.range(100_000).distribute(dispatcher.address, ordered=False, prefetch_bytes=100_000))
    received = list(itertools.islice(elements, 30_000))
    workers[0].kill()
    assert sorted([*received, *elements]) == list(range(100_000))


def test_a_frozen_worker_is_dropped_after_the_timeout(servers):
    dispatcher = servers.dispatcher("--worker-timeout", 2)
    workers = [servers.worker(dispatcher) for _ in range(2)]
    elements = iter(ONE_STAGE.distribute(dispatcher.address, prefetch_bytes=50_000, timeout=60))
    received = list(itertools.islice(elements, 100))
    workers[0].send_signal(signal.SIGSTOP)
    assert_same([*received, *elements], list(ONE_STAGE))


def test_jobs_share_the_executors_time_evenly(servers, tmp_path):
    dispatcher, tally = servers.dispatcher(), Tally(tmp_path)
    servers.worker(dispatcher)

    def job(seconds):
        def work(_):
            began = time.perf_counter()
            time.sleep(seconds)
            tally.add(f"{seconds} {time.perf_counter() - began}")

        return (
            Dataset.range(9)
            .repeat()
            .map(work)
            .with_options(split_size=1)
            .distribute(dispatcher.address, prefetch_bytes=10**9)
        )

    with job(0.004) as cheap, job(0.04) as costly:
        iterators = [iter(cheap), iter(costly)]
        list(map(next, iterators))
        start = len(tally.lines)
        wait_until(lambda: sum(line.startswith("0.04 ") for line in tally.lines[start:]) >= 30)
    used = [
        sum(float(line.split()[1]) for line in tally.lines[start:] if line.startswith(name))
        for name in ("0.004", "0.04")
    ]
    assert 0.4 < used[0] / used[1] < 2.5  # taking turns by split would give 0.1


@pytest.mark.linux
def test_a_job_whose_client_was_killed_is_collected_with_its_tasks_and_buffers(servers):
    dispatcher = servers.dispatcher()
    worker = servers.worker(dispatcher)
    program = f"""if True:
        import dataservice as ds
        elements = iter(ds.Dataset.range(9).repeat().map(lambda i: bytes(99_999)).distribute({dispatcher.address!r}))
        print(len(next(elements)), flush=True)
        input()"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"99999\n"
        assert statuses(dispatcher)[0].tasks
        assert shared_bytes(worker.pid)
        client.kill()
    pids = [worker.pid, *statuses(dispatcher)[0].executor_pids]
    wait_until(lambda: not statuses(dispatcher)[0].tasks and not any(map(shared_bytes, pids)), 90)


def test_an_executor_stuck_in_a_closed_job_is_replaced(servers, tmp_path):
    dispatcher, gate = servers.dispatcher(), Gate(tmp_path)
    servers.worker(dispatcher)
    with Dataset.range(64).map(lambda i: i < 32 or gate.wait()).distribute(dispatcher.address) as loader:
        elements = iter(loader)
        next(elements)
        gate.wait_for_arrival()
    assert list(Dataset.range(3).distribute(dispatcher.address, timeout=60)) == [0, 1, 2]
