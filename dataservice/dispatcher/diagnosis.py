"""Says what limits a running job now, by the rules of `Loader.stats()` applied to its last seconds."""

import collections
import math
from collections.abc import Hashable
from typing import NamedTuple

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.plan.plan import Plan
from dataservice.wire.bottleneck import COUNTERS, NOTICEABLE_WAIT, Measurements, usage_since, work_since
from dataservice.wire.text import shortened

WINDOW_SECONDS = 20.0

_SAMPLE_SECONDS = 2.0
_SHORTEST_WINDOW_SECONDS = 3.0  # loops and workers report about once a second
_LEAST_ELEMENTS = 4  # for each loop. A slower job gets a longer window
_MAX_SAMPLES = 16
_LISTED_STEPS = 6
_MAX_LABEL = 200
_MAX_VERDICT = 1000


class _Sample(NamedTuple):
    time: float
    sums: pb.JobOverview


class Diagnosis:
    """Keeps recent samples of one job's sums.

    A loop's or a task's first report holds all that it has ever done. So the window starts again whenever those that
    report change. That also keeps out the wait for the first element, and the time with another number of workers.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._samples: collections.deque[_Sample] = collections.deque()
        self._reporters: Hashable = None

    def wants_sample(self, now: float, reporters: Hashable) -> bool:
        return not self._samples or reporters != self._reporters or now - self._samples[-1].time >= _SAMPLE_SECONDS

    def add_sample(self, now: float, reporters: Hashable, sums: pb.JobOverview) -> None:
        samples = self._samples
        if reporters != self._reporters:
            self._reporters = reporters
            samples.clear()
        samples.append(_Sample(now, sums))
        enough = _LEAST_ELEMENTS * max(1, sums.clients)
        while len(samples) > 1 and now - samples[1].time >= WINDOW_SECONDS - _SAMPLE_SECONDS:
            if sums.usage.elements - samples[1].sums.usage.elements < enough:
                break
            samples.popleft()
        if len(samples) > _MAX_SAMPLES:
            del samples[1]

    def of(self, job: pb.JobOverview, now: float, reporters: Hashable) -> pb.Diagnosis:
        """`job` has the sums of this moment, by step."""
        first = self._samples[0] if self._samples and reporters == self._reporters else _Sample(now, job)
        usage = _of_one_loop(usage_since(first.sums.usage, job.usage), job.clients)
        recent = Measurements(self._plan, usage, 0.0, work_since(first.sums, job), job.usage.budgeted)
        diagnosis = pb.Diagnosis(seconds=now - first.time)
        _add_steps(diagnosis, recent.steps)
        if not all(map(math.isfinite, (usage.running_seconds, usage.waited_seconds, *recent.steps.values()))):
            return pb.Diagnosis(verdict="The job's reports make no sense.")
        if not job.workers:
            diagnosis.bottleneck = "workers"
            diagnosis.verdict = "There are too few workers: the job has none."
        elif not job.usage.elements and job.usage.waited_seconds:
            diagnosis.verdict = "The loop is waiting for its first element."
        elif diagnosis.seconds < _SHORTEST_WINDOW_SECONDS:
            diagnosis.verdict = "It is too early to tell what limits this job."
        elif not usage.running_seconds:
            diagnosis.verdict = "No loop is in an epoch."
        else:
            bottleneck, verdict, _ = recent.verdict()
            diagnosis.bottleneck = shortened(bottleneck or "", _MAX_LABEL)
            diagnosis.verdict = shortened(verdict, _MAX_VERDICT)
        return diagnosis

    def is_waiting(self, job: pb.JobOverview) -> bool:
        """Whether its loops have waited noticeably in the last few seconds."""
        before = self._samples[-min(3, len(self._samples))].sums if self._samples else pb.JobOverview()
        usage = usage_since(before.usage, job.usage)
        return usage.waited_seconds > NOTICEABLE_WAIT * usage.running_seconds


def _of_one_loop(usage: pb.Usage, loops: int) -> pb.Usage:
    mean = pb.Usage()
    for name in COUNTERS:
        total = getattr(usage, name)
        setattr(mean, name, type(total)(total / max(1, loops)))
    return mean


def _add_steps(diagnosis: pb.Diagnosis, steps: dict[str, float]) -> None:
    busy = sum(steps.values())
    costliest = list(steps.items())
    if len(costliest) > _LISTED_STEPS:
        rest = costliest[_LISTED_STEPS - 1 :]
        costliest[_LISTED_STEPS - 1 :] = [(f"{len(rest)} other steps", sum(seconds for _, seconds in rest))]
    for label, seconds in costliest:
        diagnosis.steps.add(label=shortened(label, _MAX_LABEL), share=seconds / busy)
