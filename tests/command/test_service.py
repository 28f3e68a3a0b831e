"""status, cancel, drain and shutdown, on real servers."""

import contextlib
import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.page import ask, page_port
from support.processes import Servers, free_port, run_python, wait_until

import dataservice as ds
from dataservice.rpc import tokens

pytestmark = pytest.mark.long

COMMAND = [sys.executable, "-m", "dataservice"]
ENDLESS = ds.Dataset.range(1000).repeat().batch(100)
HOSTILE = "run\x1b[2J\x9b\u202e\n1"


def start(servers, *arguments, stdout=subprocess.PIPE, **options):
    process = servers.enter_context(subprocess.Popen([*COMMAND, *arguments], stdout=stdout, text=True, **options))
    servers.callback(process.kill)
    return process


def start_server(servers, *arguments):
    process = start(servers, *arguments)
    process.address = process.stdout.readline().split()[-1]
    process.flag = f"--dispatcher={process.address}"
    return process


@pytest.fixture(scope="module")
def service():
    with Servers() as servers:
        dispatcher = start_server(servers, "dispatcher", "--port=0")
        dispatcher.worker = start_server(servers, "worker", dispatcher.flag, "--executors=1")
        yield dispatcher


def jobs_of(command, service):
    return json.loads(command("status", service.flag, "--json").out)["jobs"]


def test_status_and_the_metrics_follow_a_job(command, service):
    name = 'a "quoted" \\ name'

    def metrics():
        text = ask(page_port(service), "/metrics", tokens.personal().reveal()).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {one.name: one.value for one in samples if one.labels.get("job_name") == name}

    dataset = ds.Dataset.range(40).batch(4)
    with dataset.distribute(service.address, job_name=name, num_consumers=1, consumer_index=0) as loader:
        batches = iter(loader)
        assert len(list(itertools.islice(batches, 3))) == 3
        wait_until(
            lambda: metrics().get("dataservice_job_position") == metrics().get("dataservice_job_elements_total") == 3
        )
        (job,) = (job for job in jobs_of(command, service) if job["name"] == name)
        assert (job["elements"], job["length"], job["workers"]) == (3, 10, 1)
        shown = command("status", service.flag).out
    assert re.search(rf"^{job['id']} +{re.escape(name)} +0 +3/10 .* range\(40\) -> batch\(4\)$", shown, re.MULTILINE)
    assert f"{service.worker.address}  serving" in shown


@pytest.mark.parametrize(
    "options", [{}, {"job_name": "claimed"}, {"job_name": "rounds", "num_consumers": 1, "consumer_index": 0}]
)
def test_a_cancelled_job_raises_in_its_loop_and_stays_away(command, service, options):
    def being_read():
        return {job["id"] for job in jobs_of(command, service) if job["elements"]}

    earlier = being_read()
    with ThreadPoolExecutor(1) as threads, ENDLESS.distribute(service.address, **options) as loader:
        next(batches := iter(loader))
        reading = threads.submit(sum, (1 for _ in batches))
        (job_id,) = wait_until(lambda: being_read() - earlier)
        assert command("cancel", service.flag, options.get("job_name", job_id)).out == f"cancelled job {job_id}\n"
        with pytest.raises(ds.errors.Cancelled, match="cancelled on the dispatcher"):
            reading.result(60)
        with pytest.raises(ds.errors.Cancelled, match="cancelled on the dispatcher"):
            next(iter(loader))
        assert being_read() <= earlier


def test_a_name_stays_text_and_must_fit_exactly_one(command, service):
    with ds.DispatcherClient(service.address, timeout=60) as client:
        dataset_id = client.register_dataset(ENDLESS)
        held = [client.get_or_create_job(dataset_id, "distributed_epoch", (HOSTILE, index)) for index in range(2)]
        assert command("status", service.flag).out.count(r"run\x1b[2J\x9b\u202e\n1") == 2
        refusal = command("cancel", service.flag, HOSTILE)
        assert refusal.status == 1
        assert all(str(client.get_tasks(one).job_id) in refusal.err for one in held)
        for one in held:
            client.release_job_client(one)
    for name, noun in (("cancel", "job"), ("drain", "worker")):
        for given in ("", HOSTILE):
            refusal = command(name, service.flag, given)
            assert (refusal.status, f"there is no {noun}" in refusal.err) == (1, True)


