import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support import nvml
from support.nvml import Card, uuid_of
from support.processes import wait_until

from dataservice import errors
from dataservice.devices import DeviceResolver, service
from dataservice.devices.inventory import discover
from dataservice.devices.resolver import Link, Locality
from dataservice.rpc import tokens
from dataservice.rpc.handshake import ServerAuth
from dataservice.rpc.health import Health
from dataservice.rpc.servers import threaded_server


class Task(grpc.GenericRpcHandler):
    """A real server, which counts its calls and can hold them up."""

    def __init__(self):
        self.calls, self.answering = [], threading.Event()
        self.answering.set()
        self._server = threaded_server(ServerAuth(tokens.personal(), given=False), Health([], lambda: False), 8)
        gpus = discover().allowed
        (self._handler,) = service.handlers(lambda: gpus)
        self._server.add_generic_rpc_handlers([self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, details):
        self.calls.append(details.method)
        self.answering.wait(120)
        return self._handler.service(details)

    def close(self):
        self.answering.set()
        self._server.stop(0).wait()


@pytest.fixture
def tasks(host):
    with contextlib.ExitStack() as stack:

        def start(*cards):
            host.has(*cards)
            return stack.enter_context(contextlib.closing(Task()))

        yield start


def test_an_empty_or_own_task_name_is_looked_up_locally(host, tasks):
    own = tasks(Card(numa_node=1, nvlink=1), Card(), Card(nvlink=1), Card())
    resolver = DeviceResolver({"me": own.address}, "me", gpus=[0, 1, 2])
    links = (Link("GPU:2", "nvlink"), Link("GPU:1", "system"))
    expected = Locality("GPU:0", uuid_of(0), socket.gethostname(), 1, "00000000:10:00.0", links)
    assert resolver.localities([("GPU:0", ""), ("gpu:0", "me"), (uuid_of(0), "")]) == [expected] * 3
    with pytest.raises(errors.NotFound, match="this task has no device 'GPU:3'"):
        resolver.locality("GPU:3")
    assert not own.calls


def test_one_call_brings_all_of_a_tasks_devices(tasks):
    task = tasks(Card(), Card(query_error=nvml.NOT_SUPPORTED), Card(instances=(1, 1)))
    resolver, names = DeviceResolver({"w": task.address}, timeout=60), ["GPU:2/1", "GPU:0", "CPU:0", "GPU:1"]
    found = resolver.localities([(name, "w") for name in names])
    assert found == [resolver.locality(name) for name in names]
    assert [(one.device, one.numa_node) for one in found] == list(zip(names, [0, 0, None, None], strict=True))
    with pytest.raises(errors.NotFound, match=r"the task 'w' has no device 'GPU:7'.*'GPU:2/0'"):
        resolver.locality("GPU:7", "w")
    assert task.calls == ["/dataservice.v1.Devices/GetStatus"]


def test_a_list_stops_at_its_first_error(tasks):
    task = tasks(Card())
    resolver = DeviceResolver({"w": task.address})
    with pytest.raises(errors.NotFound, match=r"no task 'x'.*'w'"):
        resolver.localities([("GPU:0", ""), ("GPU:0", "x"), ("GPU:0", "w")])
    with pytest.raises(TypeError, match="pairs"):
        resolver.localities(["GPU:0"])
    assert not task.calls


def test_clear_task_drops_only_that_task(tasks):
    other = tasks(Card(numa_node=3))
    addresses = {"w1": tasks(Card(numa_node=1)).address, "w10": other.address}
    resolver = DeviceResolver(addresses, timeout=60)

    def nodes():
        return [resolver.locality("GPU:0", task).numa_node for task in addresses]

    assert nodes() == [1, 3]
    addresses["w1"] = tasks(Card(numa_node=2)).address
    assert nodes() == [1, 3]
    resolver.clear_task("w1")
    assert (nodes(), len(other.calls)) == ([2, 3], 1)


@pytest.mark.parametrize("cleared", [False, True])
def test_threads_share_a_call_and_an_answer_from_before_a_clearing_is_not_kept(tasks, cleared):
    task = tasks(Card())
    resolver = DeviceResolver({"w": task.address}, timeout=60)
    task.answering.clear()
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(resolver.locality, "GPU:0", "w") for _ in range(1 if cleared else 4)]
        wait_until(lambda: task.calls)
        if cleared:
            resolver.clear_task("w")
        task.answering.set()
    assert {answer.result() for answer in asked} == {resolver.locality("GPU:0", "w")}
    assert len(task.calls) == 1 + cleared


def test_a_failure_names_the_task_and_is_not_cached(tasks):
    task = tasks(Card())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        addresses = {"w": f"127.0.0.1:{deaf.getsockname()[1]}"}
        resolver = DeviceResolver(addresses, timeout=60)
        with pytest.raises(errors.Unavailable, match=f"task 'w'.*{addresses['w']}"):
            resolver.locality("GPU:0", "w")
    addresses["w"] = task.address
    assert resolver.locality("GPU:0", "w").uuid == uuid_of(0)
