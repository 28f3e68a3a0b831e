"""Finds every socket on which real servers listen, and every call, and tries each without the token."""

import contextlib
import importlib
import os
import pkgutil
import socket
import threading
from pathlib import Path

import grpc
import psutil
import pytest
from support.page import page_port
from support.processes import statuses

import dataservice as ds
from dataservice import _protos, errors
from dataservice._native.link import Link
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.coordination import Agent
from dataservice.rpc import handshake
from dataservice.rpc.acceptor import MAGIC
from dataservice.rpc.addresses import split_address
from dataservice.rpc.channel import METADATA
from dataservice.rpc.tokens import Token
from dataservice.wire.messages import PROTOCOL_VERSION

WRONG = "not-the-token-of-this-service"
ROLES = ("dispatcher", "worker", "coordination")
HELLO = GetElementRequest(hello=GetElementRequest.Hello(version=PROTOCOL_VERSION)).SerializeToString()
_ACCEPTS_CONNECTIONS = "00010000"


def listening(pid):
    """The TCP and UDP ports and the Unix sockets of a process and its children."""
    found, root = set(), psutil.Process(pid)
    unix = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in process.net_connections("inet"):
                if one.status == psutil.CONN_LISTEN or one.type == socket.SOCK_DGRAM:
                    found.add(one.laddr.port)
            own = {one.laddr for one in process.net_connections("unix")}
            found.update(row[-1] for row in unix if row[3] == _ACCEPTS_CONNECTIONS and row[-1] in own)
    return found


def every_method():
    yield from ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch", "/not.yet/Written")
    for module in pkgutil.iter_modules(_protos.__path__):
        for service in importlib.import_module(
            f"{_protos.__name__}.{module.name}"
        ).DESCRIPTOR.services_by_name.values():
            yield from (f"/{service.full_name}/{method.name}" for method in service.methods)


def plain_channel(server):
    return grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)])


def dial(endpoints, transport):
    if transport == "tcp":
        return socket.create_connection(split_address(endpoints.tcp), 60)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(f"\0{endpoints.shm}")
    return connection


def is_served(connection):
    with contextlib.closing(Link(connection)) as link, contextlib.suppress(errors.Unavailable):
        link.send(HELLO)
        link.receive()
        return True
    return False


@pytest.mark.linux
def test_the_servers_listen_only_where_the_tests_below_try_them(holder):
    assert list(ds.Dataset.range(3).distribute(holder.dispatcher.address)) == [0, 1, 2]  # so that executors run
    endpoints = statuses(holder.dispatcher)[0].endpoints
    for role in ROLES:
        server = getattr(holder, role)
        raw = {split_address(endpoints.tcp)[1], f"@{endpoints.shm}"} if role == "worker" else set()
        page = {page_port(server)} if role == "dispatcher" else set()  # which test_page.py tries
        forking = {name for name in listening(server.pid) if str(name).startswith("@dataservice-fork-server-")}
        assert bool(forking) == (role == "worker")  # which test_templates.py tries
        assert listening(server.pid) - forking == {split_address(server.address)[1], *raw, *page}


def test_a_local_cluster_has_no_page(cluster):
    port = split_address(cluster.address)[1]
    listeners = (one for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN)
    (pid,) = {one.pid for one in listeners if one.laddr.port == port and one.laddr.ip.endswith("127.0.0.1")}
    assert listening(pid) == {port}


