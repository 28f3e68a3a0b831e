"""Workers in another network namespace, where shared memory is out of reach."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys

import pytest
from support.processes import write_script

from benchmarks.namespaces import joined_hosts

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="making namespaces needs root and iproute2"),
]

TRAINER = """
    import numpy as np
    import dataservice as ds

    def received():
        line = next(line for line in open("/proc/net/dev") if line.strip().startswith("near:"))
        return int(line.split(":")[1].split()[0])

    tokens = ds.Dataset.from_arrays(np.random.default_rng(0).integers(0, 200, (256, 4096))).shuffle()
    one, staged = tokens.batch(8), tokens.filter(any).shuffle(50).batch(8).map(np.negative)
    for data in (one, staged):
        for transport in ("auto", "grpc"):
            assert np.array_equal(list(data.distribute("10.77.0.1:5050", transport=transport, timeout=60)), list(data))
    sizes = []
    for compression in (None, "lz4"):
        before = received()
        assert len(list(one.distribute("10.77.0.1:5050", compression=compression, prefetch_bytes=1, timeout=60))) == 32
        sizes.append(received() - before)
    print(sizes[0] > 256 * 4096 * 8 > 4 * sizes[1])
    try:
        list(one.distribute("10.77.0.1:5050", transport="shm", timeout=60))
    except ds.errors.FailedPrecondition as error:
        print(error)
"""


@pytest.fixture
def hosts():
    """Two new namespaces, joined to each other and to nothing else. Gives the command prefix of each."""
    with contextlib.ExitStack() as stack:
        try:
            prefixes = stack.enter_context(joined_hosts())
        except subprocess.CalledProcessError:
            pytest.skip("network namespaces are not allowed here")
        yield prefixes


def test_elements_cross_a_network_and_shrink_on_it(hosts, servers, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASERVICE_TOKEN", secrets.token_hex(16))
    near, far = hosts
    servers.start("dispatcher", "--host", "10.77.0.1", prefix=near)
    for _ in range(2):
        flags = ["--host", "0.0.0.0", "--advertise", "10.77.0.2", "--dispatcher", "10.77.0.1:5050", "--executors", 1]
        # A process namespace too, so that the worker cannot open the dispatcher's blobs and must download them.
        servers.start("worker", *flags, prefix=[*far, "unshare", "--pid", "--kill-child", "--mount-proc"])
    command = [*near, sys.executable, write_script(tmp_path, TRAINER)]
    shrank, refusal = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert shrank == "True"
    assert 'transport="shm" cannot reach the worker at 10.77.0.2:' in refusal


AWAY_FROM_HOME = """
    import time
    import dataservice as ds
    import beside

    service = "10.77.0.1:5050"

    def later(x):
        from package.inner import OFFSET
        return x + OFFSET

    def on_far_host(x):
        return "far:" in open("/proc/net/dev").read()

    def missing(x):
        import not_installed_anywhere

    print(list(ds.Dataset.range(3).map(beside.double).map(later).distribute(service, timeout=60)), flush=True)
    for dataset, options in [
        (ds.Dataset.range(3).map(missing), {"timeout": 60}),
        (ds.Dataset.range(3).map(beside.fail), {"timeout": 60}),
        (ds.Dataset.range(3), {"timeout": 2, "target_workers": "local"}),
    ]:
        try:
            list(dataset.distribute(service, **options))
        except Exception as error:
            print(repr(f"{error} {error.__cause__}"), flush=True)
    input()

    places = ds.Dataset.range(10**6).batch(32).map(on_far_host)
    print(any(places.take(200).distribute(service, target_workers="local", timeout=60)), flush=True)
    seen_far = streak = 0
    with places.repeat().distribute(service, timeout=60, prefetch_bytes=20_000) as loader:
        for far in loader:
            time.sleep(0.01)  # the training step
            seen_far, streak = seen_far or far, 0 if far else streak + 1
            if seen_far and streak > 150:
                break
    print("near only", flush=True)
"""


def test_a_worker_without_the_programs_files_runs_it_and_a_near_one_is_preferred(hosts, servers, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASERVICE_TOKEN", secrets.token_hex(16))
    near, far = hosts
    (tmp_path / "package").mkdir()
    write_script(tmp_path, "", "package/__init__.py")
    write_script(tmp_path, "OFFSET = 100", "package/inner.py")
    write_script(tmp_path, "def double(x): return 2 * x\ndef fail(x): raise KeyError('in beside')", "beside.py")
    servers.start("dispatcher", "--host", "10.77.0.1", prefix=near)
    flags = ["--dispatcher", "10.77.0.1:5050", "--executors", 1]
    without_files = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path]
    worker = servers.start("worker", "--host", "10.77.0.2", *flags, prefix=[*far, *without_files])
    command = [*near, sys.executable, write_script(tmp_path, AWAY_FROM_HOME)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            elements, missing, failed, no_local = (trainer.stdout.readline() for _ in range(4))
            assert elements == "[100, 102, 104]\n"
            assert "not_installed_anywhere" in missing
            assert f"on the worker at {worker.address}" in missing
            assert "def fail(x): raise KeyError" in failed, "a traceback shows the source that travelled"
            assert 'no workers on this machine, as target_workers="local" demands' in no_local
            servers.start("worker", "--host", "10.77.0.1", *flags, prefix=near)
            assert trainer.communicate("\n", timeout=150)[0].splitlines() == ["False", "near only"]
        finally:
            trainer.kill()
