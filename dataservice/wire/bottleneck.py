"""Finds what limits a job's speed from what its loop and its workers have measured. Clients and dispatchers use it."""

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.run.stopwatch import own_work_of
from dataservice.dataset.steps.gpu import GpuMap
from dataservice.dataset.steps.shards import Interleave
from dataservice.wire.text import counted

HANDING_OVER = "handing over"
"""In place of a step's name: fetching a stage's inputs, and writing its frames."""

NOTICEABLE_WAIT = 0.05
_BUSY = 0.6
_DOMINANT = 0.5
_HEADROOM = 1.1
_REPORT_SECONDS = 1.0  # the shortest time between two reports of one worker
_REPORTS_PER_SECOND = 100  # the most reports that all workers send together
_SHORTEST_STEP = 1e-3  # of a loop that does more than read
_ONLY_WAITS = 0.9
_SHORTEST_READ = 0.1  # any less, and the figures are those of the start


def step_seconds(plan: Plan, by_account: dict[int, float]) -> dict[str, float]:
    """By label, the costliest first."""
    named: dict[str, float] = collections.defaultdict(float)
    seen: collections.Counter[str] = collections.Counter()
    readers = {step.number for stage in plan.stages for step in stage.boundaries}
    for step in plan.steps:
        seen[step.label] += 1
        if step.number in by_account:
            label = step.label if seen[step.label] == 1 else f"{step.label} #{seen[step.label]}"
            named[HANDING_OVER if step.number in readers else label] += by_account[step.number]
    for stage in plan.stages:
        named[HANDING_OVER] += by_account.get(own_work_of(stage.number), 0)
    return {label: named[label] for label in sorted(named, key=named.__getitem__, reverse=True) if named[label]}


COUNTERS = ("waited_seconds", "running_seconds", "elements", "bytes", "network_bytes")
"""The fields of a `Usage` that only grow."""


def usage_since(before: pb.Usage, now: pb.Usage) -> pb.Usage:
    usage = pb.Usage()
    for name in COUNTERS:
        setattr(usage, name, max(0, getattr(now, name) - getattr(before, name)))
    return usage


def work_since(before: pb.JobOverview, now: pb.JobOverview) -> pb.JobOverview:
    """The job as it is now, with only the executors' time that it has had since `before`."""
    work = pb.JobOverview()
    work.CopyFrom(now)
    work.worker_seconds = max(0.0, now.worker_seconds - before.worker_seconds)
    for account, seconds in before.step_seconds.items():
        work.step_seconds[account] = max(0.0, work.step_seconds[account] - seconds)
    return work


class Verdict(NamedTuple):
    bottleneck: str | None
    text: str
    executors_are_busy: bool = False


