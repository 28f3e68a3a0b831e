import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import Gate, free_port, statuses, wait_until

import dataservice as ds
from dataservice import Dataset, ProcessingMode, errors
from dataservice._native.link import Link
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.rpc import checksums
from dataservice.rpc.acceptor import send_handshake
from dataservice.rpc.addresses import split_address

SQUARES = Dataset.range(100).map(lambda x: x * x)


@pytest.fixture
def dispatcher(cluster):
    with ds.DispatcherClient(cluster.address, "grpc") as client:
        yield client


@pytest.fixture
def start(dispatcher, transport):
    """Starts a job on the one worker. Gives its client id, its task's id and a client of the worker."""
    started = []

    def start(dataset, **options):
        job = dispatcher.get_or_create_job(dispatcher.register_dataset(dataset), "distributed_epoch", **options)
        (task,) = dispatcher.get_tasks(job).tasks
        started.append((job, ds.WorkerClient(task.worker_address, "grpc", transport=transport, compression="lz4")))
        return job, task.task_id, started[-1][1]

    yield start
    for job, worker in started:
        worker.close()
        dispatcher.release_job_client(job)


def drain(worker, task_id, epoch=0):
    elements = []
    while not (result := worker.get_element(task_id, epoch=epoch, timeout=60)).end_of_sequence:
        elements += result.elements
    return elements


def test_processing_modes_parse_and_print():
    assert [str(mode) for mode in ProcessingMode] == ["distributed_epoch", "parallel_epochs"]
    assert all(ProcessingMode.parse(str(mode)) is ProcessingMode.parse(mode) is mode for mode in ProcessingMode)
    for wrong in (None, "", 0, "one_epoch", 7, True):
        with pytest.raises(errors.InvalidArgument, match="distributed_epoch and parallel_epochs"):
            ProcessingMode.parse(wrong)


@pytest.mark.parametrize("dataset", [SQUARES.shuffle(), SQUARES.filter(bool).shuffle(9).map(str), Dataset.range(0)])
def test_a_task_gives_its_epochs_and_then_the_job_is_finished(dispatcher, start, dataset):
    job, task_id, worker = start(dataset)
    assert not dispatcher.get_tasks(job).job_finished
    assert drain(worker, task_id) == list(dataset)
    assert worker.get_element(task_id).end_of_sequence
    wait_until(lambda: dispatcher.get_tasks(job).job_finished)
    assert dispatcher.get_tasks(job).tasks[0].elements_computed >= len(list(dataset))
    assert not dispatcher.get_tasks(job, epoch=1).job_finished
    assert drain(worker, task_id, 1) == list(dataset.with_options(epoch=1))


def test_threads_that_share_a_client_get_each_element_once_over_one_connection(start):
    _, task_id, worker = start(Dataset.range(3000))
    with ThreadPoolExecutor(8) as threads:
        parts = list(threads.map(lambda _: drain(worker, task_id), range(8)))
    assert sorted(element for part in parts for element in part) == list(range(3000))
    descriptors = psutil.Process().num_fds()
    worker.initialize()
    worker.get_element(task_id, split=0)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("dataset", [SQUARES, SQUARES.resplit(32).map(abs)])
def test_reads_by_address_and_by_round_can_be_repeated(start, dataset):
    _, task_id, worker = start(dataset, num_consumers=3)
    for _ in range(2):
        result = worker.get_element(task_id, split=2, start=1, stop=3)
        assert (result.elements, result.split, result.source_indices) == ([65**2, 66**2], 2, (65, 66))
        assert worker.get_element(task_id, consumer_index=2, round_index=20).elements == [62**2]
        assert [len(worker.get_element(task_id, split=split).elements) for split in range(7)] == [
            32,
            32,
            32,
            4,
            0,
            0,
            0,
        ]
    assert worker.get_element(task_id, split=4).end_of_sequence
    assert worker.get_element(task_id, consumer_index=1, round_index=33).end_of_sequence
    with pytest.raises(errors.InvalidArgument, match="num_consumers=3"):
        worker.get_element(task_id, consumer_index=3, round_index=0)