def test_a_drained_worker_ends_in_mid_epoch_and_shutdown_ends_the_rest(command, servers):
    dispatcher = start_server(servers, "dispatcher", "--port=0")
    first, second = servers.worker(dispatcher), servers.worker(dispatcher)
    wait_until(lambda: "2 workers" in command("status", dispatcher.flag).out)
    assert "fits 2 workers" in command("drain", dispatcher.flag, "localhost").err
    with ThreadPoolExecutor(1) as threads, ENDLESS.distribute(dispatcher.address) as loader:
        pairs = zip(loader, ENDLESS, strict=True)

        def read_while(condition):
            while condition():
                ours, theirs = next(pairs)
                assert (ours == theirs).all()

        next(pairs)
        reading = threads.submit(read_while, lambda: first.poll() is None)
        assert command("drain", dispatcher.flag, first.address, "--timeout=90").out.endswith("it has left\n")
        reading.result(60)
        read_while(iter([*[True] * 50, False]).__next__)
        assert command("shutdown", dispatcher.flag, "--timeout=90").status == 0
        with pytest.raises(ds.errors.Cancelled):
            read_while(lambda: True)
    assert [process.wait(60) for process in (first, second, dispatcher)] == [0, 0, 0]


def test_watching_ends_quietly_on_a_closed_pipe_and_on_ctrl_c(service, servers):
    piped = start(servers, "status", service.flag, "--watch", "--json", stderr=subprocess.PIPE)
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        options = {"stdout": terminal, "stderr": subprocess.PIPE, "env": {**os.environ, "TERM": "xterm"}}
        with contextlib.ExitStack() as stack:  # a child inherits an ignored signal, as under `pytest &`
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
            shown, seen = start(servers, "status", service.flag, "--watch", **options), b""
        assert json.loads(piped.stdout.readline())["address"] == service.address
        piped.stdout.close()
        while seen.count(b"\x1b[H") < 2:
            seen += screen.read(4096)
        shown.send_signal(signal.SIGINT)
        assert (shown.stderr.read(), shown.wait()) == ("", 130)
    assert (piped.stderr.read(), piped.wait()) == ("", 141)


def test_a_wrong_token_is_an_error_that_does_not_show_it(command, service, tmp_path, monkeypatch):
    secret = "not-the-token-of-this-service"
    (tmp_path / "wrong").write_text(secret)
    monkeypatch.setenv(tokens.FILE_VARIABLE, "replaced by the flag")
    for flag, status, words in (
        (f"--token-file={tmp_path / 'wrong'}", 1, "does not accept the token"),
        (f"--token-file={tmp_path / 'absent'}", 1, "cannot read a token"),
        (f"--token={secret}", 2, "use --token-file"),
    ):
        refusal = command("shutdown", service.flag, flag)
        assert (refusal.status, words in refusal.err, secret in refusal.err) == (status, True, False), refusal.err


def test_a_resolver_finds_the_dispatcher(command, service, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"dispatcher": [service.address]}}))
    assert command("status", "--dispatcher=tf-config").out.startswith(f"{service.address}: ")


def test_a_wrong_address_is_explained(command, service):
    port = free_port()
    for arguments, status, words in (
        (["status", f"--dispatcher=127.0.0.1:{port}"], 1, f"the dispatcher at 127.0.0.1:{port}: Connection refused"),
        (["status", f"--dispatcher={service.worker.address}"], 1, "is not a dispatcher"),
        (["status", "--dispatcher=localhost"], 2, "is not an address or a resolver"),
        (["worker", "--advertise=localhost:5051"], 2, "dataservice worker: error: argument --advertise"),
    ):
        refusal = command(*arguments)
        assert (refusal.status, words in refusal.err) == (status, True), refusal.err
    wait_until(lambda: "serves web pages" in command("status", f"--dispatcher=127.0.0.1:{page_port(service)}").err)


def test_help_names_every_command_and_loads_nothing_heavy(command):
    shown = run_python("-X", "importtime", *COMMAND[1:], "--help")
    assert "grpc" not in shown.stderr
    assert "numpy" not in shown.stderr
    for name in ("dispatcher", "worker", "status", "cancel", "drain", "shutdown", "profile", "snapshot"):
        assert f"\n  {name} " in shown.stdout
        assert "--token-file" in command(name, "--help").out
    assert command("stats").status == 2
