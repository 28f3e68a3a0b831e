import pytest
from support.processes import statuses

from dataservice import errors, linux
from dataservice.rpc.connection import connect


@pytest.mark.linux
def test_a_dead_worker_whose_ports_another_has_taken_is_not_taken_for_one_on_another_host(cluster):
    endpoints = statuses(cluster)[0].endpoints
    endpoints.shm = "dataservice-of-a-dead-worker"
    with pytest.raises(errors.Unavailable, match="cannot reach the worker"):
        connect(endpoints, "shm", None)


@pytest.mark.linux
def test_a_live_worker_whose_socket_is_not_here_is_on_another_host(cluster, monkeypatch):
    endpoints = statuses(cluster)[0].endpoints
    monkeypatch.setattr(linux, "local_socket_address", lambda name: f"\0{name}-elsewhere")
    with pytest.raises(errors.FailedPrecondition, match="on another host"):
        connect(endpoints, "shm", None)