def test_an_error_is_raised_after_the_elements_before_it(start):
    _, task_id, worker = start(Dataset.range(9).map(lambda x: x if x < 5 else 1 / 0))
    assert (
        worker.get_element(task_id).elements == worker.get_element(task_id, split=0, stop=5).elements == [0, 1, 2, 3, 4]
    )
    for address in ({}, {"split": 0}):
        with pytest.raises(ZeroDivisionError, match="sample 5"):
            worker.get_element(task_id, **address)


def test_a_call_that_times_out_loses_no_elements(start, tmp_path):
    gate = Gate(tmp_path)
    _, task_id, worker = start(Dataset.range(40).map(lambda x: gate.wait() or x))
    with pytest.raises(errors.DeadlineExceeded):
        worker.get_element(task_id, timeout=0.2)
    gate.open()
    assert drain(worker, task_id) == list(range(40))


def test_try_cancel_ends_outstanding_calls_and_fails_later_ones(start, tmp_path):
    gate = Gate(tmp_path)
    _, task_id, worker = start(Dataset.range(99).map(lambda x: gate.wait()))
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(worker.get_element, task_id) for _ in range(3)]
        gate.wait_for_arrival()
        worker.try_cancel()
        assert [type(call.exception(10)) for call in calls] == [errors.Cancelled] * 3
    gate.open()
    for call in (worker.initialize, worker.get_status, lambda: worker.get_element(task_id)):
        with pytest.raises(errors.Cancelled):
            call()


def test_try_cancel_ends_calls_to_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(3) as threads:
        worker = ds.WorkerClient(f"127.0.0.1:{silent.getsockname()[1]}")
        calls = [threads.submit(call) for call in (worker.initialize, worker.get_status, lambda: worker.get_element(1))]
        with silent.accept()[0]:
            worker.try_cancel()
            assert [type(call.exception(5)) for call in calls] == [errors.Cancelled] * 3


def test_unknown_things_are_not_found(dispatcher, start):
    worker = start(SQUARES)[2]
    for call, name in (
        (lambda: dispatcher.get_dataset_def("x"), "dataset 'x'"),
        (lambda: dispatcher.get_or_create_job("x", "parallel_epochs"), "dataset 'x'"),
        (lambda: dispatcher.get_tasks(5), "job client 5"),
        (lambda: dispatcher.release_job_client(5), "job client 5"),
        (lambda: dispatcher.get_split(5), "job 5"),
        (lambda: dispatcher.worker_update(5, splits_computed=1, elements_computed=1), "task 5"),
        (lambda: worker.get_element(5), "task 5"),
    ):
        with pytest.raises(errors.NotFound, match=f"has no {name}"):
            call()


def test_a_job_key_names_one_job_while_it_has_a_client(dispatcher):
    dataset_id = dispatcher.register_dataset(SQUARES)
    clients = [dispatcher.get_or_create_job(dataset_id, "distributed_epoch", key) for key in ("a", ("a", 0), ("a", 1))]
    jobs = [dispatcher.get_tasks(client).job_id for client in clients]
    assert jobs[0] == jobs[1] != jobs[2]
    with pytest.raises(errors.InvalidArgument, match="processing mode distributed_epoch, not parallel_epochs"):
        dispatcher.get_or_create_job(dataset_id, "parallel_epochs", "a")
    with pytest.raises(errors.InvalidArgument, match="number of consumers unset, not 2"):
        dispatcher.get_or_create_job(dataset_id, "distributed_epoch", "a", 2)
    for client in clients:
        dispatcher.release_job_client(client)
    dispatcher.release_job_client(dispatcher.get_or_create_job(dataset_id, "parallel_epochs", "a"))


