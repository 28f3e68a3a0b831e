import contextlib
import queue
import socket

import grpc
import numpy as np
import pytest
from support.processes import statuses

import dataservice as ds
from dataservice import errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import plan_of
from dataservice.dispatcher import blob_store, quota
from dataservice.dispatcher.core import Dispatcher
from dataservice.rpc import limits, tokens
from dataservice.rpc.acceptor import MAGIC, Acceptor, send_handshake
from dataservice.rpc.channel import Channel
from dataservice.rpc.handshake import ServerAuth
from dataservice.wire.definition import pack


@pytest.fixture
def acceptor():
    """Gives a way to connect to one, and the queue of those whom it let in."""
    admitted, listener = queue.SimpleQueue(), socket.create_server(("127.0.0.1", 0))
    acceptor = Acceptor(ServerAuth(tokens.personal()), [listener], admitted.put)
    acceptor.start()
    with contextlib.ExitStack() as stack:
        stack.callback(acceptor.stop)
        yield lambda: stack.enter_context(socket.create_connection(listener.getsockname(), 60)), admitted


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_idle_connections_make_way_for_a_reader(acceptor, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HANDSHAKES", 4)
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 3600)
    dial, admitted = acceptor
    idlers = [dial() for _ in range(10)]
    send_handshake(dial(), "127.0.0.1:1", "")
    admitted.get(timeout=60).close()
    assert all(map(is_closed, idlers[:7]))


def test_a_handshake_that_is_never_finished_is_cut_off(acceptor, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.05)
    dial, admitted = acceptor
    silent, slow = dial(), dial()
    slow.sendall(MAGIC)
    assert (is_closed(silent), is_closed(slow), admitted.empty()) == (True, True, True)


def test_what_is_too_large_is_refused_and_the_dispatcher_goes_on(holder):
    address = holder.dispatcher.address
    with pytest.raises(errors.ResourceExhausted, match="array of 8,388,608 bytes"):
        list(ds.Dataset.from_arrays(np.zeros(1 << 20)).distribute(address, timeout=60))
    with ds.DispatcherClient(address, timeout=60) as client:
        for attempt, fault in (
            (lambda: client.worker_heartbeat("x" * 100_000), "about a worker"),
            (lambda: client.get_or_create_job("x", "distributed_epoch", "x" * 100_000), "about a job"),
        ):
            with pytest.raises(errors.ResourceExhausted, match=fault):
                attempt()
    nested = pb.RegisterDatasetRequest(dataset=types_pb2.DatasetDef(outline="[" * 100_000))
    with contextlib.closing(Channel("Dispatcher", address)) as channel, pytest.raises(errors.InvalidArgument):
        channel.call("RegisterDataset", nested, pb.RegisterDatasetResponse, 60)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as plain:
        call = plain.unary_unary("/any/Call").future(b"", metadata=[("x", "x" * 2 * limits.MAX_METADATA_BYTES)])
        assert call.code() not in (grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED)
    fits = ds.Dataset.from_arrays(np.ones((4, 1 << 15)))
    assert np.array_equal(list(fits.distribute(address, timeout=60)), list(fits))
    assert len(statuses(holder.dispatcher)) == 1


def test_uploads_hold_their_room_until_they_end(monkeypatch):
    monkeypatch.setattr(blob_store, "MAX_BLOBS", 2)
    with contextlib.closing(blob_store.BlobStore(lambda: 0, None, 100)) as store:
        for _ in range(2):
            with contextlib.ExitStack() as uploads:
                uploads.enter_context(store.room_for(types_pb2.Blob(size=60)))
                with pytest.raises(errors.ResourceExhausted, match="it holds 60"):
                    uploads.enter_context(store.room_for(types_pb2.Blob(size=41)))
                uploads.enter_context(store.room_for(types_pb2.Blob(size=40)))
                with pytest.raises(errors.ResourceExhausted, match="at most 2 arrays"):
                    uploads.enter_context(store.room_for(types_pb2.Blob()))


def definition(size):
    return pack(plan_of(ds.Dataset.range(size))).definition


@pytest.fixture(scope="module")
def busy():
    """The quota of a dispatcher that has let in 1,000 workers and 256 consumers, and their job's request."""
    core = Dispatcher(lambda: 0)
    allowed = quota.Quota(core.state)
    dataset_id = core.register_dataset(pb.RegisterDatasetRequest(dataset=definition(5)))
    job = pb.GetOrCreateJobRequest(
        dataset_id=dataset_id, processing_mode=types_pb2.DISTRIBUTED_EPOCH, job_key=pb.JobKey(name="a")
    )
    for port in range(1000):
        allowed.check_worker(worker := pb.WorkerInfo(address=f"host:{port}", executors=64))
        core.register_worker(worker)
    for _ in range(256):
        allowed.check_job(job)
        core.get_or_create_job(job)
    return allowed, job, core.get_dataset_def(dataset_id)


@pytest.mark.parametrize(
    ("limit", "value", "kind"),
    [("DATASETS", 1, "dataset"), ("DEFINITION_BYTES", 1, "dataset"), ("JOBS", 1, "job"), ("WORKERS", 1000, "worker")],
)
def test_a_full_dispatcher_refuses_only_what_is_new(busy, monkeypatch, limit, value, kind):
    allowed, job, dataset = busy
    known, new = {
        "dataset": (dataset, definition(6)),
        "job": (job, pb.GetOrCreateJobRequest(job_key=pb.JobKey(name="b"))),
        "worker": (pb.WorkerInfo(address="host:7"), pb.WorkerInfo(address="other:7")),
    }[kind]
    check = getattr(allowed, f"check_{kind}")
    check(new)
    monkeypatch.setattr(quota, f"MAX_{limit}", value)
    check(known)
    with pytest.raises(errors.ResourceExhausted, match=f"at most {value:,}"):
        check(new)


def test_a_full_dispatcher_takes_no_more_clients(busy, monkeypatch):
    monkeypatch.setattr(quota, "MAX_JOB_CLIENTS", 256)
    with pytest.raises(errors.ResourceExhausted, match="256 job clients"):
        busy[0].check_job(busy[1])
