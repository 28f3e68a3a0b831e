"""Brings an executor the elements of earlier stages that its run needs."""

import collections
import itertools
import json
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataservice import pickling
from dataservice._native.decode import FrameReader
from dataservice._protos.executor_pb2 import Command
from dataservice._protos.types_pb2 import Endpoints, LeaseInputs
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.addresses import Address, Positions
from dataservice.dataset.primitives.inputs import Chunk, Inputs, Stream
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.step import Need
from dataservice.errors import DataLoss, DataServiceError, Unavailable
from dataservice.reader.delivery import Shifted
from dataservice.rpc.connection import Connection, connect
from dataservice.wire.messages import address_of, elements_of, error_of

_IDLE_SECONDS = 30.0
_WATCH_SECONDS = 0.25


class _Selected:
    """A frame that holds only the elements that were asked for, under the indices that they had."""

    def __init__(self, elements: FrameReader, indices: list[int]) -> None:
        self._elements, self._places = elements, {index: place for place, index in enumerate(indices)}

    def __getitem__(self, index: int) -> Any:
        return self._elements[self._places[index]]

    def origin(self, index: int) -> int:
        return self._elements.origin(self._places[index])


@dataclass
class _Order:
    """What to ask of one worker, and the chunks that its answers fill."""

    fetch: GetElementRequest.Fetch = field(default_factory=GetElementRequest.Fetch)
    chunks: list[tuple[Address, Chunk, int]] = field(default_factory=list)


def _gather(need: Need, wanted: dict[Address, list[Positions]]) -> None:
    step, positions, scope = need
    if isinstance(step, Boundary):
        wanted[step.address(scope)].append(positions)
    elif not step.indexed:
        for earlier in step.needs(positions, scope):
            _gather(earlier, wanted)


class _Watchdog:
    """Closes the connection that the executor waits on, if that stays silent."""

    def __init__(self) -> None:
        self.watched: tuple[Connection, float] | None = None
        self._thread: threading.Thread | None = None

    def watch(self, connection: Connection, timeout: float) -> None:
        self.watched = connection, timeout
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="dataservice-watchdog", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            before = self.watched
            time.sleep(_WATCH_SECONDS)
            if before is not None and before is self.watched:
                before[0].watch(before[1])


_watchdog = _Watchdog()


class Fetcher:
    """For one task. It keeps its connections to the workers that hold inputs, and makes each within `connecting`."""

    def __init__(self, connecting: Callable[[], AbstractContextManager[None]]) -> None:
        self._connecting = connecting
        self._connections: dict[int, Connection] = {}
        self._used_at: dict[int, float] = {}

    def fetch(self, stage: Stage, run: Command.Run) -> Inputs:
        inputs = Inputs()
        if not stage.boundaries:
            return inputs
        lease = LeaseInputs.FromString(run.inputs)
        inputs.notes = json.loads(lease.notes)
        wanted: dict[Address, list[Positions]] = collections.defaultdict(list)
        positions = stage.positions(range(run.first_split, run.first_split + run.splits), run.end)
        _gather(Need(stage.head, positions, Scope(address_of(run.address), inputs)), wanted)
        orders: dict[int, _Order] = collections.defaultdict(_Order)
        for table in lease.streams:
            if (address := address_of(table.address)) in wanted:
                stream = inputs.streams[address] = _stream(address, table)
                for number, indices in stream.by_chunk(np.sort(np.concatenate(wanted[address]))):
                    order = orders[table.task_ids[number]]
                    offset = table.offsets[number]
                    order.chunks.append((address, stream.chunks[number], offset))
                    elements = [index + offset for index in indices] if offset else indices
                    order.fetch.parts.add(
                        address=table.address, first_split=table.first_splits[number], elements=elements
                    )
        holders = {holder.task_id: holder.endpoints for holder in lease.holders}
        now = time.monotonic()
        self._used_at |= dict.fromkeys(orders, now)
        for task_id in [task_id for task_id, at in self._used_at.items() if now - at > _IDLE_SECONDS]:
            del self._used_at[task_id]  # its worker may have gone, which only a use would show
            if task_id in self._connections:
                self._connections.pop(task_id).finish()
        try:
            self._exchange(orders, holders, run)
        except DataServiceError:
            self.close()  # answers may still be on their way
            raise
        finally:
            _watchdog.watched = None
        return inputs

    def _exchange(self, orders: dict[int, _Order], holders: dict[int, Endpoints], run: Command.Run) -> None:
        for task_id, order in orders.items():
            if task_id not in holders:
                raise Unavailable("a worker that held an earlier stage's output has left")
            if task_id not in self._connections:
                with self._connecting():
                    self._connections[task_id] = connect(holders[task_id], run.transport, run.compression)
            self._connections[task_id].send(GetElementRequest(task_id=task_id, session=run.session, fetch=order.fetch))
        for task_id, order in orders.items():
            _watchdog.watch(self._connections[task_id], run.timeout_seconds)
            for (address, chunk, offset), part in zip(order.chunks, order.fetch.parts, strict=True):
                response, frame = self._connections[task_id].receive()
                while not response.task_id:  # the answer to a ping
                    response, frame = self._connections[task_id].receive()
                if frame is None:
                    raise error_of(response.error) if response.HasField("error") else Unavailable("a task has ended")
                if (frame.address, frame.first_split) != (address, part.first_split):
                    raise DataLoss("a worker sent another split than it was asked for")
                if response.read_only or list(part.elements) == list(range(len(frame))):
                    chunk.content = Shifted(elements_of(frame), offset) if offset else elements_of(frame)
                else:
                    chunk.content = _Selected(elements_of(frame), [index - offset for index in part.elements])

    def return_slots(self) -> None:
        for connection in self._connections.values():
            connection.flush()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].finish()


def _stream(address: Address, table: LeaseInputs.Stream) -> Stream:
    stream, edges = Stream(address), [*table.starts, table.known]
    stream.known, stream.failure = table.known, pickling.loads(table.failure) if table.failure else None
    stream.chunks = [Chunk(stop - start, None, start=start) for start, stop in itertools.pairwise(edges)]
    return stream
