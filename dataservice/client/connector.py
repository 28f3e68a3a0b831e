"""Gives a loader its job, and a new one when its ranks or its dataset have changed between epochs."""

import collections
import dataclasses
import functools
import hashlib
import inspect
import os
import time
import warnings
import weakref
from typing import Any

from dataservice import arguments, linux
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.client.job import Job
from dataservice.client.rank_service import RankService, service_of_ranks
from dataservice.client.ranks import RankWatch, Share
from dataservice.client.read.meter import Meter
from dataservice.client.read.options import ReadOptions
from dataservice.client.services import (
    Service,
    address_of_service,
    address_on_demand,
    check_service,
    is_remote,
    shares_machine,
)
from dataservice.client.settings import Settings
from dataservice.dataset.plan.identity import identity_among_ranks
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.run.rank_slice import with_rank_slice
from dataservice.dataset.steps.sampled import Sampled
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.executor.program_template import ProgramTemplate
from dataservice.integrations.world import World, current_world
from dataservice.rpc import forks
from dataservice.rpc.modes import is_claimed
from dataservice.wire.definition import PackedDataset, pack, pack_forked

_made_at: collections.Counter[str] = collections.Counter()


def _calling_line() -> str:
    """The line of the program that makes this loader."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("dataservice."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _count(kind: str) -> int:
    """How many loaders of this kind the program has made, with this one."""
    _made_at[kind] += 1
    return _made_at[kind]


class Connector:
    """With `executors=0` there is never a job."""

    def __init__(self, settings: Settings, service: Service | None, executors: int | None) -> None:
        self.settings = settings
        self._service = service
        self.executors = arguments.optional_integer("executors", executors, 0, 4096)
        if service is not None and executors is not None:
            raise InvalidArgument("executors is for workers that start on demand. A service's workers have their own")
        if service is not None:
            check_service(service)
        self.set_executors(self.executors)
        self._rank_service: RankService | None = None
        """The service that the ranks have formed, while this loader reads from that."""
        self._machine = linux.machine() if service is not None and settings.local_only else ""
        self.job: Job | None = None
        self.meter = Meter()
        self._plan: Plan | None = None
        self._dataset: str | PackedDataset = ""
        self._job_plan: Plan | None = None
        self._version = 0
        """How often the dataset has changed."""
        self._made_for: object = None
        self._former: list[Job] = []
        """Those that an open epoch may still read from."""
        self._closed_jobs: list[Job] = []
        """That of the jobs which have ended, and are no longer in the list."""
        self._templates: weakref.WeakSet[ProgramTemplate] = weakref.WeakSet()
        self._template_of_job = ""
        self._line = _calling_line()
        self.birthplace = "" if settings.chose_share else f"{self._line}#{_count(self._line)}"
        """For the check that ranks do not read the same data."""
        self._identity = ""
        """Of the packed dataset, if other ranks may share its job."""
        self._number = 0
        """Among this program's loaders of the same line and identity."""

    def set_executors(self, count: int | None) -> None:
        """For later jobs. A service has its own."""
        if not forks.may_call() and count != 0 and self._is_same_inline():
            if not self.inline:
                warnings.warn(f"this loader runs in the calling process: {forks.INHERITED}", stacklevel=5)
            self.executors = 0
        elif self._service is None:
            self.executors = count

    @property
    def has_service(self) -> bool:
        return self._service is not None

    @property
    def _by_machine(self) -> bool:
        """Whether only this machine's ranks read from its workers."""
        return (self._service is None or self.settings.local_only) and self._rank_service is None

    @property
    def _needs_other_machines(self) -> bool:
        """Whether each machine would compute all of the pipeline. It can leave out others' shares of an indexed one."""
        settings = self.settings
        is_on_demand = self._service is None and not (self.inline or self._template or settings.local_only)
        return is_on_demand and settings.finds_rank and self._plan is not None and not self._plan.indexed

    def _is_same_inline(self) -> bool:
        return not self.settings.read_options().parallel and (self.settings.in_rounds or not self.settings.job_name)

    @property
    def inline(self) -> bool:
        return self.executors == 0

    @property
    def plan(self) -> Plan | None:
        """That of a registered dataset is known once the dispatcher has answered."""
        return self._plan or (self.job.plan if self.job else None)

    @property
    def registered_id(self) -> str:
        """Empty unless the loader reads a dataset by its id."""
        return self._dataset if isinstance(self._dataset, str) else ""

    def use_registered(self, dataset_id: str) -> None:
        if self.inline:
            raise FailedPrecondition(forks.INHERITED)
        self._dataset = dataset_id
        self._number = _count(self._line + dataset_id)

    def use(self, plan: Plan, reloads: bool = False, fixed_executors: bool = False) -> None:
        """Takes the dataset as it is now. With `reloads`, executors begin each epoch with a fresh copy of that."""
        self._plan = self._job_plan = plan
        if self.inline:
            return
        self._job_plan = self._plan_for_job(plan)
        former = self._dataset if isinstance(self._dataset, PackedDataset) and not self._template else None
        packed = pack(self._job_plan, with_variables=not is_remote(self._service), like=former)
        packed.definition.reloads = reloads
        packed.definition.fixed_executors = fixed_executors
        if former is not None and packed.definition != former.definition:
            self._version += 1
        self._dataset = packed
        if self.settings.in_rounds and (self._service is None or self.settings.local_only) and not self._is_sampled:
            self._identity = identity_among_ranks(plan)
            self._number = self._number or _count(self._line + self._identity)

    def fork_program(self, plan: Plan, classes: list[type]) -> ProgramTemplate:
        """Takes the program as it is now, for `use_forked`. A batch may hold objects of `classes`."""
        template = ProgramTemplate(self._plan_for_job(plan), classes)
        self._templates.add(template)
        return template

    def use_forked(self, plan: Plan, template: ProgramTemplate, fixed_executors: bool) -> None:
        if template.name != self._template:
            self._plan = plan
            self._job_plan = template.plan
            self._dataset = pack_forked(self._job_plan, template.name)
            self._dataset.definition.fixed_executors = fixed_executors

    def release(self, template: ProgramTemplate) -> None:
        """Ends the template and its job. Safe in a finalizer."""
        if self.job is not None and self._template_of_job == template.name and not self.is_forked:
            self.job.close(awaits_last_report=True)
        template.close()

    @property
    def _template(self) -> str:
        """The name of the fork of the program that the next job will use, if any."""
        return self._dataset.definition.template if isinstance(self._dataset, PackedDataset) else ""

    def work(self) -> pb.JobOverview | None:
        """What the workers have done for this loader, in all its jobs."""
        if self.job is None:
            return None
        total = pb.JobOverview()
        total.CopyFrom(self.job.work())
        for earlier in (self.meter.earlier_work, *(job.work() for job in (*self._closed_jobs, *self._former))):
            _add_work(total, earlier)
        return total

    def beside(self, plan: Plan) -> "Connector":
        """For reading all of another plan on the same workers."""
        options: dict[str, Any] = {
            "transport": self.settings.transport,
            "timeout": self.settings.read_options().timeout,
        }
        other = Connector(Settings(num_consumers=1, **options), self._service, self.executors)
        other.use(plan)
        return other

    def _plan_for_job(self, plan: Plan) -> Plan:
        is_by_machine = self._service is None or self.settings.local_only
        is_sliced = self.settings.in_rounds and is_by_machine and plan.indexed
        return with_rank_slice(plan) if is_sliced and not isinstance(plan.steps[0], Sampled) else plan

    @property
    def _is_sampled(self) -> bool:
        return self._plan is not None and isinstance(self._plan.steps[0], Sampled)

    def options(self) -> ReadOptions:
        """For an epoch that would start now."""
        return self._arrange(current_world())[0]

    def _arrange(self, world: World) -> tuple[ReadOptions, pb.GetOrCreateJobRequest]:
        settings = self.settings
        read = self.settings.read_options()
        creation = pb.GetOrCreateJobRequest(processing_mode=types_pb2.ProcessingMode.ValueType(settings.mode.value))
        creation.only_machine = self._machine
        if self._rank_service is not None:
            creation.own_machine = linux.machine()
        if self.inline or self._is_sampled:
            return read, creation
        readers = self._readers(read.share, world)
        if (key := self._key(read, readers)) is not None:
            creation.job_key.CopyFrom(key)
        shared = key is not None or (settings.in_rounds and not self._by_machine)
        if settings.in_rounds and shared:
            creation.num_consumers = len(readers)
            creation.remainder = read.share.remainder
        local_ranks = readers if len(readers) < read.share.consumers and self._job_plan is not self._plan else None
        return dataclasses.replace(
            read, shared=shared, claiming=is_claimed(creation), local_ranks=local_ranks
        ), creation

    def _key(self, read: ReadOptions, readers: range) -> pb.JobKey | None:
        """By which the clients that are to share a job find it."""
        settings = self.settings
        on_machine = int(self._machine or "0", 16)
        if not settings.in_rounds and settings.job_name is not None:
            return pb.JobKey(name=settings.job_name)
        if not settings.in_rounds:
            by_id = self._plan is None and isinstance(self._dataset, str) and not read.unordered_by
            return pb.JobKey(name=str(self._dataset), index=on_machine, of_dataset=True) if by_id else None
        if self._rank_service is not None or (self._by_machine and (len(readers) == 1 or settings.job_name is None)):
            name = self._name_among_ranks() if len(readers) > 1 else None
        else:
            name = settings.job_name
        return None if name is None else pb.JobKey(name=name, index=on_machine ^ self._version)

    def _readers(self, share: Share, world: World) -> range:
        """The consumers that read from the same workers."""
        if self._template:
            return range(share.index, share.index + 1)
        as_launched = shares_machine(world) and (share.index, share.consumers) == (world.rank, world.size)
        if self._by_machine and as_launched:
            return world.neighbours
        if not self._by_machine or (self._service is None and self.settings.job_name is not None):
            return range(share.consumers)
        return range(share.index, share.index + 1)

    def _name_among_ranks(self) -> str:
        """Ranks with the same name run one rank's code. Those that disagree on it only compute their shares apart."""
        line = f"{os.path.basename(self._line)[:100]}#{self._number}"
        digest = hashlib.sha256(ascii([self._identity, self.registered_id]).encode()).hexdigest()[:20]
        return f"{line!a} {digest}".replace("'", "")

    def connect(self) -> ReadOptions:
        """At the start of an epoch."""
        world = current_world()
        self._rank_service = service_of_ranks(world, self.executors) if self._needs_other_machines else None
        options, creation = self._arrange(world)
        self.meter.is_budgeted = options.prefetch_bytes is not None
        workers = self._service is None and shares_machine(world), self._rank_service and self._rank_service.joins
        wanted = options, creation, self._version, self._template, workers
        if not self.inline and wanted != self._made_for:
            job = self._start(options, creation, world)
            self._former += [self.job] if self.job else []
            self.job = job
            self._made_for = wanted
            self._template_of_job = self._template
        return options

    def close_unread_jobs(self) -> None:
        for job in [job for job in self._former if not job.links.wakeups]:  # no open epoch reads from it
            self._former.remove(job)
            self._closed_jobs.append(job)
            job.close(awaits_last_report=True)
        for job in [job for job in self._closed_jobs if job.has_ended]:
            self._closed_jobs.remove(job)
            _add_work(self.meter.earlier_work, job.work())

    def _start(self, options: ReadOptions, creation: pb.GetOrCreateJobRequest, world: World) -> Job:
        settings = self.settings
        ranks = None
        if creation.num_consumers and creation.HasField("job_key"):
            readers = self._readers(options.share, world)
            ranks = RankWatch(creation.job_key.name, options.share, time.monotonic, readers)
        on_demand = functools.partial(address_on_demand, world, self.executors, self.meter, bool(self._template))
        if self._rank_service is not None:
            service_address = self._rank_service.address(self.meter, on_demand)
        else:
            service_address = (
                on_demand() if self._service is None else address_of_service(self._service, options.timeout)
            )
        request = pb.GetOrCreateJobRequest()
        request.CopyFrom(creation)
        job = Job(
            service_address,
            self._dataset,
            self._job_plan,
            request,
            settings.transport,
            settings.compression,
            ranks,
            self.meter,
        )
        job.start(options.timeout)
        return job

    def check_named(self) -> None:
        if self.settings.in_rounds and self.settings.job_name is None and is_remote(self._service):
            raise InvalidArgument(
                "num_consumers on a service needs a job_name, the same on every rank, so that the ranks meet"
            )

    @property
    def is_forked(self) -> bool:
        return self.job is not None and os.getpid() != self.job.process

    def close(self) -> None:
        """Safe in a finalizer."""
        jobs = [
            job
            for job in [*self._closed_jobs, *self._former, self.job]
            if job is not None and job.process == os.getpid()
        ]
        for job in jobs:
            job.close()
        for job in jobs:
            job.join()
        for template in list(self._templates):
            template.close()
        self._dataset = ""


def _add_work(total: pb.JobOverview, more: pb.JobOverview) -> None:
    total.worker_seconds += more.worker_seconds
    for account, seconds in more.step_seconds.items():
        total.step_seconds[account] += seconds
