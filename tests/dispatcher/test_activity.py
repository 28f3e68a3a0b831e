import json
import math

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dispatcher import metrics
from dataservice.dispatcher.activity import HISTORY_SECONDS, Activity


def job(job_id, name="", **usage):
    return pb.JobOverview(job_id=job_id, name=name, clients=1, usage=pb.Usage(**usage))


def worker(worker_id, **load):
    info = pb.WorkerInfo(worker_id=worker_id, address=f"node:{worker_id}", executors=4)
    return pb.WorkerOverview(info=info, load=pb.WorkerLoad(**load))


def samples(activity):
    families = text_string_to_metric_families(metrics.exposition(activity).decode())
    return [sample for family in families for sample in family.samples]


def test_rates_are_those_of_the_last_seconds_and_the_history_is_bounded():
    activity = Activity()
    activity.observe(pb.Overview(jobs=[job(1, elements=500, running_seconds=10, waited_seconds=9)]), 0)
    assert (activity.summary["elements_per_second"], activity.summary["wait_share"]) == (50, 0.9)
    for now in range(1, HISTORY_SECONDS + 9):
        reading = job(1, elements=500 + 7 * now, bytes=now, running_seconds=10 + now, waited_seconds=9 + now / 4)
        activity.observe(pb.Overview(jobs=[reading], workers=[worker(1, busy_seconds=3 * now)]), now)
    assert activity.history[-1] == (now, 7, 1, 0.25, 0.75)
    assert len(activity.history) == HISTORY_SECONDS


def test_the_first_report_after_a_restart_makes_no_spike():
    activity = Activity()
    activity.observe(pb.Overview(jobs=[job(1)]), 0)
    activity.observe(pb.Overview(jobs=[job(1, elements=36_000, running_seconds=3600)]), 1)
    assert activity.summary["elements_per_second"] == 10


def test_a_worker_that_reports_seldom_looks_steady_until_it_is_idle():
    activity = Activity()
    for now in range(90):
        reported_at = min(now, 60) // 3.33 * 3.33
        activity.observe(pb.Overview(workers=[worker(1, busy_seconds=2 * reported_at)]), now)
    assert all(0.46 < point.busy_share < 0.54 for point in list(activity.history)[20:60])
    assert activity.summary["busy_share"] == 0


def test_a_busy_worker_does_not_look_idle_before_it_has_reported():
    activity = Activity()
    for now in range(8):
        activity.observe(pb.Overview(workers=[worker(1, busy_seconds=100 + 2 * ((now + 1) // 3 * 3))]), now)
    assert [point.busy_share for point in activity.history] == [None] * 5 + [0.5] * 3


def test_a_gpu_that_two_workers_see_counts_once():
    views = [[pb.GpuUse(uuid="a", granted=granted), pb.GpuUse(uuid="b")] for granted in (True, False)]
    activity = Activity()
    activity.observe(pb.Overview(workers=[worker(n, gpus=gpus) for n, gpus in enumerate(views)]), 0)
    assert (activity.summary["gpus"], activity.summary["gpus_granted"]) == (2, 1)


@given(st.lists(st.dictionaries(st.integers(1, 3), st.floats(0, 1e9) | st.sampled_from([math.nan, math.inf, -1]))))
def test_totals_never_fall_and_the_figures_are_always_json(series):
    activity = Activity()
    for now, figures in enumerate(series):
        before = dict(activity.totals)
        jobs = [job(key, elements=9, waited_seconds=1, running_seconds=value) for key, value in figures.items()]
        workers = [worker(key, busy_seconds=value) for key, value in figures.items()]
        activity.observe(pb.Overview(jobs=jobs, workers=workers), now)
        assert all(activity.totals[name] >= count for name, count in before.items())
        json.dumps([activity.summary, activity.jobs, activity.workers], allow_nan=False)


def test_metrics_keep_names_as_text_and_limit_their_series():
    name, activity = 'a"} 1\nforged{x="\\ é', Activity()
    jobs = [job(n, name + "x" * 999, elements=2) for n in range(metrics.MAX_JOBS + 5)]
    activity.observe(pb.Overview(jobs=jobs, workers=map(worker, range(metrics.MAX_WORKERS + 5))), 0)
    found = samples(activity)
    assert all(sample.name.startswith("dataservice_") for sample in found)
    own = [sample for sample in found if sample.name == "dataservice_job_elements_total"]
    assert [sample.labels["job_name"] for sample in own] == [name.ljust(100, "x")] * metrics.MAX_JOBS
    assert sum(sample.name == "dataservice_worker_executors" for sample in found) == metrics.MAX_WORKERS
    activity.observe(pb.Overview(), 1)
    totals = {sample.name: sample.value for sample in samples(activity)}
    assert (totals["dataservice_jobs"], totals["dataservice_elements_total"]) == (0, 2 * len(jobs))