def test_a_hand_driven_worker_registers_leases_and_reports(servers):
    with ds.DispatcherClient(servers.dispatcher().address) as dispatcher:
        dispatcher.initialize()
        dataset_id = dispatcher.register_dataset(SQUARES)
        assert "Range" in dispatcher.get_dataset_def(dataset_id).outline
        job = dispatcher.get_or_create_job(dataset_id, ProcessingMode.DISTRIBUTED_EPOCH)
        (task,) = dispatcher.worker_heartbeat("127.0.0.1:9").new_tasks
        assert [worker.address for worker in dispatcher.get_workers()] == ["127.0.0.1:9"]
        answers = [dispatcher.get_split(task.job_id, max_splits=3) for _ in range(3)]
        assert [[(lease.first_split, lease.splits) for lease in one.leases] for one in answers] == [
            [(0, 3)],
            [(3, 1)],
            [],
        ]
        assert [one.end_of_splits for one in answers] == [False, True, True]
        assert dispatcher.get_split(task.job_id, epoch=1).leases[0].first_split == 0
        dispatcher.worker_update(task.task_id, splits_computed=4, elements_computed=100)
        assert dispatcher.get_tasks(job).tasks[0].elements_computed == 100
        dispatcher.release_job_client(job)
        news = dispatcher.worker_heartbeat("127.0.0.1:9", [task.task_id])
        assert (list(news.new_tasks), list(news.tasks_to_delete)) == ([], [task.task_id])


def test_a_client_connects_on_first_use_and_says_whom_it_cannot_reach(cluster):
    address = f"127.0.0.1:{free_port()}"
    dispatcher, worker = ds.DispatcherClient(address, timeout=0.3), ds.WorkerClient(address)
    for call in (dispatcher.get_workers, dispatcher.initialize, worker.initialize, worker.get_status):
        with pytest.raises(errors.Unavailable, match=address):
            call()
    with pytest.raises(errors.FailedPrecondition, match="is not a worker"):
        ds.WorkerClient(cluster.address).get_status()
    with pytest.raises(errors.InvalidArgument, match="protocol must be one of 'grpc'"):
        ds.DispatcherClient(address, "http")


def plain_metadata(cluster, version):
    return [("dataservice-version", version), ("authorization", f"Bearer {cluster._token.reveal()}")]


def test_a_peer_of_another_version_or_none_is_refused_and_the_servers_go_on(cluster):
    channel = grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)])
    with channel, pytest.raises(grpc.RpcError, match="version 99"):
        channel.unary_unary("/dataservice.v1.Dispatcher/GetWorkers")(b"", metadata=plain_metadata(cluster, "99"))
    (worker,) = statuses(cluster)
    data_port = split_address(worker.endpoints.tcp)
    connection = socket.create_connection(data_port)
    send_handshake(connection, worker.address, worker.address)
    link = Link(connection)
    link.send(GetElementRequest(hello=GetElementRequest.Hello(version=99)).SerializeToString())
    assert "version 99" in GetElementResponse.FromString(link.receive()[0]).error.message
    with socket.create_connection(data_port, 30) as stranger:
        stranger.sendall(b"GET /index.html HTTP/1.0")
        assert stranger.recv(1) == b""
    assert list(SQUARES.distribute(cluster, transport="tcp")) == list(SQUARES)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_client_of_an_earlier_release_is_told_to_upgrade(cluster, version):
    with grpc.insecure_channel(cluster.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/dataservice.v1.Dispatcher/GetWorkers")
        with pytest.raises(grpc.RpcError, match=f"version {version} of the protocol.*Install the same"):
            call(checksums.with_checksum(b""), metadata=plain_metadata(cluster, version), timeout=30)


@given(st.binary(max_size=40), st.data())
def test_any_flipped_bit_of_a_sealed_message_is_noticed(body, data):
    message = bytearray(checksums.with_checksum(body))
    assert checksums.without_checksum(bytes(message), required=True) == body
    bit = data.draw(st.integers(0, 8 * len(message) - 1))
    message[bit // 8] ^= 1 << bit % 8
    with pytest.raises(errors.DataLoss):
        checksums.without_checksum(bytes(message), required=True)
