"""The worker's real core, with a shell whose files, executors and connections are simulated."""

import collections
import functools
import itertools
import sys

from dataservice import random_ids
from dataservice._native.frame import Frame
from dataservice._native.memory import Buffer
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives import executor_hook
from dataservice.errors import DataServiceError, Unavailable
from dataservice.executor.verdict import ReadsVerdict
from dataservice.wire.messages import selected
from dataservice.worker.core.crashes import Death
from dataservice.worker.core.requests import ASK_FOR_FRAMES
from dataservice.worker.core.supervisor import Supervisor
from dataservice.worker.core.task import TaskDescription
from simulation.budgets import BudgetCheck
from simulation.connection import Message, drop
from simulation.dispatcher import WORKER_TIMEOUT
from simulation.executor import SimulatedExecutor
from simulation.memory import MemoryFile
from simulation.world import Party

_TICK_SECONDS = 0.1
_RESTING_TICK_SECONDS = 0.5
_DRAIN_SECONDS = 2.0


class _Served:
    """The worker's end of a connection. Like the real threads, it handles and sends one message at a time."""

    def __init__(self, connection):
        self.connection = connection
        self.requests = collections.deque()
        self.is_waiting = False
        self.sends = collections.deque()
        self.borrowers = {}
        """By task, the file and this reader's number in it."""


