"""Workers in another network namespace, where shared memory is out of reach."""

import os
import secrets
import shutil
import subprocess
import sys

import pytest
from support.processes import write_script

pytestmark = pytest.mark.skipif(
    os.geteuid() or not shutil.which("ip"), reason="making namespaces needs root and iproute2"
)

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
        assert len(list(one.distribute("10.77.0.1:5050", compression=compression, timeout=60))) == 32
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
    names = {end: f"dataservice-{os.getpid()}-{end}" for end in ("near", "far")}

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True)

    try:
        for name in names.values():
            if subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("network namespaces are not allowed here")
        ip("-n", names["near"], "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", names["far"])
        for number, (end, name) in enumerate(names.items(), 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", end)
            ip("-n", name, "link", "set", end, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield [["ip", "netns", "exec", name] for name in names.values()]
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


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
