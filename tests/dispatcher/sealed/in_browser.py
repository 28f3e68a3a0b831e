"""The live page in Chromium. The cases share one browser and one service, and run in this order.

Whatever takes seconds to show is begun by the fixtures, so those waits overlap. The sleeps are the planted work.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.browser import Browser
from support.isolation import check_sealed
from support.processes import Gate, Servers, wait_until

import dataservice as ds
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.rpc.channel import Channel

ADDRESS = "127.0.0.1:5050"
PAGE = "http://127.0.0.1:5080/"
TOKEN = "a token & more=+% to quote"
MARKUP = "<img src=x onerror=window.ran=1></script>"
PATIENT = "--worker-timeout", "999", "--client-timeout", "999"
SECRET = "a-password-of-the-program"

POLL_OFTEN = "{ const later = setTimeout; setTimeout = (call, ms) => later(call, ms / 5); }"  # to save time

SUSPENDED = f"""
import sys, time
import dataservice as ds
with ds.Dataset.range(10**9).batch(8).distribute("{ADDRESS}") as loader:
    for step, _ in enumerate(loader):
        if not step:
            print("reading", flush=True)
        time.sleep(0.05)
        if "since the program was suspended" in (verdict := loader.stats()["verdict"]):
            break
print(verdict)
"""


def start_dispatcher(servers, log):
    command = [sys.executable, "-m", "dataservice.dispatcher", *PATIENT]
    process = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log))
    servers.callback(process.kill)
    process.stdout.readline()
    return process


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    check_sealed()
    os.environ["DATASERVICE_TOKEN"] = TOKEN
    log = tmp_path_factory.mktemp("service") / "log"
    with Servers() as servers, log.open("a") as file:
        yield SimpleNamespace(servers=servers, dispatcher=start_dispatcher(servers, file), log=log, log_file=file)


@pytest.fixture(scope="module")
def browser(service, tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        browser.resize(1200, 1600)
        browser.call("Page.enable")
        browser.call("Page.addScriptToEvaluateOnNewDocument", source=POLL_OFTEN)
        browser.call("Page.navigate", url=PAGE)
        yield browser


@pytest.fixture(scope="module")
def running(service, tmp_path_factory):
    """A worker, a job that is starved, one that is stuck, and a program that is suspended."""
    gate = Gate(tmp_path_factory.mktemp("gate"))
    stop = threading.Event()

    def decode(index):
        time.sleep(0.005)
        return index

    def hang(index):
        if index == 7:
            gate.wait()
        return index

    def train(loader):
        for _ in itertools.takewhile(lambda _: not stop.is_set(), loader):
            time.sleep(0.004)

    def named(dataset, name):
        return stack.enter_context(dataset.distribute(ADDRESS, job_name=name, num_consumers=1, consumer_index=0))

    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        service.servers.worker(ADDRESS, executors=2)
        program = stack.enter_context(subprocess.Popen([sys.executable, "-c", SUSPENDED], **pipes))
        stack.callback(program.kill)
        starved = named(ds.Dataset.range(10**6).map(decode).batch(8), "starved")
        stuck = named(ds.Dataset.range(9).map(hang), "hanging")
        threads.submit(train, starved)
        threads.submit(list, stuck)
        stack.callback(stop.set)
        assert program.stdout.readline() == "reading\n", program.stderr.read()
        program.send_signal(signal.SIGSTOP)
        yield SimpleNamespace(starved=starved, stuck=stuck, gate=gate, program=program, at=time.monotonic())


def row(browser, table, *texts):
    """Waits for a row of the table that, with its notes, has all the texts. Returns its text."""
    return browser.wait_for(f"""
        [...document.querySelectorAll("#{table} tbody tr:not(.note)")]
            .map((row) => row.innerText + (row.nextSibling?.className === "note" ? row.nextSibling.innerText : ""))
            .find((text) => {json.dumps(texts)}.every((part) => text.includes(part)))
    """)


def marks(browser, words):
    """On how many plots an event with these words is marked."""
    plots = "[...document.querySelectorAll('svg')]"
    return browser.evaluate(f"{plots}.filter((svg) => svg.textContent.includes({json.dumps(words)})).length")


def status(*flags):
    command = [sys.executable, "-m", "dataservice", "status", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_signing_in_takes_the_token_and_leaves_it_nowhere(browser):
    browser.wait_for_text("The service's token")
    assert "restarted" not in browser.evaluate("document.body.innerText")
    browser.sign_in("a guess")
    browser.wait_for_text("That is not this service's token")
    browser.sign_in(TOKEN)
    browser.wait_for_text(f"Start one with dataservice worker --dispatcher {ADDRESS}")
    assert browser.evaluate("[location.href, document.cookie]") == [PAGE, ""]


def test_each_figure_says_what_it_counts_and_over_how_long(browser, running):
    for card, span in (("throughput", 6), ("wait", 6), ("busy", 20), ("jobs", 6), ("workers", 20)):
        assert f"over the last {span} s" in browser.evaluate(f"document.querySelector('#{card} > small').innerText")


def test_a_named_job_shows_what_its_clients_have_read_together(browser, running):
    dataset = ds.Dataset.range(200).map(abs).with_options(split_size=10)
    with dataset.distribute(ADDRESS, job_name="shared") as one, dataset.distribute(ADDRESS, job_name="shared") as other:
        shares = list(itertools.zip_longest(one, other))
        assert 0 < sum(first is not None for first, _ in shares) < 200
    row(browser, "ended", "shared", "Epoch 0 · 200 of 200 · complete", "Finished")


def test_a_failed_job_stays_with_its_error_as_text_and_without_secrets(browser, service, running, monkeypatch):
    monkeypatch.setenv("STORE_PASSWORD", SECRET)

    markup = MARKUP  # the text of a module's variable would count as a secret

    def refuse(index):
        raise ValueError(f"{markup} \x1b[2J\nforged {SECRET} https://store/a?Signature=abcdef")

    loader = ds.Dataset.range(9).map(refuse).distribute(ADDRESS, job_name="failing")
    with loader, pytest.raises(ValueError, match=SECRET):
        list(loader)
    shown = row(browser, "ended", "failing", "Failed", f"ValueError: {MARKUP}", "in map(refuse), at sample 0")
    assert marks(browser, "failed") == 3
    for text in (shown, logged := service.log.read_text(), printed := status()):
        assert "forged *** https://store/a?***" in text
    for text in (logged, printed):
        assert r"\x1b[2J" in text
        assert "\x1b" not in text
        assert "\nforged" not in text


def test_a_crash_is_an_event_with_its_job_sample_and_stack(browser, running, tmp_path):
    def crash_once(index):
        if index == 3 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.kill(os.getpid(), signal.SIGSEGV)
        return index

    with ds.Dataset.range(9).map(crash_once).distribute(ADDRESS, job_name="fragile") as loader:
        assert list(loader) == list(range(9))
    row(browser, "events", "SIGSEGV", "at sample 3", "fragile", "in crash_once")
    assert marks(browser, "SIGSEGV") == 3


def test_a_starved_job_shows_its_steps_and_the_remedy(browser, running):
    shown = row(browser, "jobs", "starved", "would suffice", "Executors' time, last")
    assert shown.split(":")[-1].split()[0] == "map(decode)", "the costliest step comes first"


def test_a_stuck_executor_is_busy_and_shows_its_job_sample_and_stack(browser, running):
    row(browser, "stuck", "hanging", "at sample 7", "in hang")
    row(browser, "jobs", "hanging", "A sample is stuck or slow", "at sample 7")
    row(browser, "workers", "stuck", "100%")
    printed = status()
    assert all(words in printed for words in ("STUCK JOB", "at sample 7", "in hang", "map(decode)"))
    running.gate.open()


def test_a_program_that_was_suspended_does_not_blame_the_dispatcher(running):
    wait_until(lambda: time.monotonic() - running.at > 6)  # beyond the deadline of its call
    running.program.send_signal(signal.SIGCONT)
    verdict, warnings = running.program.communicate(timeout=60)
    assert "since the program was suspended" in verdict
    assert warnings == ""


def test_the_figures_go_on_while_text_is_selected_and_the_selection_stays(browser, running):
    cell = "document.querySelector('#jobs tbody td:nth-child(2)')"
    browser.evaluate(f"getSelection().selectAllChildren({cell}.querySelector('small'))")
    selected = browser.evaluate("getSelection().toString()")
    before = browser.evaluate(f"{cell}.innerText")
    browser.wait_for(f"{cell}.innerText !== {json.dumps(before)}")
    assert selected.startswith("id ")
    assert browser.evaluate("getSelection().toString()") == selected


def test_parallel_epochs_count_each_copy_and_a_drained_worker_is_told_from_a_lost_one(browser, service, running):
    running.stuck.close()
    drained, killed = (service.servers.worker(ADDRESS) for _ in range(2))
    with ds.WorkerClient(killed.address) as worker:
        wait_until(lambda: worker.get_status().tasks)  # by then, it holds a heartbeat open
    killed.kill()
    row(browser, "events", f"Worker {killed.address} was lost")
    with ds.Dataset.range(50).distribute(ADDRESS, processing_mode="parallel_epochs") as loader:
        assert len(list(loader)) == 100
    drained.terminate()
    row(browser, "ended", "range(50)", "100 of 100")
    for words in (f"{drained.address} joined", f"{drained.address} drained and left", f"{killed.address} was lost"):
        row(browser, "events", words)
        assert marks(browser, words) == 3
        assert words in service.log.read_text()


def test_a_restart_is_explained_and_stats_do_not_blame_idle_executors(browser, service, running):
    service.dispatcher.kill()
    service.dispatcher.wait()
    browser.wait_for_text("The dispatcher does not answer. These figures are from")
    wait_until(lambda: running.starved.stats()["bottleneck"] == "dispatcher")
    start_dispatcher(service.servers, service.log_file)
    browser.wait_for_text("The dispatcher has restarted since you signed in")
    browser.sign_in(TOKEN)
    row(browser, "events", "The dispatcher restarted")
    wait_until(lambda: "of the workers' time" in running.starved.stats()["verdict"], 60)
    assert running.starved.stats()["verdict"].endswith("since the dispatcher's outage.")


def test_names_stay_text_and_a_cut_one_shows_that_on_a_narrow_screen(browser, running):
    running.starved.close()
    browser.resize(360, 700)
    with contextlib.closing(Channel("Dispatcher", ADDRESS)) as channel, ds.DispatcherClient(ADDRESS) as client:
        dataset_id = client.register_dataset(ds.Dataset.range(2000))
        job_client = client.get_or_create_job(dataset_id, "distributed_epoch", MARKUP * 15)
        usage = pb.Usage(elements=500, running_seconds=5, waited_seconds=1, epoch=3, position=500)
        channel.call("GetTasks", pb.GetTasksRequest(job_client_id=job_client, usage=usage), pb.GetTasksResponse, 60)
        gpu = pb.GpuUse(name="GPU:0", uuid="GPU-1", model=MARKUP, granted=True)
        load = pb.WorkerLoad(gpus=[gpu], stuck=[pb.StuckExecutor(place=MARKUP, stack=MARKUP)], stuck_count=1)
        beat = pb.WorkerHeartbeatRequest(worker=pb.WorkerInfo(address=MARKUP, executors=6), load=load)
        channel.call("WorkerHeartbeat", beat, pb.WorkerHeartbeatResponse, 60)
    row(browser, "jobs", MARKUP * 3, "…", "Epoch 3 · 500 of 2,000")
    row(browser, "gpus", f"GPU:0 · {MARKUP}")
    row(browser, "stuck", MARKUP)
    name = "document.querySelector('#jobs b[title^=\"<img\"]')"
    assert browser.evaluate(f"getComputedStyle({name}).webkitLineClamp") == "2"
    assert browser.evaluate(f"{name}.closest('tr').querySelector('.bar div').style.width") == "25%"
    assert browser.evaluate("[document.images.length, 'ran' in window]") == [0, False]
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    browser.wait_for("document.querySelector('#throughput .curve')?.getBBox().height > 10")


def test_the_page_has_loaded_nothing_else_and_broken_no_rule(browser):
    events = [(event["method"], event["params"]) for event in browser.events if "method" in event]
    urls = {one["request"]["url"] for kind, one in events if kind == "Network.requestWillBeSent"}
    assert urls - {"data:,"} == {PAGE, f"{PAGE}live"}
    complaints = [one for kind, one in events if kind == "Runtime.exceptionThrown"]
    complaints += [one for kind, one in events if kind == "Log.entryAdded" and one["entry"]["source"] == "security"]
    assert not complaints