class SimulatedWorker(Party):
    def __init__(self, world, network, pipeline, name):
        super().__init__(world, name)
        self.network = network
        self.pipeline = pipeline
        rng = world.rng
        self.split_seconds = rng.choice([0.001, 0.004, 0.02, 0.06])
        self.is_draining = False
        endpoints = types_pb2.Endpoints(grpc=name)
        self._info = pb.WorkerInfo(
            worker_id=random_ids.new_id(), address=name, endpoints=endpoints, executors=rng.choice([1, 2])
        )
        cache_bytes = rng.choice([0, 3 << 16, 1 << 30, 1 << 30])
        self.core = Supervisor(self._info, world.clock, cache_bytes, sys.maxsize)
        self._budget_check = BudgetCheck(self.core, cache_bytes)
        self.files = {}
        self.executors = {}
        self._file_numbers = itertools.count()
        self._served = {}
        self._given = {}
        """By task id, the definition that the dispatcher has given."""
        self._delays_commands = world.chance(0.3)
        self._commands_are_scheduled = False
        network.workers[name] = self
        self.after(0, self._beat_for_ever)
        self.after(_TICK_SECONDS, self._tick)

    def freeze(self, seconds):
        super().freeze(seconds)
        if self.world.chance(0.5):
            for executor in self.executors.values():
                executor.freeze(seconds)

    def kill(self, is_noticed=True):
        self.is_alive = False
        for executor in self.executors.values():
            executor.kill()
        for served in self._served.values():
            served.connection.to_reader.close()
        if is_noticed:  # the dispatcher sees the heartbeat end
            dispatcher = self.network.dispatcher
            dispatcher.after(self.network.delay(), dispatcher.core.drop_worker, self._info.worker_id)

    def drain(self):
        self.is_draining = True
        self.after(0, self._leave_if_drained, self.world.now + _DRAIN_SECONDS)

    def _leave_if_drained(self, deadline):
        if self.core.drain() or self.world.now > deadline:
            self.core.say_goodbye()
            self._carry_out_commands()
            self._given = None
            self.after(0.05, self.kill)
        else:
            self.after(0.05, self._leave_if_drained, deadline)

    def kill_executor(self, number):
        executor = self.executors.pop(number, None)
        if executor is not None:
            death = Death("was killed", executor_hook.FETCHING)
            self.world.at(executor.kill(), self, self.core.executor_ended, number, death)

    # The dispatcher

    def _call(self, method, request, done):
        self.network.call(self, method, request, WORKER_TIMEOUT, done)

    def _beat_for_ever(self):
        self._beat(WORKER_TIMEOUT, lambda error: self.after(0.1 if error else 0, self._beat_for_ever))

    def _beat(self, wait_seconds, then):
        def answered(news):
            has_failed = isinstance(news, DataServiceError)
            if not has_failed and self._given is not None:
                self._hear(news)
            then(news if has_failed else None)

        if self._given is not None:
            request = pb.WorkerHeartbeatRequest(worker=self._info, current_tasks=self._given, wait_seconds=wait_seconds)
            self._call("WorkerHeartbeat", request, answered)

    def _hear(self, news):
        for task_id in sorted(news.tasks_to_delete):
            self._given.pop(task_id, None)
            self.core.delete_task(task_id)
        for definition in sorted(news.new_tasks, key=lambda task: task.task_id):
            if definition.task_id not in self._given:
                self._given[definition.task_id] = definition
                self.after(self.network.delay(), self._add_task, definition)

    def _add_task(self, definition):
        if self._given is not None and self._given.get(definition.task_id) is definition:
            file = next(self._file_numbers)
            self.files[file] = MemoryFile()
            description = TaskDescription(definition, self.pipeline.definition, types_pb2.Secrets(), WORKER_TIMEOUT)
            self.core.add_task(description, file)

    def _tick(self):
        self.core.tick({})
        request = self.core.take_progress()
        if self._given is not None and any(task.ended for task in request.tasks):
            self._call("WorkerUpdate", request, lambda _: None)
        self.after(_RESTING_TICK_SECONDS if self.core.is_at_rest else _TICK_SECONDS, self._tick)

    # Readers

    def accept(self, connection):
        """Returns what to call for a message, and at the connection's end."""
        served = self._served[connection.number] = _Served(connection)
        self.core.reader_joined(connection.number, connection.shares_memory, "")
        return functools.partial(self._receive, served), functools.partial(self._receive, served, None)

    def _receive(self, served, data):
        served.requests.append(None if data is None else GetElementRequest.FromString(data))
        if not served.is_waiting:
            self._serve(served)

    def _serve(self, served, has_asked=False):
        served.is_waiting = False
        number = served.connection.number
        while served.requests and not served.is_waiting:
            request = served.requests[0]
            if request is None:
                served.requests.clear()
                served.connection.to_reader.close()
                self.core.reader_left(number)
            elif request.HasField("subscribe") and self._must_await_task(served, request, has_asked):
                served.is_waiting = True
            elif (unchecked := self.core.reads_to_check(request)) is not None:
                served.is_waiting = True
                self.after(
                    self.network.delay(), self._early_work_checked, served, unchecked[0], self._verdict(unchecked[1])
                )
            else:
                self.world.note(self, "from", served.connection.party.name, request)
                self._offer_file(number, request)
                self.core.handle(number, served.requests.popleft())
                self._budget_check.after_event()
                has_asked = False

    def _offer_file(self, number, request):
        if request.WhichOneof("action") in ASK_FOR_FRAMES:
            self.core.offer_file(number, request.task_id)
            self.after_event()

    def _must_await_task(self, served, request, has_asked):
        def asked(error):
            if error is not None:
                self.core.refuse(served.connection.number, served.requests.popleft(), Unavailable(str(error)))
            self._serve(served, has_asked=error is None)

        if request.task_id in self.core.tasks.by_id or self._given is None:
            return False
        if request.task_id in self._given:
            self.after(0.01, self._serve, served, has_asked)
            return True
        if not has_asked:
            self._beat(0, asked)
        return not has_asked

    def _verdict(self, reads):
        is_unchanged = all(file.stamp == str(self.pipeline.source.version) for file in reads.files)
        return ReadsVerdict.UNCHANGED if is_unchanged else ReadsVerdict.CHANGED

    def _early_work_checked(self, served, session, verdict):
        self.core.early_work_checked(session, verdict)
        self._serve(served)

    def run_ended(self, number, count):
        self._budget_check.observe(count)
        if self.core.must_check_reads(number, count):
            self.core.run_ended(number, count, self._verdict(count.reads))
        else:
            self.core.run_ended(number, count)

    # Commands

    def after_event(self):
        """The real shell carries out commands after it has released the lock, so other events may come first."""
        if not self.is_alive:
            return
        self._budget_check.after_event()
        if not self.core.commands or self._commands_are_scheduled:
            return
        if self._delays_commands and self.world.chance(0.3):
            self._commands_are_scheduled = True
            self.after(self.network.delay(), self._carry_out_commands)
        else:
            self._carry_out_commands()

    def _carry_out_commands(self):
        self._commands_are_scheduled = False
        while self.core.commands:
            command = self.core.commands.popleft()
            getattr(self, type(command).__name__)(command)

    def AddSlot(self, command):
        self.files[command.slot.file].add_slot(command.slot.number)

    def FreeSlotMemory(self, command):
        self.files[command.slot.file].free(command.slot.number, command.start)

    def WriteSlot(self, command):
        self.files[command.slot.file].write(command.slot.number, command.data)

    def CheckBorrowers(self, command):
        self.core.borrowers_checked(command.file, list(filter(self.files[command.file].has_let_go, command.borrowers)))

    def CloseFile(self, command):
        self.files.pop(command.file).close()

    def _send_in_order(self, served, send, takes_time=False):
        served.sends.append(send)
        if len(served.sends) > 1:
            return
        if takes_time:
            self.after(self.network.delay(), self._send_queued, served)
        else:
            self._send_queued(served)

    def _send_queued(self, served):
        while served.sends:
            message = served.sends.popleft()()
            served.connection.to_reader.send(message, functools.partial(drop, message))

    def Send(self, command):
        served = self._served[command.reader]
        response = command.response
        loan = None
        if response.slot_bytes:
            file, borrower = served.borrowers[response.task_id]
            loan = file.begin_use(response.slot, "loan" if response.read_only else "owned loan", borrower)
        message = Message(response.SerializeToString(), loan=loan)
        self._send_in_order(served, lambda: message)

    def SendFrame(self, command):
        file = self.files[command.slot.file]
        use = file.begin_use(command.slot.number, "send")

        def send():
            frame = Frame(file.read(command.slot.number, command.size))
            payload = bytes(selected(frame, command.response, command.selection, Buffer.allocate).data)
            use.end()
            self.core.frame_sent(command.slot)
            return Message(command.response.SerializeToString(), payload)

        self._send_in_order(self._served[command.reader], send, takes_time=True)

    def ShareFile(self, command):
        succeeded = not self.world.chance(0.02)
        if succeeded:
            served = self._served[command.reader]
            file = self.files[command.file]
            file.descriptors.add(command.borrower)
            served.borrowers[command.task_id] = file, command.borrower
            head = GetElementResponse(task_id=command.task_id, file_follows=True).SerializeToString()
            self._send_in_order(served, lambda: Message(head, file=file, borrower=command.borrower))
        self.core.file_shared(command, succeeded)

    def ForgetReader(self, command):
        del self._served[command.reader]

    def StartExecutor(self, command):
        assert command.file in self.files
        self.executors[command.executor] = SimulatedExecutor(self, command.executor)

    def StopExecutor(self, command):
        self.kill_executor(command.executor)

    def StartRun(self, command):
        self.world.note(self, "runs on", command.executor, command.message.run)
        if command.executor in self.executors:
            self.executors[command.executor].send(command.message, self.files[command.slot.file])

    def TellExecutor(self, command):
        if command.executor in self.executors:
            self.executors[command.executor].send(command.message)

    def StopTemplate(self, command):
        pass

    def RequestStack(self, command):
        pass

    def ReadStack(self, command):
        self.core.stack_read(command.executor, "")

    def CallGetSplit(self, command):
        self._call("GetSplit", command.request, functools.partial(self.core.leased, command.call))

    def Log(self, command):
        self.world.note(self, command.text)
