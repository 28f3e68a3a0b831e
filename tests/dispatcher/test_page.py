"""The live page in a real browser, and the port that it takes. Both run where only loopback exists."""

from pathlib import Path

import pytest
from support.browser import CHROMIUM
from support.isolation import run_offline

SCRIPT = """
    import os, sys
    sys.path.insert(0, TESTS)
    os.environ["DATASERVICE_TOKEN"] = token = "a token & more=+% to quote"

    import dataservice as ds
    from dataservice._protos import dispatcher_pb2 as pb
    from dataservice.rpc.channel import Channel
    from support.browser import Browser
    from support.page import page_ports
    from support.processes import Servers

    markup = "<img src=x onerror=window.ran=1></script>"
    patient = "--worker-timeout", 999, "--client-timeout", 999
    client = ds.DispatcherClient("127.0.0.1:5050", timeout=60)
    with Servers() as servers, Browser("profile") as browser, client:
        dispatcher = servers.start("dispatcher", *patient)
        assert page_ports(dispatcher) == {5080}
        browser.resize(360, 700)
        browser.call("Page.navigate", url="http://127.0.0.1:5080/")
        browser.sign_in("a guess")
        browser.wait_for_text("That is not this service's token")
        browser.sign_in(token)
        browser.wait_for_text("Start one with dataservice worker --dispatcher 127.0.0.1:5050")
        assert browser.evaluate("[location.href, document.cookie]") == ["http://127.0.0.1:5080/", ""]

        channel = Channel("Dispatcher", dispatcher.address)
        dataset_id = client.register_dataset(ds.Dataset.range(2000))
        job_client = client.get_or_create_job(dataset_id, "distributed_epoch", markup * 3)
        usage = pb.Usage(elements=500, running_seconds=5, waited_seconds=1, epoch=3, position=500)
        channel.call("GetTasks", pb.GetTasksRequest(job_client_id=job_client, usage=usage), pb.GetTasksResponse, 60)
        load = pb.WorkerLoad(gpus=[pb.GpuUse(name="GPU:0", uuid="GPU-1", model=markup, granted=True)])
        beat = pb.WorkerHeartbeatRequest(worker=pb.WorkerInfo(address=markup, executors=6), load=load)
        channel.call("WorkerHeartbeat", beat, pb.WorkerHeartbeatResponse, 60)
        for text in (markup * 3, "Epoch 3 · 500 of 2,000", f"GPU:0 · {markup}", "1 of 1 granted", "of 6 executors"):
            browser.wait_for_text(text)
        assert browser.evaluate("[document.images.length, 'ran' in window]") == [0, False]
        assert browser.evaluate("document.querySelector('#jobs .bar div').style.width") == "25%"
        assert browser.evaluate("document.documentElement.scrollWidth") <= 360
        browser.wait_for("document.querySelector('#throughput .curve')?.getBBox().height > 10")

        dispatcher.kill()
        dispatcher.wait()
        browser.wait_for_text("The dispatcher does not answer")
        events = [(event["method"], event["params"]) for event in browser.events if "method" in event]
        urls = {one["request"]["url"] for kind, one in events if kind == "Network.requestWillBeSent"}
        assert urls - {"data:,"} == {"http://127.0.0.1:5080/", "http://127.0.0.1:5080/live"}, urls
        complaints = [one for kind, one in events if kind == "Runtime.exceptionThrown"]
        complaints += [one for kind, one in events if kind == "Log.entryAdded" and one["entry"]["source"] == "security"]
        assert not complaints, complaints
"""

PORTS = """
    import socket, sys
    sys.path.insert(0, TESTS)
    from support.page import page_ports
    from support.processes import Servers

    with Servers() as servers, socket.create_server(("127.0.0.1", 5080)):
        assert len(page_ports(servers.start("dispatcher")) - {5080}) == 1
        assert page_ports(servers.dispatcher("--page-port", 5081)) == {5081}
        assert page_ports(servers.dispatcher("--no-page")) == set()
"""


def run(folder, script):
    run_offline(folder, script.replace("TESTS", repr(str(Path(__file__).parents[1]))))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_the_page_shows_a_live_service_and_keeps_markup_as_text(tmp_path):
    run(tmp_path, SCRIPT)


def test_the_page_takes_the_port_that_it_is_given_or_else_any_that_is_free(tmp_path):
    run(tmp_path, PORTS)