@dataclass
class Measurements:
    """What one loop and its job's workers have done in the same span of time. Without workers, `work` is None."""

    plan: Plan | None
    usage: pb.Usage
    startup_seconds: float
    work: pb.JobOverview | None
    budgeted: bool

    def __post_init__(self) -> None:
        self.seconds = max(0.0, self.usage.running_seconds - self.startup_seconds)
        self._waited = min(self.seconds, max(0.0, self.usage.waited_seconds - self.startup_seconds))
        self.wait_share = self._waited / self.seconds if self.seconds else 0.0
        self._too_little = self.usage.elements < 2 or self.seconds < _SHORTEST_READ
        self._accounts = dict(self.work.step_seconds) if self.work else {}
        self.steps = step_seconds(self.plan, self._accounts) if self.plan else {}
        self._busy = sum(self.steps.values())

    def executors_needed(self) -> int | None:
        """To do the same work in the time that the loop itself took. None would do for a loop that only reads."""
        own = self.seconds - self._waited
        if self._too_little or (self.wait_share > _ONLY_WAITS and own < _SHORTEST_STEP * self.usage.elements):
            return None
        return math.ceil(_HEADROOM * self._busy / own) if self._busy and own > 0 else None

    def workers_needed(self) -> int | None:
        executors = self.executors_needed()
        if executors is None or self.work is None or not self.work.executors:
            return None
        return math.ceil(executors * self.work.workers / self.work.executors)

    def verdict(self) -> Verdict:
        work = self.work
        waited = f"the loop waited {self.wait_share:.0%} of the time"
        if work is not None and not work.workers and self.usage.waited_seconds:
            return Verdict("workers", "There are too few workers: the job has none.")
        if self._too_little:
            return Verdict(None, "Too little has been read to tell.")
        if self.wait_share < NOTICEABLE_WAIT:
            return Verdict("trainer", f"The trainer is the bottleneck: {waited}{self._remedy(', and')}.")
        if work is None:
            return Verdict(
                "workers", f"There are too few workers: the pipeline runs in the loop's process, and {waited}."
            )
        if not self._busy:
            return Verdict(None, f"The workers have reported nothing yet, and {waited}.")
        if work.worker_seconds >= _BUSY * work.executors * self.seconds:
            bottleneck, verdict = self._judge_busy_workers(work, waited)
            return Verdict(bottleneck, verdict, executors_are_busy=True)
        if (on_gpus := self._judge_gpus(waited)) is not None:
            return Verdict(*on_gpus)
        unreported = max(_REPORT_SECONDS, work.workers / _REPORTS_PER_SECOND)
        if work.worker_seconds >= _BUSY * work.executors * (self.seconds - unreported):
            return Verdict(None, f"It is too early to tell whether the workers are busy, and {waited}.")
        return Verdict(*self._judge_idle_workers(waited))

    def _judge_gpus(self, waited: str) -> tuple[str, str] | None:
        """A worker has one executor for such a step, however many it has for the others."""
        own = self.seconds - self._waited
        if self.plan and own > 0:
            for step in self.plan.steps:
                seconds = self._accounts.get(step.number, 0)
                if isinstance(step, GpuMap) and seconds > _DOMINANT * self.seconds:
                    remedy = f"{counted(math.ceil(_HEADROOM * seconds / own), 'worker')} with GPUs would suffice"
                    return step.label, f"The step {step.label} is the bottleneck: {waited}; {remedy}."
        return None

    def _judge_busy_workers(self, work: pb.JobOverview, waited: str) -> tuple[str, str]:
        step, seconds = next(iter(self.steps.items()))
        if self._busy < _DOMINANT * work.worker_seconds:
            others = f"other jobs take {1 - self._busy / work.worker_seconds:.0%} of their time"
            return "workers", f"There are too few workers: {others}, and {waited}{self._remedy(';')}."
        if seconds > _DOMINANT * self._busy and step != HANDING_OVER:
            share = f"it takes {seconds / self._busy:.0%} of the workers' time"
            return step, f"The step {step} is the bottleneck: {share}, and {waited}{self._remedy(';')}."
        return "workers", f"There are too few workers: all are busy, and {waited}{self._remedy(';')}."

    def _judge_idle_workers(self, waited: str) -> tuple[str, str]:
        assert self.plan is not None
        for step in self.plan.steps:
            reader = step.input.input if isinstance(step, Interleave) else None
            if reader is not None and self._accounts.get(reader.number, 0) > _DOMINANT * self._waited:
                advice = "a shard is read by one executor, so use more shards at a time, or move work into a map"
                return reader.label, f"The step {reader.label} is the bottleneck: {waited}; {advice}."
        if self.usage.network_bytes > self.usage.bytes / 2 and self.usage.network_bytes > 1e5 * self.seconds:
            rate = f"{self.usage.network_bytes / self.seconds / 1e6:,.1f} MB/s of elements"
            doubt = ", unless prefetch_bytes holds them back" if self.budgeted else ""
            spare = f"the workers had time to spare{doubt}"
            return "network", f"The network is the bottleneck: at {rate}, {waited} while {spare}."
        if self.budgeted:
            return "prefetch", f"prefetch_bytes is the bottleneck: {waited} while the workers had time to spare."
        costliest = next(iter(self.steps))
        advice = "its splits are too few or too uneven to keep the executors busy"
        return costliest, f"The step {costliest} is the bottleneck: {waited}; {advice}."

    def _remedy(self, joint: str) -> str:
        workers = self.workers_needed()
        if workers is None:
            return ""
        executors = counted(self.executors_needed() or 0, "executor")
        return f"{joint} {counted(workers, 'worker')} like these ({executors}) would suffice"
