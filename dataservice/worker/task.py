"""One job on this worker."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dataservice._protos import dispatcher_pb2, types_pb2
from dataservice.dataset.plan.plan import Plan
from dataservice.wire.blobs import BlobFile
from dataservice.wire.pace import Pace
from dataservice.worker.slots import SlotFile

if TYPE_CHECKING:
    from dataservice.worker.session import Session
    from dataservice.worker.shared import Follower


class Task:
    def __init__(
        self,
        definition: dispatcher_pb2.TaskDef,
        dataset: types_pb2.DatasetDef,
        blobs: list[BlobFile],
        executors: int,
        clock: Callable[[], float],
    ) -> None:
        self.id, self.definition, self.dataset, self.blobs = definition.task_id, definition, dataset, blobs
        self.secrets = types_pb2.Secrets()
        self.executors, self.clock = executors, clock
        self.plan = Plan.from_outline(dataset.outline)
        self.slots = SlotFile(clock)
        self.sessions: dict[int, Session] = {}
        """By number. That of a pulled epoch is 0 on the wire, and the complement of the epoch here."""
        self.followers: dict[int, Follower] = {}
        """Of shared sessions, by the number that each has chosen."""
        self.wasted_sessions: set[int] = set()
        """Those whose early work was thrown away, in whole or in part."""
        self.stale_sessions: list[int] = []
        """Those that were closed for that reason. No client may follow one again."""
        self.paces: dict[int, Pace] = {}
        """By stage."""
        self.long_lease = 0
        """The size of a lease while no other worker shares the job."""
        self.seconds_used = 0.0
        self.progress = dispatcher_pb2.TaskProgress(task_id=self.id)
        self.gpus = dispatcher_pb2.GpuGrants()
        self.unreported = False
        self.worker_seconds_before = 0.0
        self.ended = self.draining = False
        self.timeout_seconds = 0.0

    def close(self) -> None:
        self.ended, self.blobs = True, []
        self.slots.close()
