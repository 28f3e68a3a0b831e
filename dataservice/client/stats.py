"""Turns what a loop and its workers have measured into `Loader.stats()`, with a verdict on what limits the speed."""

from dataclasses import dataclass
from typing import Any

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.image_advice import image_advice
from dataservice.client.read.meter import Interruption
from dataservice.dataset.plan.plan import Plan
from dataservice.wire.bottleneck import Measurements, usage_since

_WORTH_ADVICE = 0.25  # a step's share of the executors' time


@dataclass
class Stats:
    """`work` is what the job's workers have done since this loader joined it, or since the `interruption`.

    Without workers, `work` is None. `outage` says why the dispatcher is out of reach, while it is.
    """

    plan: Plan | None
    usage: pb.Usage
    startup_seconds: float
    work: pb.JobOverview | None
    budgeted: bool
    interruption: Interruption | None = None
    outage: str = ""

    def as_dict(self) -> dict[str, Any]:
        whole_life = Measurements(self.plan, self.usage, self.startup_seconds, self.work, self.budgeted)
        judged = whole_life if self.interruption is None else self._since(self.interruption)
        bottleneck, verdict = self._judge(judged)
        return {
            "verdict": verdict,
            "bottleneck": bottleneck,
            "wait_share": whole_life.wait_share,
            "seconds": whole_life.seconds,
            "startup_seconds": self.startup_seconds,
            "elements": self.usage.elements,
            "bytes": self.usage.bytes,
            "network_bytes": self.usage.network_bytes,
            "step_seconds": judged.steps,
            "workers": self.work.workers if self.work else 0,
            "executors": self.work.executors if self.work else 0,
            "workers_needed": None if self.outage else judged.workers_needed(),
            "executors_needed": None if self.outage else judged.executors_needed(),
        }

    def _since(self, interruption: Interruption) -> Measurements:
        startup_left = max(0.0, self.startup_seconds - interruption.usage.waited_seconds)
        usage = usage_since(interruption.usage, self.usage)
        return Measurements(self.plan, usage, startup_left, self.work, self.budgeted)

    def _judge(self, measurements: Measurements) -> tuple[str | None, str]:
        if self.outage:
            return "dispatcher", f"The dispatcher is out of reach: {self.outage}."
        bottleneck, verdict, executors_are_busy = measurements.verdict()
        if executors_are_busy:
            verdict += self._image_advice()
        if self.interruption is not None:
            verdict += f" This covers the {measurements.seconds:,.0f} s since {self.interruption.name}."
        return bottleneck, verdict

    def _image_advice(self) -> str:
        """Further sentences, on the costliest step that could work on its images faster."""
        assert self.plan is not None
        assert self.work is not None
        accounts = dict(self.work.step_seconds)
        busy = sum(accounts.values())
        for step in sorted(self.plan.steps, key=lambda step: accounts.get(step.number, 0), reverse=True):
            if accounts.get(step.number, 0) < _WORTH_ADVICE * busy:
                break
            if (advice := image_advice(step)) is not None:
                return f" {step.label} {advice}."
        return ""
