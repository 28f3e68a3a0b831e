"""One schedule: a cluster, a way of reading, and faults at random events."""

import collections
import gc
import itertools
import logging
import random

from dataservice import random_ids
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.client.ranks import Share
from dataservice.client.read.options import ReadOptions
from dataservice.dataset.primitives import seeding
from dataservice.dataset.state.resume import Place
from simulation.client import SimulatedClient
from simulation.dispatcher import CLIENT_TIMEOUT, WORKER_TIMEOUT, SimulatedDispatcher
from simulation.network import Network
from simulation.pipelines import SHAPES, SOURCE, pipeline_of
from simulation.worker import SimulatedWorker
from simulation.world import Party, World

_FAULTY_SECONDS = 12.0
_SECONDS_TO_END = 40.0
_MAX_EVENTS = 200_000


class Outputs:
    """Compares what the loops receive with the inline run."""

    def __init__(self, pipeline, is_ordered):
        self._pipeline = pipeline
        self._is_ordered = is_ordered
        self.versions = {0: 0, 1: 0}
        """By epoch, the version that the source has while that epoch runs."""
        self._received = collections.defaultdict(collections.Counter)

    def _inline(self, epoch):
        return self._pipeline.inline[epoch, self.versions[epoch]]

    def check(self, epoch, position, value):
        inline = self._inline(epoch)
        if self._is_ordered:
            assert inline[position : position + 1] == [value], f"epoch {epoch} has {value} at {position}"
        else:
            self._received[epoch][value] += 1
            assert self._received[epoch][value] <= inline.count(value), f"epoch {epoch} has {value} too often"

    def check_end(self, epoch, count, has_failed):
        assert has_failed == self._pipeline.fails
        if self._is_ordered:
            assert count == len(self._inline(epoch)), f"epoch {epoch} ended after {count} elements"

    def check_complete(self, epochs):
        for epoch in () if self._is_ordered else range(epochs):
            missing = collections.Counter(self._inline(epoch)) - self._received[epoch]
            assert not missing, f"epoch {epoch} lacks {list(missing)}"


