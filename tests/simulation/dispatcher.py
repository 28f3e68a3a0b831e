"""The dispatcher's real core, behind a stand-in for the waiting calls of `dispatcher/server.py`."""

import collections

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dispatcher.core import Dispatcher
from dataservice.dispatcher.state import State
from dataservice.errors import DataServiceError
from simulation.world import Party

WORKER_TIMEOUT = 1.5
CLIENT_TIMEOUT = 4.0

_COLLECT_SECONDS = 0.25


class SimulatedDispatcher(Party):
    def __init__(self, world, network, journal=None):
        super().__init__(world, "dispatcher")
        self._network = network
        state = None
        if journal is not None:
            state = State()
            for update in journal:
                state.apply(update)
        self.core = Dispatcher(world.clock, WORKER_TIMEOUT, CLIENT_TIMEOUT, state)
        self.calls = {}
        """Those that it has not answered."""
        self._waiting = collections.defaultdict(dict)
        """By topic and call, the function that tries to answer."""
        self._latest_lease_call = {}
        network.dispatcher = self
        self.after(_COLLECT_SECONDS, self._collect, world.now)

    def kill(self):
        """Returns what a journal would hold."""
        self.is_alive = False
        for call in self.calls:
            call.fail()
        return list(self.core.state.snapshot())

    def _collect(self, scheduled_at):
        was_frozen = self.world.now - scheduled_at >= 2 * _COLLECT_SECONDS
        if not was_frozen:
            self.core.collect()
        self.after(_COLLECT_SECONDS, self._collect, self.world.now)

    def receive(self, call):
        self.world.note(self, call.method, "from", call.caller.name, call.request)
        self._try(call, lambda: getattr(self, call.method)(call, call.request))

    def _try(self, call, attempt):
        """Returns whether the call is answered."""
        try:
            response = attempt()
        except DataServiceError as error:
            response = error.with_traceback(None)
        if response is not None:
            self.calls.pop(call, None)
            self._network.answer(call, response)
        return response is not None

    def _poll(self, call, topic, seconds, attempt):
        response = attempt(not seconds)
        if response is None:
            self._waiting[topic][call] = attempt
            self.after(min(seconds, WORKER_TIMEOUT / 3), self._try_again, topic, call, True)
        return response

    def _try_again(self, topic, call, is_last_try):
        attempt = self._waiting[topic].get(call)
        if attempt is not None and self._try(call, lambda: attempt(is_last_try)):
            del self._waiting[topic][call]

    def after_event(self):
        changed = self.core.changed
        while changed:
            topics = [topic for topic in self._waiting if topic in changed]
            changed.clear()
            for topic in topics:
                calls = list(self._waiting[topic])
                self.world.rng.shuffle(calls)
                for call in calls:
                    self._try_again(topic, call, False)

    # The calls

    def RegisterDataset(self, call, request):
        return pb.RegisterDatasetResponse(dataset_id=self.core.register_dataset(request))

    def GetDatasetDef(self, call, request):
        return self.core.get_dataset_def(request.dataset_id)

    def GetOrCreateJob(self, call, request):
        return pb.GetOrCreateJobResponse(job_client_id=self.core.get_or_create_job(request))

    def ReleaseJobClient(self, call, request):
        self.core.release_job_client(request.job_client_id)
        return pb.Empty()

    def GetTasks(self, call, request):
        def attempt(is_last_try):
            response = self.core.get_tasks(request)
            has_news = response.version != request.known_version or response.may_merge > request.may_merge
            return response if is_last_try or has_news else None

        self.core.check_in(request)
        return self._poll(call, self.core.job_of(request.job_client_id), request.wait_seconds, attempt)

    def JoinSession(self, call, request):
        return self.core.join_session(request)

    def ClaimSplits(self, call, request):
        return self.core.claim_splits(request)

    def GetSplit(self, call, request):
        key = self.core.open(request)
        self._latest_lease_call[key, request.task_id] = call

        def attempt(is_last_try):
            if self._latest_lease_call[key, request.task_id] is not call:
                return pb.GetSplitResponse()
            return self.core.get_split(request, key, is_last_try)

        return self._poll(call, key, request.wait_seconds, attempt)

    def WorkerHeartbeat(self, call, request):
        worker_id = self.core.register_worker(request.worker)

        def attempt(is_last_try):
            response = self.core.worker_news(worker_id, set(request.current_tasks))
            return response if is_last_try or response.new_tasks or response.tasks_to_delete else None

        return self._poll(call, worker_id, request.wait_seconds, attempt)

    def WorkerUpdate(self, call, request):
        self.core.worker_update(request)
        return pb.Empty()
