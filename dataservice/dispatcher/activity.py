"""Turns a series of overviews into rates, totals and a history, for the page, the metrics and `dataservice status`."""

import collections
import itertools
import math
from typing import Any, NamedTuple

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.wire.text import shortened

HISTORY_SECONDS = 600

_MAX_TEXT = 500
_MAX_DETAIL = 2000
_MAX_SAMPLES = 64
# For a window: its length, with half a sample to spare, and the longest gap between two reports.
_TIMING = {"job": (6.5, 0.0), "worker": (20.5, 4.5)}
_USAGE = ("elements", "bytes", "network_bytes", "waited_seconds", "running_seconds")

Counts = dict[str, float]


class Point(NamedTuple):
    time: float
    elements_per_second: float
    bytes_per_second: float
    wait_share: float | None
    busy_share: float | None


def _finite(number: float) -> float:
    return number if math.isfinite(number) else 0


def _share(part: float, whole: float) -> float | None:
    return min(1.0, part / whole) if whole > 0 else None


def _growth(before: Counts, after: Counts) -> Counts:
    return {name: max(0, count - before.get(name, 0)) for name, count in after.items()}


class _Window:
    """The recent values of some counts that only grow."""

    def __init__(self, seconds: float, gap: float) -> None:
        self._seconds = seconds
        self._gap = gap
        self._samples: collections.deque[tuple[float, Counts]] = collections.deque(maxlen=_MAX_SAMPLES)

    def add(self, now: float, counts: Counts) -> Counts:
        """Returns their growth since the last time."""
        step = _growth(self._samples[-1][1] if self._samples else {}, counts)
        self._samples.append((now, counts))
        while len(self._samples) > 2 and now - self._samples[0][0] > self._seconds:
            self._samples.popleft()
        return step

    def recent(self) -> tuple[float, Counts]:
        """Its length in seconds, and the growth in that time. From report to report, or a steady rate would swing."""
        first = self._samples[0]
        last = self._samples[-1]
        reports = [later for earlier, later in itertools.pairwise(self._samples) if later[1] != earlier[1]]
        if len(reports) < 2 and last[0] - first[0] < self._gap:  # too soon to tell, even that nothing happens
            first = last
        elif reports:
            first = reports[0] if len(reports) > 1 and reports[0][0] - first[0] <= self._gap else first
            last = reports[-1] if last[0] - reports[-1][0] <= self._gap else last
        return last[0] - first[0], _growth(first[1], last[1])


class Activity:
    """Its lists of dicts and its `summary` are plain JSON, whose keys docs/operations/command.md lists."""

    def __init__(self) -> None:
        self.jobs: list[dict[str, Any]] = []
        self.workers: list[dict[str, Any]] = []
        self.stuck: list[dict[str, Any]] = []
        self.ended_jobs: list[dict[str, Any]] = []
        self.events: list[dict[str, Any]] = []
        self.summary: dict[str, Any] = {}
        self.totals: Counts = dict.fromkeys((*_USAGE, "busy_seconds"), 0)
        """With the jobs and workers that have gone."""
        self.history: collections.deque[Point] = collections.deque(maxlen=HISTORY_SECONDS)
        self._windows: dict[tuple[str, int], _Window] = {}

    def observe(self, overview: pb.Overview, now: float) -> None:
        former = self._windows
        self._windows = {}

        def follow(key: tuple[str, int], counts: Counts) -> tuple[float, Counts]:
            window = self._windows[key] = former.get(key) or _Window(*_TIMING[key[0]])
            for name, step in window.add(now, counts).items():
                self.totals[name] += step
            return window.recent()

        self.jobs = []
        self.workers = []
        waited = running = 0.0
        for job in overview.jobs:
            counts = {name: _finite(getattr(job.usage, name)) for name in _USAGE}
            seconds, grown = follow(("job", job.job_id), counts)
            if not seconds or grown == counts:  # its whole life, which may have begun before a restart
                seconds = counts["running_seconds"] / max(1, job.clients)
                grown = counts
            waited = waited + grown["waited_seconds"]
            running = running + grown["running_seconds"]
            self.jobs.append(_job(job) | _state_of(job) | counts | _rates(seconds, grown))
        for worker in overview.workers:
            counts = {"busy_seconds": _finite(worker.load.busy_seconds)}
            seconds, grown = follow(("worker", worker.info.worker_id), counts)
            busy_share = _share(grown["busy_seconds"], seconds * worker.info.executors)
            self.workers.append(_worker(worker) | counts | {"busy_share": busy_share})
        self.stuck = _stuck_samples(overview, {job["id"]: job["name"] for job in self.jobs})
        self.ended_jobs = [_ended_job(ended) for ended in overview.ended_jobs]
        self.events = [_event(event) for event in overview.events]
        self._sum_up(now, _share(waited, running))

    def _sum_up(self, now: float, wait_share: float | None) -> None:
        measured = [worker for worker in self.workers if worker["busy_share"] is not None]
        busy = sum(worker["busy_share"] * worker["executors"] for worker in measured)
        gpus: dict[str, bool] = collections.defaultdict(bool)  # the workers of one machine see the same ones
        for worker in self.workers:
            for gpu in worker["gpus"]:
                gpus[gpu["uuid"]] |= gpu["granted"]
        self.summary = {
            "jobs": len(self.jobs),
            "clients": sum(job["clients"] for job in self.jobs),
            "workers": len(self.workers),
            "executors": sum(worker["executors"] for worker in self.workers),
            "stuck_executors": sum(worker["stuck_executors"] for worker in self.workers),
            "gpus": len(gpus),
            "gpus_granted": sum(gpus.values()),
            "elements_per_second": sum(job["elements_per_second"] for job in self.jobs),
            "bytes_per_second": sum(job["bytes_per_second"] for job in self.jobs),
            "wait_share": wait_share,
            "busy_share": _share(busy, sum(worker["executors"] for worker in measured)),
        }
        self.history.append(Point(now, *(self.summary[name] for name in Point._fields[1:])))


