"""What has happened in a service: its latest events, and the jobs that have ended. It is kept only in memory."""

import collections
import itertools
from collections.abc import Callable

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.redaction import redact
from dataservice.wire.text import shortened

KEPT = 30
"""Of each kind of event, and of the jobs with each outcome. So a thousand workers that join push out no failure."""

MAX_TEXT = 2000

_MAX_NAME = 100
_MAX_SEARCHED = 10 * MAX_TEXT
_MAX_UNLOGGED = 10_000


def safe_text(text: str, limit: int = MAX_TEXT) -> str:
    """Clients and workers take out the secrets that they know of. This takes out those that the dispatcher can tell."""
    return shortened(redact(text[:_MAX_SEARCHED]), limit) if text else ""


def name_job(job_id: int, name: str) -> str:
    return f'job {job_id} ("{safe_text(name, _MAX_NAME)}")' if name else f"job {job_id}"


class ServiceHistory:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._events: dict[str, collections.deque[tuple[float, pb.Event]]] = {}
        """By kind, each with its time."""
        self._jobs: dict[str, collections.deque[tuple[float, pb.EndedJob]]] = {}
        """By outcome, each with the time of its end."""
        self.unlogged: collections.deque[pb.Event] = collections.deque(maxlen=_MAX_UNLOGGED)
        """The server takes them from here, and logs them."""

    def add_event(self, kind: str, text: str, detail: str = "", age_seconds: float = 0.0) -> None:
        event = pb.Event(kind=kind, text=safe_text(text), detail=safe_text(detail))
        time = self._clock() - (age_seconds if 0 < age_seconds < float("inf") else 0)
        self._events.setdefault(kind, collections.deque(maxlen=KEPT)).append((time, event))
        self.unlogged.append(event)

    def add_job(self, job: pb.JobOverview, outcome: str, error: str) -> None:
        ended = pb.EndedJob(job=job, outcome=outcome, error=safe_text(error))
        ended.job.name = safe_text(job.name)
        ended.job.pipeline = safe_text(job.pipeline)
        ended.job.usage.ClearField("error")
        self._jobs.setdefault(outcome, collections.deque(maxlen=KEPT)).append((self._clock(), ended))
        verb = f"was {outcome}" if outcome in ("cancelled", "lost") else outcome
        self.add_event(f"job_{outcome}", f"{name_job(job.job_id, job.name)} {verb}", error)

    def name_of_ended(self, job_id: int) -> str:
        jobs = (ended.job for _, ended in itertools.chain(*self._jobs.values()))
        return next((job.name for job in jobs if job.job_id == job_id), "")

    def add_to(self, overview: pb.Overview) -> None:
        """The latest come first."""
        now = self._clock()
        for time, event in sorted(itertools.chain(*self._events.values()), key=lambda pair: pair[0])[::-1]:
            event.age_seconds = now - time
            overview.events.append(event)
        for time, ended in sorted(itertools.chain(*self._jobs.values()), key=lambda pair: pair[0])[::-1]:
            ended.age_seconds = now - time
            overview.ended_jobs.append(ended)
