"""A client's job and its connections: a stand-in for the threads of `client/job.py` and `client/read/links.py`."""

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.read.core.job_client import JobClient, Member
from dataservice.client.read.core.reader import WorkerView
from dataservice.client.read.links import Links
from dataservice.errors import DataServiceError, NotFound
from simulation.connection import Connection
from simulation.dispatcher import WORKER_TIMEOUT


class _Channel:
    def __init__(self, network, party):
        self._network = network
        self._party = party

    def begin(self, method, request, response_type, timeout, done):
        self._network.call(self._party, method, request, timeout, done)


class _TaskLink:
    def __init__(self, task, job):
        self.task = task
        self._job = job
        self.connection = None
        self._unreachable_since = None
        self._is_closed = False
        job.party.after(job.network.delay(), self._connect)

    def view(self):
        return WorkerView(self.task.task_id, self.task.copy, self.connection, self._unreachable_since)

    def _connect(self):
        job = self._job
        worker = job.network.workers[self.task.worker_address]
        if self._is_closed:
            return
        if worker.is_alive and worker.frozen_until <= job.party.world.now:
            self._unreachable_since = None
            self.connection = Connection(job.network, job.party, worker, job.shares_memory, self._route, self._lost)
            job.connections.append(self.connection)
        else:
            self._unreachable_since = self._unreachable_since or job.party.world.now
            job.party.after(0.3, self._connect)
        job.links.changed()

    def _route(self, connection, reply):
        if reply.response.goodbye:
            connection.retired = True
            self.close()
        else:
            self._job.links.route(connection, reply)

    def _lost(self, connection):
        self.connection = None
        self._job.links.changed()
        self._job.party.after(0.05, self._connect)

    def close(self):
        self._is_closed = True
        if self.connection is not None:
            self.connection.close()


class SimulatedJob:
    def __init__(self, network, party, definition, creation, claims_splits):
        self.network = network
        self.party = party
        self.shares_memory = party.world.chance(0.7)
        self.client = JobClient(member=Member(first_epoch=0) if claims_splits else None)
        self.links = Links(_Channel(network, party), "auto", None)
        self.links.timeout = WORKER_TIMEOUT
        self.connections = []
        self.has_tasks = False
        """Whether the dispatcher has answered at least once."""
        self._definition = definition
        self._creation = creation
        self._version = 0
        self._is_closed = False
        party.after(0, self._step)

    def _call(self, method, request, on_response):
        def done(answer):
            if not isinstance(answer, DataServiceError):
                on_response(answer)
                return
            if isinstance(answer, NotFound):
                self.client.id = 0
            self._version = 0
            self.party.after(0.1, self._step)

        if not self._is_closed:
            self.network.call(self.party, method, request, WORKER_TIMEOUT, done)

    def _step(self):
        if not self.client.id:
            self._call("RegisterDataset", pb.RegisterDatasetRequest(dataset=self._definition), self._registered)
            return
        member = self.client.member
        request = pb.GetTasksRequest(
            job_client_id=self.client.id,
            known_version=self._version,
            wait_seconds=1,
            may_merge=self.client.may_merge,
            check_in=member.check_in() if member else None,
        )
        self._call("GetTasks", request, lambda answer: self._hear(request, answer))

    def _registered(self, answer):
        self._creation.dataset_id = answer.dataset_id
        self._call("GetOrCreateJob", self._creation, self._created)

    def _created(self, answer):
        self.client.id = answer.job_client_id
        self._version = 0
        self._step()

    def _hear(self, request, answer):
        if self._is_closed:
            return
        self.has_tasks = True
        self.client.may_merge = answer.may_merge
        self.links.note_incarnation(answer.incarnation)
        if self.client.member is not None:
            self.client.member.confirm(request.check_in)
            self.client.member.learn(answer.claim_table)
        if answer.version != self._version:
            self._version = answer.version
            self._update(answer.tasks)
        self._step()

    def _update(self, tasks):
        before = self.links.by_task
        self.links.by_task = {task.task_id: before.pop(task.task_id, None) or _TaskLink(task, self) for task in tasks}
        for link in before.values():
            link.close()
        self.links.changed()

    def close(self):
        self._update([])
        self._call("ReleaseJobClient", pb.ReleaseJobClientRequest(job_client_id=self.client.id), lambda _: None)
        self._is_closed = True
