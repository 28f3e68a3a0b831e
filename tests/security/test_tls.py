import contextlib
import http.client
import json
import shutil
import socketserver
import ssl
import threading
from types import SimpleNamespace

import psutil
import pytest
from support.certificates import make_certificate
from support.page import ask, page_port
from support.processes import Servers, run_python, statuses, wait_until

import dataservice as ds
from dataservice import errors
from dataservice.cluster import ClusterSpec, SimpleClusterResolver, TFConfigClusterResolver
from dataservice.coordination import Agent
from dataservice.rpc import tls, tokens
from dataservice.rpc.addresses import join_address, split_address
from dataservice.rpc.diagnosis import Diagnosis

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


def insist(call):
    """On a busy machine, finding the cause of a hang-up may take a second try."""

    def answered():
        with contextlib.suppress(errors.Unavailable):
            return [call()]

    wait_until(answered)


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
    for identity, fault in ((("", ""), "this process has none"), (files.foreign, "does not accept .*foreign.pem")):
        use(files.ca, identity)
        for attempt in (
            lambda: list(ds.Dataset.range(3).distribute(service.address, timeout=60)),
            lambda: insist(ds.DispatcherClient(service.address, timeout=60).initialize),
            lambda: insist(ds.WorkerClient(service.workers[0].address).get_status),
        ):
            with pytest.raises(errors.Unauthenticated, match=f"demands a certificate, and {fault}"):
                attempt()
        assert ds.WorkerClient(service.workers[1].address).get_status().executors == 1


def test_tls_does_not_replace_the_token_and_is_never_dropped(service, files, use, cluster, monkeypatch):
    use(files.ca, files.own)
    for address, fault in (
        (join_address(*split_address(service.address)), "speaks only TLS"),
        (f"grpc+tls://{cluster.address}", "does not speak TLS"),
    ):
        with pytest.raises(errors.Unauthenticated, match=fault):
            list(ds.Dataset.range(3).distribute(address, timeout=60))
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
    assert "speaks only TLS" in last_words("worker", "--dispatcher", join_address(*split_address(service.address)))


def test_a_worker_that_nobody_could_use_does_not_start(service, files, last_words):
    def flags(identity):
        return f"--dispatcher={service.address}", f"--tls-cert={identity[0]}", f"--tls-key={identity[1]}"

    assert "does not name the host 127.0.0.2" in last_words("worker", *flags(files.own), "--advertise=127.0.0.2")
    assert "would leave TLS off" in last_words("dispatcher", f"--tls-ca={files.ca}")


def test_a_certificate_is_checked_for_its_host(files, use):
    use("", files.own)
    assert [tls.names_host(host) for host in ("127.0.0.1", "127.0.0.2", "localhost")] == [True, False, False]


def test_a_proxy_whose_server_is_down_is_not_taken_for_a_refusal(files, use):
    context, shaken = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), threading.Event()
    context.load_cert_chain(*files.own)

    def hang_up(connection, *_):
        context.wrap_socket(connection, server_side=True).close()
        shaken.set()

    use(files.ca, files.own)
    with socketserver.TCPServer(("127.0.0.1", 0), hang_up) as proxy:
        (serving := threading.Thread(target=proxy.serve_forever, args=(0.01,))).start()
        try:
            address = join_address(*proxy.server_address, tls=True)
            while not shaken.is_set():
                error = Diagnosis(address, "it").explain("failed to connect: Socket closed")
                assert type(error) is errors.Unavailable
        finally:
            proxy.shutdown()
            serving.join()


def test_a_resolver_leads_to_tls(service, files, use, cluster, monkeypatch):
    use(files.ca, files.own)
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"dispatcher": [service.address.partition("://")[2]]}}))
    simple = (SimpleClusterResolver(ClusterSpec({"dispatcher": [one.address]})) for one in (service, cluster))
    for resolver in (TFConfigClusterResolver(), *simple):
        assert ds.register_dataset(resolver, ds.Dataset.range(3))


def test_the_command_takes_the_same_flags_as_a_server(service, files):
    flags = f"--tls-ca={files.ca}", f"--tls-cert={files.own[0]}", f"--tls-key={files.own[1]}"
    shown = run_python("-m", "dataservice", "status", "--dispatcher", service.address.partition("://")[2], *flags)
    assert shown.stdout.startswith(f"{service.address}: ")