def _rates(seconds: float, grown: Counts) -> dict[str, float | None]:
    return {
        "elements_per_second": _finite(grown["elements"] / seconds) if seconds > 0 else 0.0,
        "bytes_per_second": _finite(grown["bytes"] / seconds) if seconds > 0 else 0.0,
        "wait_share": _share(grown["waited_seconds"], grown["running_seconds"]),
    }


def _job(job: pb.JobOverview) -> dict[str, Any]:
    return {
        "id": job.job_id,
        "name": shortened(job.name, _MAX_TEXT),
        "dataset_id": job.dataset_id,
        "pipeline": job.pipeline,
        "epoch": job.usage.epoch,
        "position": job.usage.position,
        "length": job.length if job.HasField("length") else None,
        "epoch_finished": job.usage.epoch_finished,
    }


def _state_of(job: pb.JobOverview) -> dict[str, Any]:
    diagnosis = job.diagnosis
    return {
        "clients": job.clients,
        "workers": job.workers,
        "error": shortened(job.usage.error, _MAX_DETAIL) or None,
        "bottleneck": diagnosis.bottleneck or None,
        "verdict": shortened(diagnosis.verdict, _MAX_DETAIL),
        "verdict_seconds": diagnosis.seconds,
        "steps": [{"label": step.label, "share": _finite(step.share)} for step in diagnosis.steps],
    }


def _ended_job(ended: pb.EndedJob) -> dict[str, Any]:
    counts = {name: _finite(getattr(ended.job.usage, name)) for name in _USAGE}
    end = {
        "outcome": ended.outcome,
        "error": ended.error or None,
        "age_seconds": ended.age_seconds,
        "wait_share": _share(counts["waited_seconds"], counts["running_seconds"]),
    }
    return _job(ended.job) | counts | end


def _event(event: pb.Event) -> dict[str, Any]:
    return {"kind": event.kind, "text": event.text, "detail": event.detail or None, "age_seconds": event.age_seconds}


def _stuck_samples(overview: pb.Overview, job_names: dict[int, str]) -> list[dict[str, Any]]:
    """The longest first. A late split is run again elsewhere, so several executors may be stuck in the same place."""
    samples: dict[tuple[int, str, str], dict[str, Any]] = {}
    for worker in overview.workers:
        address = shortened(worker.info.address, _MAX_TEXT)
        for stuck in worker.load.stuck:
            first = {
                "job_id": stuck.job_id,
                "job_name": job_names.get(stuck.job_id, ""),
                "place": shortened(stuck.place, _MAX_TEXT),
                "stack": shortened(stuck.stack, _MAX_DETAIL),
                "seconds": 0.0,
                "executors": 0,
                "workers": [],
            }
            sample = samples.setdefault((stuck.job_id, stuck.place, stuck.stack), first)
            sample["seconds"] = max(sample["seconds"], _finite(stuck.seconds))
            sample["executors"] += 1
            if address not in sample["workers"]:
                sample["workers"].append(address)
    return sorted(samples.values(), key=lambda sample: -sample["seconds"])


def _worker(worker: pb.WorkerOverview) -> dict[str, Any]:
    return {
        "address": shortened(worker.info.address, _MAX_TEXT),
        "executors": worker.info.executors,
        "stuck_executors": worker.load.stuck_count,
        "tasks": worker.tasks,
        "draining": worker.load.draining,
        "gpus": [
            {"name": gpu.name, "uuid": gpu.uuid, "model": gpu.model, "granted": gpu.granted} for gpu in worker.load.gpus
        ],
    }
