"""One job on this worker."""

import collections
from collections.abc import Callable

from dataservice._protos import dispatcher_pb2, types_pb2
from dataservice.dataset.plan.plan import Plan
from dataservice.wire.pace import Pace
from dataservice.worker.core.slots import SlotTable

_REMEMBERED_SESSIONS = 1024


class TaskDescription:
    """What the shell has fetched from the dispatcher. Building the plan may be slow, so the shell does that too."""

    def __init__(
        self,
        definition: dispatcher_pb2.TaskDef,
        dataset: types_pb2.DatasetDef,
        secrets: types_pb2.Secrets,
        timeout_seconds: float,
    ) -> None:
        self.definition = definition
        self.dataset = dataset
        self.secrets = secrets
        self.timeout_seconds = timeout_seconds
        """After this silence, an executor gives up on a worker that holds its inputs."""
        self.plan = Plan.from_outline(dataset.outline)


class LocalTask:
    """What the sessions of one job share."""

    def __init__(
        self, description: TaskDescription, slots: SlotTable, executors: int, clock: Callable[[], float]
    ) -> None:
        self.id = description.definition.task_id
        self.description = description
        self.definition = description.definition
        self.plan = description.plan
        self.slots = slots
        self.executors = executors
        self.clock = clock
        self.wasted_sessions: set[int] = set()
        """The sessions whose early work was thrown away, in whole or in part."""
        self.closed_sessions: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_SESSIONS)
        """Their leases and frames are gone, so no client may subscribe to one again."""
        self.paces: dict[int, Pace] = {}
        """By stage."""
        self.long_lease = 0
        """The size of a lease while no other worker shares the job."""
        self.progress = dispatcher_pb2.TaskProgress(task_id=self.id)
        self.has_unreported_progress = False
        self.gpus = dispatcher_pb2.GpuGrants()
        self.worker_seconds_before = 0.0
        """How long the worker's executors had been busy when the task began."""
        self.unfinished_seconds = 0.0
        """The part of its executors' busy time that is in no count: starting, and runs that go on or have crashed."""
        self.is_draining = False
        self.has_ended = False

    def report_end(self, session: int, address: types_pb2.Address, closed: bool) -> None:
        self.progress.ended.add(session=session, address=address, closed=closed)
        self.has_unreported_progress = True
