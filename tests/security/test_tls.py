import http.client
import shutil
import ssl
from types import SimpleNamespace

import psutil
import pytest
from support.certificates import make_certificate
from support.page import ask, page_port
from support.processes import Servers, statuses

import dataservice as ds
from dataservice import errors
from dataservice.coordination import Agent
from dataservice.rpc import tls, tokens
from dataservice.rpc.addresses import join_address, split_address

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="making certificates needs openssl")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority, other = make_certificate(folder, "authority"), make_certificate(folder, "other")
    own, foreign = make_certificate(folder, "own", authority), make_certificate(folder, "foreign", other)
    return SimpleNamespace(ca=authority[0], other_ca=other[0], own=own, foreign=foreign)


@pytest.fixture(scope="module")
def service(files):
    """The dispatcher and one worker demand certificates, and the other worker does not."""
    flags = "--tls-ca", files.ca, "--tls-cert", files.own[0], "--tls-key", files.own[1]
    with Servers() as servers:
        dispatcher = servers.dispatcher(*flags, "--tls-mutual")
        flags += "--dispatcher", dispatcher.address, "--executors", 1
        workers = [servers.start("worker", *flags, *more) for more in (["--tls-mutual"], [])]
        yield SimpleNamespace(address=dispatcher.address, workers=workers, page=page_port(dispatcher))


@pytest.fixture
def use(monkeypatch):
    def use(ca, identity=("", "")):
        for name, value in zip((tls.CA, tls.CERT, tls.KEY), (ca, *identity), strict=True):
            monkeypatch.setenv(name, value)

    return use


def test_elements_travel_over_tls_and_the_raw_port_is_closed(service, files, use):
    use(files.ca, files.own)
    data = ds.Dataset.range(500).filter(bool).shuffle(100).map(abs)  # executors read the first stage
    for transport in ("grpc", "auto"):
        assert list(data.distribute(service.address, transport=transport, timeout=60)) == list(data)
    with pytest.raises(errors.FailedPrecondition, match="uses TLS, and has no raw TCP port"):
        list(data.distribute(service.address, transport="tcp", timeout=60))
    assert {status.address for status in statuses(service)} == {worker.address for worker in service.workers}
    for worker in service.workers:
        assert worker.address.startswith("grpc+tls://")
        ports = [one.laddr.port for one in psutil.Process(worker.pid).net_connections() if one.status == "LISTEN"]
        assert ports == [split_address(worker.address)[1]]
    Agent(service.address, "group", task=0, num_tasks=1).shutdown()
    with ds.DispatcherClient(join_address(*split_address(service.address)), "grpc+tls", timeout=60) as client:
        assert len(client.get_workers()) == 2


def test_the_page_speaks_only_tls_and_wants_a_certificate_and_the_token(service, files):
    context, token = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), tokens.personal().reveal()
    context.load_verify_locations(files.ca)
    for lacking in (None, context):
        with pytest.raises((OSError, http.client.HTTPException)):
            ask(service.page, "/live", token, context=lacking)
    context.load_cert_chain(*files.own)
    assert [ask(service.page, "/live", shown, context=context).status for shown in (None, token)] == [401, 200]
    welcome = ask(service.page, "/", method="POST", body=f"token={token}", context=context)
    assert welcome.headers["Set-Cookie"].endswith("; Secure")


def test_only_mutual_tls_needs_the_clients_certificate(service, files, use):
    for identity in (("", ""), files.foreign):
        use(files.ca, identity)
        for attempt in (lambda: statuses(service), ds.WorkerClient(service.workers[0].address).get_status):
            with pytest.raises(errors.Unavailable):
                attempt()
        assert ds.WorkerClient(service.workers[1].address).get_status().executors == 1


def test_tls_does_not_replace_the_token_and_is_never_dropped(service, files, use, cluster, monkeypatch):
    use(files.ca, files.own)
    with pytest.raises(errors.Unavailable):
        ds.DispatcherClient(join_address(*split_address(service.address)), timeout=60).get_workers()
    with pytest.raises((errors.Unauthenticated, errors.Unavailable)):
        ds.DispatcherClient(cluster.address, "grpc+tls", timeout=60).get_workers()
    monkeypatch.setenv("DATASERVICE_TOKEN", "not-the-token-of-this-service")
    with pytest.raises(errors.Unauthenticated, match="does not accept the token"):
        statuses(service)


def test_a_certificate_of_another_authority_or_host_is_an_error_at_once(service, files, use):
    for ca, address in (
        (files.other_ca, service.address),
        (files.ca, service.address.replace("127.0.0.1", "[::ffff:127.0.0.1]")),
    ):
        use(ca, files.own)
        with pytest.raises(errors.Unauthenticated, match=r"the certificate of the dispatcher .* is not accepted"):
            list(ds.Dataset.range(3).distribute(address, timeout=60))


def test_wrong_files_are_named(files, use, monkeypatch):
    for ca, identity, fault in (
        (files.ca, (files.own[0], ""), "give --tls-key"),
        (files.ca, (files.own[0], files.foreign[1]), "foreign.key' must be a certificate and its own key"),
        (files.own[1], files.own, "own.key' holds no certificate"),
        (files.ca, (files.own[0], "/nowhere"), "DATASERVICE_TLS_KEY: cannot read '/nowhere'"),
        (files.ca, (files.own[0], "-----BEGIN PRIVATE KEY"), "cannot read its value, which must be a path"),
    ):
        use(ca, identity)
        with pytest.raises(errors.InvalidArgument, match=fault):
            ds.DispatcherClient("grpc+tls://127.0.0.1:1")
    use("", files.own)
    monkeypatch.setenv(tls.MUTUAL, "1")
    with pytest.raises(errors.InvalidArgument, match="mutual TLS needs --tls-ca"):
        tls.server_credentials()


def test_a_worker_without_tls_will_not_serve_a_dispatcher_with_it(service, last_words):
    assert "needs --tls-cert" in last_words("worker", "--dispatcher", service.address)
