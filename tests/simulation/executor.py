"""An executor: it fetches inputs and computes splits with the real code, and takes a random time for that."""

import collections

from dataservice import pickling
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.memory import Arena
from dataservice._protos import types_pb2
from dataservice.dataset.plan.stage import OpenShard
from dataservice.dataset.primitives.inputs import Inputs
from dataservice.dataset.primitives.scope import Scope
from dataservice.errors import DataServiceError, Unavailable
from dataservice.executor.fetch_plan import FetchPlan
from dataservice.wire.messages import address_of, error_message, notes_message
from simulation.connection import Connection
from simulation.dispatcher import WORKER_TIMEOUT
from simulation.world import Party

_ARENA = Arena()


class SimulatedExecutor(Party):
    def __init__(self, worker, number):
        super().__init__(worker.world, f"{worker.name}.e{number}")
        self._worker = worker
        self._network = worker.network
        self._pipeline = worker.pipeline
        self.number = number
        self._commands = collections.deque()
        self._uses = []
        self._current = None
        """The run that it is at: the command, the file and the use of the slot."""
        self._fetch = None
        self._connections = {}
        self._all_connections = []
        self._shards = {}
        self._result_at = 0.0

    def send(self, message, file=None):
        use = None if file is None else file.begin_use(message.run.slot, "run")
        self._uses.append(use)
        self._commands.append((message, file, use))
        self.after(0, self._go_on)

    def kill(self):
        """Returns when its last result reaches the worker."""
        self.is_alive = False
        for use in filter(None, self._uses):
            use.end()
        for connection in self._all_connections:
            connection.reader_died()
        return max(self._result_at, self.world.now)

    def _go_on(self):
        while self._commands and self._current is None:
            command = self._commands.popleft()
            message = command[0]
            if message.HasField("run"):
                self._current = command
                self._begin(message.run)
            else:
                self._shards.pop((message.close_shard.session, address_of(message.close_shard.address)), None)

    # Fetching

    def _begin(self, run):
        stage = self._pipeline.plan.stages[run.address.stage]
        if not stage.boundaries:
            self._compute(Inputs())
            return
        plan = self._fetch = FetchPlan(stage, run)
        try:
            plan.check_holders()
            for task_id, fetch in plan.by_task.items():
                self._connection_to(task_id, plan.holders[task_id].grpc).send(fetch.request)
        except DataServiceError as error:
            self._give_up(plan, error)
            return
        self.after(WORKER_TIMEOUT, self._give_up_if_at, run, Unavailable("nothing came"))
        self._compute_if_fetched()

    def _connection_to(self, task_id, address):
        if task_id not in self._connections:
            holder = self._network.workers[address]
            if not holder.is_alive:
                raise Unavailable("cannot reach the worker")
            shares_memory = holder is self._worker
            self._connections[task_id] = Connection(
                self._network, self, holder, shares_memory, self._on_reply, self._on_closed
            )
            self._all_connections.append(self._connections[task_id])
        return self._connections[task_id]

    def _on_reply(self, connection, reply):
        plan = self._fetch
        if plan is None or reply.response.task_id not in plan.by_task:
            return
        try:
            plan.by_task[reply.response.task_id].on_reply(*reply)
        except DataServiceError as error:
            self._give_up(plan, error)
        else:
            self._compute_if_fetched()

    def _on_closed(self, connection):
        lost = [task_id for task_id, other in self._connections.items() if other is connection]
        for task_id in lost:
            del self._connections[task_id]
            if self._fetch is not None and task_id in self._fetch.by_task:
                self._give_up(self._fetch, Unavailable("the connection closed"))

    def _give_up_if_at(self, run, error):
        if self._fetch is not None and self._current[0].run is run:
            self._give_up(self._fetch, error)

    def _give_up(self, plan, error):
        self._fetch = None
        plan.inputs.streams.clear()
        for connection in list(self._connections.values()):
            connection.close()
        run = self._current[0].run
        unfetched = error_message(Unavailable(str(error)))
        self._finish(types_pb2.Count(address=run.address, first_split=run.first_split, unfetched=unfetched))

    def _compute_if_fetched(self):
        plan = self._fetch
        if not any(fetch.unanswered for fetch in plan.by_task.values()):
            self._fetch = None
            self._compute(plan.inputs)

    # Computing

    def _compute(self, inputs):
        seconds = self._current[0].run.splits * self._worker.split_seconds * (0.5 + self.world.rng.random())
        if self._network.is_faulty and self.world.chance(0.01):
            seconds += self.world.rng.choice([0.3, 0.8, 2.0])
        # The source is read at the start. The program may change it before the run ends.
        self.after(seconds, self._write, inputs, seconds, self._pipeline.source.version)

    def _write(self, inputs, seconds, version):
        message, file, _ = self._current
        run = message.run
        address = address_of(run.address)
        _ARENA.reset()
        writer = FrameWriter(_ARENA, address, run.first_split, pickling.dumps)
        stops_early = self.world.chance(0.1)
        with self._pipeline.source.at(version):
            outcome = self._run_stage(
                run, address, inputs, writer, lambda: stops_early or writer.size >= run.enough_bytes
            )
        inputs.streams.clear()
        notes = notes_message(outcome)
        size = writer.finish(notes.SerializeToString())
        file.write(run.slot, _ARENA.view())
        count = types_pb2.Count(
            address=run.address,
            first_split=run.first_split,
            splits=outcome.splits,
            elements=len(writer),
            bytes=size,
            seconds=seconds,
            shard_ended=outcome.shard_ended,
            notes=notes,
            sizes=Frame(_ARENA.view()).sizes,
        )
        if run.early:
            count.reads.files.add(path=b"source", stamp=str(version))
        self._finish(count)

    def _run_stage(self, run, address, inputs, writer, enough):
        stage = self._pipeline.plan.stages[address.stage]
        splits = range(run.first_split, run.first_split + run.splits)
        if not stage.reads_shards:
            return stage.run(splits, run.end, Scope(address, inputs), writer, enough)
        shard = self._shards.setdefault((run.session, address), OpenShard(stage, address))
        outcome = shard.run(splits, writer, enough)
        if outcome.shard_ended:
            del self._shards[run.session, address]
        return outcome

    def _finish(self, count):
        self._current[2].end()
        self._current = None
        self._result_at = max(self._result_at, self.world.now + self.world.rng.random() * 0.0005)
        self.world.at(self._result_at, self._worker, self._worker.run_ended, self.number, count)
        self.after(0, self._go_on)
