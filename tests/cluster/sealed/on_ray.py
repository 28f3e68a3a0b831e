"""Clusters on a real Ray of three nodes."""

import itertools
import os
import signal
import sys
import time

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from support.isolation import check_sealed
from support.processes import customize_servers, is_gone, run_python, wait_until

import dataservice as ds
from dataservice import errors
from dataservice.cluster import RayCluster, RayClusterResolver

SETTINGS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # For a loaded machine.
    "RAY_agent_register_timeout_ms": "150000",
    "RAY_raylet_start_wait_time_s": "150",
    "RAY_worker_register_timeout_seconds": "150",
}
# It has neither joined Ray nor been given the token.
OTHER_PROGRAM = """
import signal, ray
import dataservice as ds
from dataservice.cluster.resolve import resolve_dispatcher

signal.signal(signal.SIGTERM, print)
with ds.DispatcherClient(resolve_dispatcher("ray://pair"), timeout=120) as dispatcher:
    print(len(dispatcher.get_workers()))
assert signal.getsignal(signal.SIGTERM) is print and not ray.is_initialized()
"""


@pytest.fixture(scope="module", autouse=True)
def nodes():
    """A head without CPUs, and two nodes with. Ray's processes end with the namespace."""
    check_sealed()
    os.environ |= SETTINGS
    head = {"num_cpus": 0, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
    ray.init(cluster.address)  # now, so that this program is on the head
    for _ in range(2):
        cluster.add_node(num_cpus=2)
    yield cluster
    ray.shutdown()


def servers(role):
    found = psutil.process_iter(["cmdline"])
    return [one for one in found if f"dataservice.{role}" in (one.info["cmdline"] or ()) and not is_gone(one)]


def raylet_of(process):
    return next(parent for parent in process.parents() if parent.name() == "raylet")


def check_dispatcher_is_on_this_node():
    assert f"--node_id={ray.get_runtime_context().get_node_id()}" in raylet_of(servers("dispatcher")[0]).cmdline()


def await_workers(cluster, count, without=None):
    def workers():
        time.sleep(0.25)  # each question is a call of Ray
        found = cluster.cluster_spec().as_dict()["worker"]
        return len(found) == count and without not in found and found

    return wait_until(workers, 120)


def await_end():
    wait_until(lambda: not servers("dispatcher") + servers("worker") + servers("executor"), 120)


def test_workers_come_while_the_trainer_waits_and_drain_when_it_stops():
    data = ds.Dataset.range(10**6).shuffle().map(lambda x: time.sleep(0.01) or x)
    with RayCluster(1, max_workers=2, executors=1, window=3) as cluster:
        check_dispatcher_is_on_this_node()
        await_workers(cluster, 1)
        assert all("--gpus=" in worker.cmdline() for worker in servers("worker"))  # Ray has given it none
        seen = []
        with data.distribute(cluster.address, timeout=120) as loader:
            for element in loader:
                seen.append(element)
                if len(seen) % 100 == 0 and cluster.cluster_spec().num_tasks("worker") == 2:
                    break
        assert seen == list(ds.Dataset.range(10**6).shuffle().take(len(seen)))
        await_workers(cluster, 1)
        wait_until(lambda: len(servers("worker")) == 1 and ray.available_resources().get("CPU") == 3, 120)
    await_end()
    with pytest.raises(errors.FailedPrecondition, match="has been closed"):
        cluster.cluster_spec()


def test_a_dispatcher_that_cannot_start_says_why_and_frees_its_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.FailedPrecondition, match=str(tmp_path / "file")):
        RayCluster(name="pair", work_dir=tmp_path / "file")
    assert not RayClusterResolver("pair").cluster_spec()
    with pytest.raises(errors.InvalidArgument, match="num_cpu"):
        RayCluster(worker_options={"num_cpu": 1})


def test_the_sequence_survives_a_node_and_the_dispatcher_and_servers_die_with_their_actors():
    cluster = RayCluster(2, executors=1, name="pair")
    check_dispatcher_is_on_this_node()
    await_workers(cluster, 2)
    with pytest.raises(errors.FailedPrecondition, match="already has a cluster named 'pair'"):
        RayCluster(name="pair")
    assert run_python("-c", OTHER_PROGRAM).stdout.splitlines().count("2") == 1

    data = ds.Dataset.range(6000).shuffle().random_map(lambda x, rng: (x, bytes(2000), rng.random())).batch(10)
    expected = [(batch[0].tolist(), batch[2].tolist()) for batch in data]
    with data.distribute(cluster.address, transport="tcp", prefetch_bytes=1 << 18, timeout=120) as loader:
        batches = ((batch[0].tolist(), batch[2].tolist()) for batch in loader)
        seen = list(itertools.islice(batches, 20))

        victim = servers("worker")[0]
        ports = {connection.laddr.port for connection in victim.net_connections() if connection.status == "LISTEN"}
        (lost,) = (address for address in await_workers(cluster, 2) if int(address.split(":")[1]) in ports)
        raylet = raylet_of(victim)
        raylet.kill()
        raylet.wait()  # Ray's workers take a zombie for a living node
        wait_until(lambda: is_gone(victim), 120)
        seen += itertools.islice(batches, 200)
        await_workers(cluster, 2, without=lost)

        servers("dispatcher")[0].send_signal(signal.SIGKILL)
        seen += batches
    assert seen == expected

    ray.kill(ray.get_actor("pair", namespace="dataservice"))
    await_end()
    with pytest.raises(errors.FailedPrecondition, match="head actor has died"):
        cluster.cluster_spec()
    cluster.close()


def test_a_worker_that_keeps_failing_is_given_up_and_raises_its_error_in_the_loop(tmp_path):
    customize_servers(tmp_path, "if module == 'dataservice.worker': sys.modules['numpy'] = None")
    path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    with (
        RayCluster(executors=1, worker_options={"runtime_env": {"env_vars": {"PYTHONPATH": path}}}) as cluster,
        pytest.raises(errors.FailedPrecondition, match=r"(?s)a worker on Ray cannot stay up.*import of numpy halted"),
    ):
        list(ds.Dataset.range(9).distribute(cluster.address, timeout=240))
