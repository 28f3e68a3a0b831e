"""A service's activity as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector, CollectorRegistry

from dataservice.dispatcher.activity import Activity

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_JOBS = 100
MAX_WORKERS = 500
"""This many of the oldest jobs and workers have series of their own. The rest count only in the sums."""

_MAX_LABEL = 100
_GAUGES = {
    "jobs": "Running jobs.",
    "clients": "Loaders that read them.",
    "workers": "Live workers.",
    "executors": "Their executors.",
    "gpus": "GPUs that workers may grant.",
    "gpus_granted": "GPUs that they have granted.",
}
_USAGE = {
    "elements": "Elements that training loops have received.",
    "bytes": "Bytes of frames that loaders have received.",
    "network_bytes": "Those of them that came over TCP or gRPC.",
    "waited_seconds": "Time that training loops have waited for an element.",
    "running_seconds": "Time that training loops have been in an epoch, waits included.",
}
_BUSY = {"busy_seconds": "Time that executors have spent on splits."}
_PLACE = {
    "epoch": "The epoch of the job's furthest client.",
    "position": "How many elements of that epoch have been read.",
    "length": "The elements in an epoch, if that is known.",
}


class _ServiceCollector(Collector):
    def __init__(self, activity: Activity) -> None:
        self._activity = activity

    def collect(self) -> Iterator[Metric]:
        activity = self._activity
        for key, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"dataservice_{key}", meaning, activity.summary[key])
        for key, meaning in (_USAGE | _BUSY).items():
            yield CounterMetricFamily(f"dataservice_{key}", meaning, activity.totals[key])
        jobs = [([str(job["id"]), job["name"][:_MAX_LABEL]], job) for job in activity.jobs[:MAX_JOBS]]
        workers = [([worker["address"]], worker) for worker in activity.workers[:MAX_WORKERS]]
        for noun, labels, rows, counters, gauges in (
            ("job", ["job_id", "job_name"], jobs, _USAGE, _PLACE),
            ("worker", ["worker"], workers, _BUSY, {"executors": "The worker's executors."}),
        ):
            for key, meaning in (counters | gauges).items():
                kind = CounterMetricFamily if key in counters else GaugeMetricFamily
                family = kind(f"dataservice_{noun}_{key}", meaning, labels=labels)
                for values, row in rows:
                    if row[key] is not None:
                        family.add_metric(values, row[key])
                yield family


def exposition(activity: Activity) -> bytes:
    registry = CollectorRegistry()
    registry.register(_ServiceCollector(activity))
    return generate_latest(registry)
