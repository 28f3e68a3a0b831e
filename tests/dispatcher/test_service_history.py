"""What the dispatcher's core tells people: verdicts, progress, outcomes and events, on a clock of the test's own."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataservice import Dataset
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import plan_of
from dataservice.dispatcher.activity import Activity
from dataservice.dispatcher.core import Dispatcher
from dataservice.dispatcher.service_history import KEPT, MAX_TEXT

DEFINITION = types_pb2.DatasetDef(outline=plan_of(Dataset.range(200).map(abs)).outline)


class Service:
    def __init__(self):
        self.now = 0.0
        self.restart(None)

    def restart(self, state):
        self.core = Dispatcher(lambda: self.now, worker_timeout=999, client_timeout=999, state=state)

    def client(self, name=None, mode=types_pb2.DISTRIBUTED_EPOCH, consumers=0):
        dataset_id = self.core.register_dataset(pb.RegisterDatasetRequest(dataset=DEFINITION))
        key = None if name is None else pb.JobKey(name=name)
        request = pb.GetOrCreateJobRequest(
            dataset_id=dataset_id, processing_mode=mode, job_key=key, num_consumers=consumers
        )
        return self.core.get_or_create_job(request)

    def beat(self, worker_id=1, **fields):
        info = pb.WorkerInfo(worker_id=worker_id, address=f"node:{worker_id}", executors=2)
        self.core.hear_heartbeat(pb.WorkerHeartbeatRequest(worker=info, **fields))

    def report(self, client, **usage):
        self.core.check_in(pb.GetTasksRequest(job_client_id=client, usage=usage))

    def work(self, step_seconds):
        (task_id,) = self.core.state.tasks
        progress = pb.TaskProgress(
            task_id=task_id, step_seconds=step_seconds, worker_seconds=sum(step_seconds.values())
        )
        self.core.worker_update(pb.WorkerUpdateRequest(tasks=[progress]))

    def wait(self, seconds):
        self.now += seconds
        self.core.collect()

    @property
    def shown(self):
        activity = Activity()
        activity.observe(self.core.explained_overview(), self.now)
        return activity

    @property
    def progress(self):
        (job,) = self.shown.jobs or self.shown.ended_jobs
        return job["epoch"], job["position"], job["length"]


@pytest.mark.parametrize("loops", [1, 4])
def test_the_verdict_is_that_of_the_last_seconds(loops):
    service = Service()
    service.beat()
    clients = [service.client("ranks", consumers=loops) for _ in range(loops)]

    def run(seconds, starved_until):
        for second in seconds:
            starved = min(second, starved_until)
            for client in clients:  # after a start of 30 s
                service.report(
                    client, elements=9 * second, running_seconds=30 + second, waited_seconds=30 + starved / 2
                )
            service.work({0: 0.2 * second, 1: 1.8 * starved})
            service.wait(1)
        return service.shown.jobs[0]

    assert run(range(1, 3), 60)["bottleneck"] is None
    job = run(range(3, 10), 60)
    assert job["bottleneck"] == "map(abs)"
    assert "90% of the workers' time, and the loop waited 50% of the time; 3 workers like these" in job["verdict"]
    assert [(step["label"], round(step["share"], 3)) for step in job["steps"]] == [
        ("map(abs)", 0.9),
        ("range(200)", 0.1),
    ]
    job = run(range(10, 85), 60)
    assert job["bottleneck"] == "trainer"
    assert 18 <= job["verdict_seconds"] <= 22


def test_a_restored_tasks_earlier_work_does_not_count_after_a_restart():
    service = Service()
    service.beat()
    client = service.client()
    service.restart(service.core.state)
    service.work({1: 1000})
    service.work({1: 1002})
    (job,) = service.core.overview(client).jobs
    assert (job.step_seconds[1], job.worker_seconds) == (2, 2)
    service.beat(incarnation=5)
    assert [event["text"] for event in service.shown.events] == [
        "the dispatcher restarted, with 1 job and 1 worker from its work directory"
    ]


def test_the_parts_of_a_named_job_add_up_also_when_a_client_has_left():
    service = Service()
    first, second = service.client("shared"), service.client("shared")
    service.report(first, position=149, epoch_finished=True)
    service.report(second, position=40)
    assert service.progress == (0, 189, 200)
    service.core.release_job_client(first)
    service.report(second, position=51)
    assert service.progress == (0, 200, 200)
    service.report(second, epoch=1, position=3)
    assert service.progress == (1, 3, 200)


def test_ranks_share_one_position_which_padding_does_not_take_beyond_the_end():
    service = Service()
    ranks = [service.client("ranks", consumers=3) for _ in range(3)]
    for position, shown in ((30, 30), (201, 200)):
        for rank in ranks:
            service.report(rank, position=position)
        assert service.progress == (0, shown, 200)


def test_each_worker_adds_a_copy_to_a_parallel_epoch_until_that_is_finished():
    service = Service()
    service.beat(1)
    service.beat(2)
    client = service.client(mode=types_pb2.PARALLEL_EPOCHS)
    service.report(client, position=300)
    assert service.progress == (0, 300, 400)
    service.report(client, position=400, epoch_finished=True)
    service.beat(3)
    assert service.progress == (0, 400, 400)


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda service, client: service.core.release_job_client(client, pb.Usage(epoch_finished=True)), "finished"),
        (lambda service, client: service.core.release_job_client(client, pb.Usage(position=5)), "stopped"),
        (lambda service, client: service.core.release_job_client(client, pb.Usage(error="KeyError")), "failed"),
        (lambda service, client: service.core.cancel_job(service.core.job_of(client)), "cancelled"),
        (lambda service, _: service.wait(1000), "lost"),
    ],
)
def test_a_job_that_ends_is_kept_with_its_outcome(end, outcome):
    service = Service()
    end(service, service.client("train"))
    service.wait(7)
    shown = service.shown
    assert [(job["name"], job["outcome"], job["age_seconds"]) for job in shown.ended_jobs] == [("train", outcome, 7)]
    assert [event["kind"] for event in shown.events] == [f"job_{outcome}"]
    assert not shown.jobs


def test_one_ranks_error_fails_the_job_unless_another_client_takes_its_place():
    for is_replaced, outcome in ((False, "failed"), (True, "finished")):
        service = Service()
        failing, *others = service.client("shared"), service.client("shared")
        service.core.release_job_client(failing, pb.Usage(error="KeyError"))
        if is_replaced:
            others.append(service.client("shared"))
        for client in others:
            service.core.release_job_client(client, pb.Usage(epoch_finished=True))
        assert service.shown.ended_jobs[0]["outcome"] == outcome


def test_the_history_is_bounded_and_common_events_push_out_no_rare_one():
    service = Service()
    error = "cannot read https://user:hunter22@store/a?Signature=abc " + "x" * 9999
    service.core.release_job_client(service.client(), pb.Usage(error=error))
    for number in range(1, 3 * KEPT):
        service.wait(1)
        service.beat(number)
        service.core.drop_worker(number)
        service.core.release_job_client(service.client())
    shown = service.shown
    assert (len(shown.events), len(shown.ended_jobs)) == (3 * KEPT + 1, KEPT + 1)
    kept = shown.ended_jobs[-1]["error"]
    assert kept.startswith("cannot read https://***@store/a?*** x")
    assert (len(kept), kept[-1]) == (MAX_TEXT, "…")


def test_a_crash_or_a_stuck_sample_that_is_reported_again_is_one_event():
    service = Service()
    job_id = service.core.job_of(service.client("train"))
    crash = pb.Crash(number=1, job_id=job_id, cause="was killed at sample 3")
    load = pb.WorkerLoad(stuck=[pb.StuckExecutor(job_id=job_id, place="at sample 7", seconds=5)] * 2)
    for _ in range(2):
        service.beat(crashes=[crash], load=load)
    assert sorted(event["kind"] for event in service.shown.events) == [
        "executor_crashed",
        "executor_stuck",
        "worker_joined",
    ]


FIGURES = st.floats(0, 1e9) | st.sampled_from([math.nan, math.inf, -1, 1e308, 1e-300])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 2**64 - 1), FIGURES, FIGURES, FIGURES), max_size=5))
def test_no_report_keeps_the_figures_from_being_json(reports):
    service = Service()
    client = service.client("train")
    for count, waited, running, busy in reports:
        service.beat(load=pb.WorkerLoad(stuck=[{"job_id": service.core.job_of(client), "seconds": busy}]))
        service.report(client, elements=count, position=count, waited_seconds=waited, running_seconds=running)
        service.work({1: busy})
        service.wait(4)
        shown = service.shown
        json.dumps([shown.jobs, shown.stuck, shown.events], allow_nan=False)