@pytest.mark.parametrize("role", ROLES)
def test_every_call_is_refused_before_its_request_has_come(guarded, role):
    methods, ended = list(every_method()), threading.Event()
    assert {"/dataservice.v1.Worker/GetElement", "/dataservice.v1.Coordination/Barrier"} < set(methods)
    credentials = [
        [],
        [("authorization", "Bearer ")],
        [("authorization", f"Bearer {WRONG}")],
        [("authorization", f"Bearer {guarded.token[:-1]}")],
        [(handshake.NONCE_KEY, "0" * 32), (handshake.PROOF_KEY, "0" * 64)],
    ]
    with plain_channel(getattr(guarded, role)) as channel, contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        for method in methods:
            for shown in credentials:
                call = channel.stream_stream(method)(iter(ended.wait, True), metadata=[*METADATA, *shown], timeout=60)
                assert call.code() == grpc.StatusCode.UNAUTHENTICATED, (method, shown)
                assert guarded.token not in repr([call.details(), call.trailing_metadata()])


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_raw_socket_serves_only_a_fresh_proof_of_the_token(holder, transport):
    endpoints, nonce, proofs = statuses(holder.dispatcher)[0].endpoints, handshake.new_nonce(), []

    def greet(prove):
        connection = dial(endpoints, transport)
        connection.sendall(MAGIC + nonce.encode())
        with connection.makefile("rb") as reader:
            proofs.append(prove(reader.read(handshake.CHALLENGE_SIZE).decode().split(",")[0]))
        connection.sendall(proofs[-1].encode())
        return connection

    assert is_served(greet(lambda theirs: Token(holder.token, "").sign("proof", "link", nonce, theirs)))
    assert not is_served(greet(lambda theirs: proofs[0]))
    assert not is_served(greet(lambda theirs: Token(WRONG, "").sign("proof", "link", nonce, theirs)))
    assert not is_served(greet(lambda theirs: " " * handshake.PROOF_SIZE))
    assert not is_served(dial(endpoints, transport))


@pytest.mark.parametrize("token", [None, WRONG])
def test_each_client_raises_and_does_not_wait(guarded, token, monkeypatch):
    if token:
        monkeypatch.setenv("DATASERVICE_TOKEN", token)
    address, data = guarded.dispatcher.address, ds.Dataset.range(3)
    for attempt in (
        lambda: data.distribute(address).__iter__().__next__(),
        lambda: ds.register_dataset(address, data),
        lambda: ds.DispatcherClient(address, timeout=60).initialize(),
        lambda: ds.WorkerClient(guarded.worker.address).get_element(1),
        lambda: Agent(guarded.coordination.address, "group", task=0, num_tasks=1),
    ):
        with pytest.raises(errors.Unauthenticated, match=r"at 127\.0\.0\.1:\d+ .* in DATASERVICE_TOKEN") as caught:
            attempt()
        assert WRONG not in str(caught.value)


def test_a_worker_with_another_token_ends_and_says_why(guarded, last_words):
    words = last_words("worker", "--dispatcher", guarded.dispatcher.address, "--executors=1", DATASERVICE_TOKEN=WRONG)
    assert "does not accept the token in DATASERVICE_TOKEN" in words
    assert WRONG not in words


def test_a_remembered_token_reaches_the_workers_and_executors_keep_theirs_from_user_code(holder, transport):
    token = holder.token
    data = ds.Dataset.range(70).filter(bool).shuffle(8).map(lambda x: (x, token in str(os.environ)))
    assert list(data.distribute(holder.dispatcher.address, transport=transport, timeout=60)) == list(data)


@pytest.mark.parametrize("role", ROLES)
def test_the_standard_health_client_is_answered(guarded, role):
    health = pytest.importorskip("grpc_health.v1.health_pb2")
    stubs = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
    options = {"metadata": [("authorization", f"Bearer {guarded.token}")], "timeout": 60}
    with plain_channel(getattr(guarded, role)) as channel:
        stub, answers = stubs.HealthStub(channel), health.HealthCheckResponse
        for name in ("", f"dataservice.v1.{role.title()}"):
            assert stub.Check(health.HealthCheckRequest(service=name), **options).status == answers.SERVING
            assert next(stub.Watch(health.HealthCheckRequest(service=name), **options)).status == answers.SERVING
        other = health.HealthCheckRequest(service="other")
        assert stub.Check.future(other, **options).code() == grpc.StatusCode.NOT_FOUND
        assert next(stub.Watch(other, **options)).status == answers.SERVICE_UNKNOWN
