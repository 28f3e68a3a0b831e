"""Pythons, limits and settings that differ from this machine's."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest
from support.isolation import run_offline
from support.processes import customize_servers, free_port, rank_variables, run_python, write_script

from dataservice import errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.rpc.channel import Channel

READ_ARRAYS = """
    import numpy as np
    import dataservice as ds

    dataset = ds.Dataset.from_arrays(np.arange(100_000)).filter(bool).batch(10_000).map({function})
    print(sum(int(batch.sum()) for batch in dataset.distribute(executors=1, num_consumers=1, timeout=60)))
"""
TOTAL = f"{sum(range(100_000))}\n"


def test_servers_run_on_a_python_that_was_built_without_memfd(tmp_path):
    """conda-forge's is."""
    removal = """
        import fcntl, os

        for library, prefixes in [(os, ("memfd_", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_"))]:
            for name in dir(library):
                if name.startswith(prefixes):
                    delattr(library, name)
    """
    customize_servers(tmp_path, removal)
    script = "\n    import sitecustomize" + READ_ARRAYS.format(function="abs")
    assert run_python(write_script(tmp_path, script)).stdout == TOTAL


@pytest.mark.parametrize(("seconds", "variables"), [(60, None), (1e-9, rank_variables())], ids=["60 s", "tiny, ranks"])
def test_a_default_socket_timeout_in_any_process_changes_nothing(tmp_path, seconds, variables):
    setting = f"socket.setdefaulttimeout({seconds})"
    if seconds < 1:  # the servers have it too
        customize_servers(tmp_path, f"import socket; {setting}")
    script = f"\n    import socket; {setting}" + READ_ARRAYS.format(function=f"lambda x: {setting} or x")
    done = run_python(write_script(tmp_path, script), env=variables)
    assert (done.stdout, done.stderr) == (TOTAL, "")


UNDER_LIMIT = """
    import resource, sys
    import numpy as np
    import dataservice as ds

    resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    def check(name, dataset, **options):
        try:
            with dataset.distribute(executors=2, timeout=60, **options) as loader:
                kept = list(loader)
        except ds.errors.ResourceExhausted as error:
            print(name, "names the limit" if "ulimit -f" in str(error) else error)
        else:
            is_right = all(np.array_equal(*pair) for pair in zip(kept, dataset, strict=True))
            print(name, "is right" if is_right else "differs")

    def arrays(count, size):
        return ds.Dataset.range(count).map(lambda i: np.full(size(i), i % 255 + 1, np.uint8)).with_options(split_size=1)

    check("kept", arrays(300, lambda i: 100_000))
    check("stages", arrays(60, lambda i: 100_000).resplit(2).batch(2).map(abs))
    check("uneven", arrays(200, lambda i: 1_000_000 if i % 50 == 49 else 20_000))
    check("snapshot", arrays(9, lambda i: 100_000).snapshot(sys.argv[1]))
    check("frame", arrays(3, lambda i: 2_000_000))
    check("skipping", arrays(4, lambda i: 600_000).batch(2).ignore_errors())
    check("array", ds.Dataset.from_arrays(np.ones((4, 100_000))))
"""


def test_under_a_small_file_size_limit_a_pipeline_runs_or_names_the_limit(tmp_path):
    done = run_python(write_script(tmp_path, UNDER_LIMIT.format(limit=1 << 20)), tmp_path / "snapshot")
    fitting = [f"{name} is right" for name in ("kept", "stages", "uneven", "snapshot")]
    too_large = [f"{name} names the limit" for name in ("frame", "skipping", "array")]
    assert done.stdout.splitlines() == fitting + too_large
    assert done.stderr == ""


def test_under_a_file_size_limit_of_a_few_slots_every_pipeline_runs(tmp_path):
    done = run_python(write_script(tmp_path, UNDER_LIMIT.format(limit=10 << 30)), tmp_path / "snapshot")
    assert done.stdout.count("is right") == 7


def test_a_worker_under_a_file_size_limit_of_zero_says_so():
    command = ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", sys.executable, "-B", "-m", "dataservice.worker"]
    variables = os.environ | {"DATASERVICE_TOKEN": "0" * 64}
    dispatcher = f"--dispatcher=127.0.0.1:{free_port()}"
    done = subprocess.run([*command, dispatcher], capture_output=True, text=True, timeout=60, env=variables)
    assert done.returncode == 1
    assert "the file size limit (ulimit -f) is 0 bytes" in done.stderr


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_a_worker_that_listens_on_all_ipv6_addresses_serves_ipv4_too(tmp_path):
    script = """
        import os, subprocess, sys
        import dataservice as ds

        os.environ["DATASERVICE_TOKEN"] = "0" * 64

        def start(role, *flags):
            command = [sys.executable, "-m", f"dataservice.{role}", "--host=::", "--advertise=127.0.0.1", *flags]
            started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            return started[-1].stdout.readline().split()[-1]

        started = []
        try:
            address = start("dispatcher")
            start("worker", "--executors=1")
            assert list(ds.Dataset.range(9).distribute(address, transport="tcp", timeout=20)) == list(range(9))
        finally:
            for process in started:
                process.kill()
    """
    run_offline(tmp_path, script)


def test_a_dispatcher_logs_no_traceback_for_a_send_to_a_caller_that_has_gone():
    """gRPC raises this error only if the failed send wins a race against the news of the hang-up."""
    program = """
import os, runpy, signal
from grpc._cython.cygrpc import ExecuteBatchError
from dataservice.dispatcher.server import DispatcherServer

async def fail(self, request):
    os.kill(os.getpid(), signal.SIGTERM)
    raise ExecuteBatchError('Failed "execute_batch"')

DispatcherServer.GetWorkers = fail
runpy.run_module("dataservice.dispatcher", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as dispatcher:
        address = dispatcher.stdout.readline().split()[-1]
        with contextlib.closing(Channel("Dispatcher", address)) as channel, pytest.raises(errors.DataServiceError):
            channel.call("GetWorkers", pb.Empty(), pb.GetWorkersResponse, 60)
        assert "Traceback" not in dispatcher.communicate()[1]
    assert dispatcher.returncode == 0
