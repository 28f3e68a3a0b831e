"""A job's soft state, which its readers and workers can rebuild."""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.boundary import Boundary
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import ENDLESS, Address
from dataservice.dispatcher.accounts import Accounts
from dataservice.dispatcher.claims import Claims
from dataservice.dispatcher.opening import Opening
from dataservice.dispatcher.sharing import SharedOpening, Sharing
from dataservice.dispatcher.state import Job
from dataservice.dispatcher.workforce import Workforce
from dataservice.errors import InvalidArgument, Unavailable
from dataservice.rpc.modes import is_claimed
from dataservice.wire.messages import address_of, valid_text

_REMEMBERED = 1024
_WATCHING_RANKS = 16
_LISTED_STEPS = 12
_MAX_PIPELINE_TEXT = 1000
_GATHER_SECONDS = 5.0  # for which a dataset's first trainer leaves its splits in the cache for others

Key = TypeVar("Key")
OpeningKey = tuple[int, Address]


def _remember(recent: dict[Key, None], key: Key) -> None:
    recent[key] = None
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


def _shortened(plan: Plan) -> str:
    labels = [step.label for step in plan.steps[-_LISTED_STEPS:] if not isinstance(step, Boundary)]
    return valid_text(" -> ".join(["..."] * (len(plan.steps) > _LISTED_STEPS) + labels), _MAX_PIPELINE_TEXT)


class Running:
    """`changed` is told of each opening whose waiting calls may now have an answer."""

    def __init__(
        self, job_id: int, job: Job, force: Workforce, claims: Claims, changed: Callable[[Hashable], None]
    ) -> None:
        self._job, self.force, self.claims, self._changed = job, force, claims, changed
        self.sharing = Sharing(force, job.request.num_consumers > 1, lambda *key: self.close(key))
        self.openings: dict[OpeningKey, Opening] = {}
        self._closed: dict[OpeningKey, None] = dict.fromkeys((job_id, address) for address in job.begun)
        self.finished: dict[tuple[int, int], None] = {}
        """(epoch, copy)"""
        self.accounts = Accounts()
        self.machines: dict[int, str] = {}
        """By job client."""
        self.consumers: dict[int, tuple[pb.Consumer, float]] = {}
        """By job client, its latest report and when that came."""
        self._gather_until = force.clock() + _GATHER_SECONDS

    def reports(self, asker: pb.Consumer) -> Iterator[pb.Consumer]:
        """A few ranks are enough to watch the others."""
        watches = asker.reading and not asker.index % (len(self.consumers) // _WATCHING_RANKS + 1)
        for consumer, at in self.consumers.values() if watches else ():
            consumer.age_seconds = self.force.clock() - at
            yield consumer

    def overview(self, job_id: int, by_step: bool) -> pb.JobOverview:
        request, plan, workers = self._job.request, self.force.plan, self.force.workers
        overview = self.accounts.sums(by_step)
        overview.MergeFrom(
            pb.JobOverview(
                job_id=job_id,
                name="" if request.job_key.of_dataset else request.job_key.name,
                dataset_id=request.dataset_id,
                pipeline=_shortened(plan),
                length=None if plan.length == ENDLESS else plan.length,
                clients=len(self._job.clients),
                num_consumers=request.num_consumers,
                workers=len(workers),
                executors=sum(worker.executors for worker in workers.values()),
            )
        )
        return overview

    def _readers(self, opening: Opening) -> int:
        """Those that have left count too, since the worker still remembers them."""
        job = self._job
        if not job.request.HasField("job_key") or not isinstance(opening, SharedOpening):
            return 1
        more_to_come = job.request.job_key.of_dataset and self.force.clock() < self._gather_until
        return max(len(job.clients) + more_to_come, job.request.num_consumers) + len(opening.visitors - job.clients)

    def check_readable(self, address: Address, changes: str) -> None:
        stages = self.force.plan.variant(changes).stages
        if address.stage >= len(stages) or stages[address.stage].reads_shards:
            raise InvalidArgument(f"stage {address.stage} of this dataset cannot be read")

    def begin(self, key: OpeningKey, request: pb.GetSplitRequest) -> bool:
        """Starts the opening if it is new, and returns whether it was."""
        if key in self.openings or key in self._closed or request.start.shared:
            return False
        together = self._job.request.processing_mode == types_pb2.DISTRIBUTED_EPOCH
        start = request.start if request.HasField("start") else None
        self.openings[key] = Opening(self.force, key[1], request.first_split, request.budget_bytes, together, start)
        return True

    def opening(self, key: OpeningKey) -> Opening:
        if key not in self.openings:
            raise Unavailable(
                "the stream was closed, since its reader left, one of its workers was lost, or the dispatcher restarted"
            )
        return self.openings[key]

    def join(self, request: pb.JoinOpeningRequest) -> pb.JoinOpeningResponse:
        address = address_of(request.address)
        self.check_readable(address, request.start.changes)
        response = self.sharing.join(request, is_claimed(self._job.request))
        if response.opening in self.sharing.openings:
            self.openings[response.opening, address] = self.sharing.openings[response.opening]
        self.sharing.collect()
        return response

    def offer(self, request: pb.GetSplitRequest, key: OpeningKey, last_try: bool) -> pb.GetSplitResponse | None:
        """None while there is nothing new to tell."""
        opening = self.opening(key)
        response = opening.offer(request)
        released = request.draining and request.task_id in opening.releases
        news = response.leases or response.end_of_splits or response.placements or response.HasField("error")
        if not (news or last_try or released or (response.complete and request.knows_end)):
            return None
        opening.add_releases(request.task_id, response)
        response.readers = self._readers(opening)
        return response

    def end(self, task_id: int, key: OpeningKey, closed: bool) -> None:
        opening = self.openings.get(key)
        if closed:
            self.close(key)
        elif opening is not None:
            opening.drained.add(task_id)
            if opening.drained.issuperset(opening.root.outstanding):
                _remember(self.finished, (key[1].epoch, key[1].copy))

    def close(self, key: OpeningKey) -> None:
        self.openings.pop(key, None)
        self.sharing.openings.pop(key[0], None)
        _remember(self._closed, key)
        self._changed(key)

    def drop_task(self, task_id: int) -> None:
        self.accounts.drop_task(task_id)
        for key, opening in list(self.openings.items()):
            if opening.lose(task_id):
                self.close(key)
            self._changed(key)
        self.force.remove(task_id)

    def drop_client(self, client_id: int) -> None:
        self.consumers.pop(client_id, None)
        self.machines.pop(client_id, None)
        self.accounts.drop_client(client_id)
        self.sharing.leave(client_id)
        self.claims.drop(client_id)

    def collect(self) -> None:
        self.sharing.collect()
        self.claims.collect()
        self._weigh_locality()

    def _weigh_locality(self) -> None:
        force, machines = self.force, set(self.machines.values())
        force.far = {task_id for task_id, worker in force.workers.items() if worker.machine not in machines}
        near = force.workers.keys() - force.far - force.draining
        divisible = self._job.request.processing_mode == types_pb2.DISTRIBUTED_EPOCH and len(machines) == 1
        executors = sum(force.workers[task_id].executors for task_id in near) if force.far and divisible else 0
        sums = self.accounts.sums(by_step=False) if executors else pb.JobOverview()
        force.preference.observe(sums, len(self.machines), executors)