class Scenario(Party):
    def __init__(self, seed, trace=None):
        super().__init__(World(seed, trace), "scenario")
        rng = self.world.rng
        self.mode = rng.choice(["sole", "sole", "unordered", "round robin", "round robin", "claims"])
        is_ordered = self.mode in ("sole", "round robin")
        self.shape = rng.choice([shape for shape in SHAPES if is_ordered or shape != "failing"])
        self.pipeline = pipeline_of(self.shape)
        self.epochs = 1 if self.mode == "claims" else rng.choice([1, 1, 2])
        self.outputs = Outputs(self.pipeline, is_ordered)
        self.faults = collections.Counter()
        self._faults_left = rng.choice([0, 1, 2, 3, 4])
        self._fault_rate = rng.choice([0.01, 0.03, 0.1])
        self._changes_source = self.mode in ("sole", "unordered") and self.world.chance(0.5)
        # Without a journal, a claim is known only to the clients that come back in time.
        self._has_journal = self.mode == "claims" or self.world.chance(0.5)
        self._prefetch_bytes = rng.choice([None, None, 1, 2000, 6000])
        self._consumers = rng.choice([2, 3, 5]) if self.mode == "round robin" else 1
        self._names = itertools.count()
        self.network = Network(self.world)
        SimulatedDispatcher(self.world, self.network)
        self.clients = []
        self._replacements_due = 0
        self.world.note(self, self.mode, self.shape, self.epochs, "epochs, budget", self._prefetch_bytes)
        for _ in range(rng.choice([1, 2, 2, 3])):
            self._start_worker()
        for index in range(2 if self.mode == "claims" else self._consumers):
            self._start_client(index if self.mode == "round robin" else 0, Place(0))

    def creation(self):
        request = pb.GetOrCreateJobRequest(processing_mode=types_pb2.DISTRIBUTED_EPOCH)
        if self.mode in ("round robin", "claims"):
            request.job_key.name = "job"
        if self.mode == "round robin":
            request.num_consumers = self._consumers
        return request

    def before_epoch(self, epoch):
        if self._changes_source:
            SOURCE.version = self.outputs.versions[epoch] = 1

    def _start_worker(self):
        SimulatedWorker(self.world, self.network, self.pipeline, f"worker{next(self._names)}")

    def _start_client(self, index, origin):
        options = ReadOptions(
            parallel=False,
            ordered=self.mode != "unordered",
            prefetch_bytes=self._prefetch_bytes,
            timeout=None,
            share=Share(self._consumers, index),
            shared=self.mode in ("round robin", "claims"),
            claiming=self.mode == "claims",
        )
        name = f"client{next(self._names)}"
        self.clients.append(SimulatedClient(self.world, self.network, self, name, options, origin))

    # Running

    def run(self):
        world = self.world
        calm_from = world.now + _FAULTY_SECONDS
        while self._replacements_due or not all(client.is_done for client in self.clients):
            self._step(calm_from + _SECONDS_TO_END, "the run does not end")
            if world.now > calm_from:
                self.network.is_faulty = False
            elif self._faults_left and world.rng.random() < self._fault_rate:
                self._strike()
        self.outputs.check_complete(self.epochs)
        self._check_clean_up()

    def _step(self, deadline, complaint):
        assert self.world.now < deadline, complaint
        assert self.world.events < _MAX_EVENTS, complaint
        self.world.step()

    def _check_clean_up(self):
        self.network.is_faulty = False
        for client in self.clients:
            client.after(0, client.job.close)
        deadline = self.world.now + _SECONDS_TO_END
        while any(worker.files for worker in self._workers()):
            self._step(deadline, "a memory file is never closed")

    # Faults

    def _workers(self):
        return [worker for worker in self.network.workers.values() if worker.is_alive]

    def _strike(self):
        fault = self.world.rng.choice(
            [
                *[self.cut_connection] * 3,
                *[self.kill_worker, self.drain_worker, self.freeze_worker, self.add_worker, self.kill_executor],
                *[self.kill_dispatcher, self.freeze_dispatcher],
                *[self.kill_client, self.freeze_client, self.freeze_all_clients],
            ]
        )
        if fault():
            self._faults_left -= 1
            self.faults[fault.__name__] += 1

    def _pick(self, fault, candidates):
        if not candidates:
            return None
        chosen = self.world.rng.choice(candidates)
        self.world.note(self, "FAULT:", fault, getattr(chosen, "name", ""))
        return chosen

    def _pause(self, timeout):
        return self.world.rng.choice([0.2, 0.6 * timeout, 1.3 * timeout])

    def cut_connection(self):
        connections = [one for one in self.network.connections if not one.closed and one.worker.is_alive]
        if connection := self._pick("cut a connection", connections):
            connection.cut()
        return connection

    def kill_worker(self):
        if worker := self._pick("kill", self._workers()):
            worker.kill(is_noticed=self.world.chance(0.7))
            self.after(self.world.rng.choice([0, 0.5]), self._start_worker)
        return worker

    def drain_worker(self):
        if worker := self._pick("drain", [worker for worker in self._workers() if not worker.is_draining]):
            worker.drain()
            self.after(self.world.rng.choice([0, 0.5]), self._start_worker)
        return worker

    def freeze_worker(self):
        if worker := self._pick("freeze", self._workers()):
            worker.freeze(self._pause(WORKER_TIMEOUT))
        return worker

    def add_worker(self):
        self._start_worker()
        return True

    def kill_executor(self):
        if worker := self._pick("kill an executor of", [worker for worker in self._workers() if worker.executors]):
            worker.kill_executor(self.world.rng.choice(list(worker.executors)))
        return worker

    def kill_dispatcher(self):
        if dispatcher := self._pick("kill", [self.network.dispatcher] if self.network.dispatcher.is_alive else []):
            journal = dispatcher.kill()
            seconds = self.world.rng.choice([0.05, 0.5])
            self.after(seconds, SimulatedDispatcher, self.world, self.network, journal if self._has_journal else None)
        return dispatcher

    def freeze_dispatcher(self):
        self._pick("freeze", [self.network.dispatcher]).freeze(self._pause(WORKER_TIMEOUT))
        return True

    def _reading_clients(self):
        return [client for client in self.clients if not client.is_done and client.frozen_until <= self.world.now]

    def _client_pause(self):
        # A named job ends with its last client, and its claims are then forgotten.
        return 0.5 if self.mode == "claims" else self._pause(CLIENT_TIMEOUT)

    def freeze_client(self):
        if client := self._pick("freeze", self._reading_clients()):
            client.freeze(self._client_pause())
        return client

    def freeze_all_clients(self):
        self.world.note(self, "FAULT: freeze all clients")
        seconds = self._client_pause()
        for client in self.clients:
            client.freeze(seconds)
        return True

    def kill_client(self):
        """It resumes from a checkpoint. Only an ordered loop has one, and a claiming client leaves in good order."""
        client = None if self.mode == "unordered" else self._pick("kill", self._reading_clients())
        if client is not None and self.mode == "claims":
            client.leave_epoch()
            self._replacements_due += 1
            self._replace_once_handed_back(client)
        elif client is not None:
            place = client.kill()
            self.clients.remove(client)
            if place.epoch:
                self.before_epoch(place.epoch)
            self._start_client(client.options.share.index, place)
        return client

    def _replace_once_handed_back(self, client):
        if client.job.client.member.handed_back:
            self.after(0.1, self._replace_once_handed_back, client)
        else:
            self._replacements_due -= 1
            self._start_client(0, Place(0))


def run(seed, trace=None):
    """Raises if an invariant breaks. Returns the scenario."""
    former_generator = random_ids.generator
    random_ids.generator = random.Random(seed)
    SOURCE.version = 0
    logging.disable(logging.WARNING)
    gc.disable()  # a collection would return loans at a time that does not replay
    try:
        with seeding.generators_kept():
            scenario = Scenario(seed, trace)
            scenario.run()
        return scenario
    except Exception as error:
        raise AssertionError(f"seed {seed}: {type(error).__name__}: {error}") from error
    finally:
        gc.enable()
        logging.disable(logging.NOTSET)
        random_ids.generator = former_generator
