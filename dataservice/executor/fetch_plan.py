"""Works out which elements of earlier stages a run needs from which task, and puts the answers in their places."""

import collections
import itertools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataservice import pickling
from dataservice._native.decode import FrameReader
from dataservice._native.frame import Frame
from dataservice._protos.executor_pb2 import Command
from dataservice._protos.types_pb2 import LeaseInputs
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.addresses import Address, Positions
from dataservice.dataset.primitives.inputs import Chunk, Inputs, Stream
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.step import Need
from dataservice.errors import DataLoss, Unavailable
from dataservice.wire.messages import Shifted, address_of, elements_of, error_of


class _Selected:
    """A frame that holds only the elements that were asked for, under the indices that they had."""

    def __init__(self, elements: FrameReader, indices: list[int]) -> None:
        self._elements = elements
        self._places = {index: place for place, index in enumerate(indices)}

    def __getitem__(self, index: int) -> Any:
        return self._elements[self._places[index]]

    def origin(self, index: int) -> int:
        return self._elements.origin(self._places[index])


class _Wanted(NamedTuple):
    """Some elements of one frame, and the chunk that they fill."""

    address: Address
    first_split: int
    elements: list[int]
    offset: int
    """How many elements at the frame's start another frame has given."""
    chunk: Chunk


@dataclass
class TaskFetch:
    """What to ask of one task. It answers each part of the request in order."""

    request: GetElementRequest
    unanswered: collections.deque[_Wanted] = field(default_factory=collections.deque)

    def on_reply(self, response: GetElementResponse, frame: Frame | None) -> None:
        if not response.task_id:  # the answer to a ping
            return
        if frame is None:
            raise error_of(response.error) if response.HasField("error") else Unavailable("a task has ended")
        address, first_split, elements, offset, chunk = self.unanswered.popleft()
        if (frame.address, frame.first_split) != (address, first_split):
            raise DataLoss("a worker sent another split than it was asked for")
        is_whole_frame = response.read_only or elements == list(range(len(frame)))
        if not is_whole_frame:
            chunk.content = _Selected(elements_of(frame), [index - offset for index in elements])
        elif offset:
            chunk.content = Shifted(elements_of(frame), offset)
        else:
            chunk.content = elements_of(frame)


class FetchPlan:
    """For a run of a stage that has earlier stages. `inputs` can be read once every task has answered."""

    def __init__(self, stage: Stage, run: Command.Run) -> None:
        lease = LeaseInputs.FromString(run.inputs)
        self.inputs = Inputs()
        self.inputs.notes = json.loads(lease.notes)
        self.holders = {holder.task_id: holder.endpoints for holder in lease.holders}
        self.by_task: dict[int, TaskFetch] = {}
        self._session = run.session
        wanted: dict[Address, list[Positions]] = collections.defaultdict(list)
        positions = stage.positions(range(run.first_split, run.first_split + run.splits), run.end)
        _gather(Need(stage.head, positions, Scope(address_of(run.address), self.inputs)), wanted)
        for table in lease.streams:
            address = address_of(table.address)
            if address in wanted:
                self._add_stream(address, table, np.sort(np.concatenate(wanted[address])))

    def check_holders(self) -> None:
        if not self.by_task.keys() <= self.holders.keys():
            raise Unavailable("a worker that held an earlier stage's output has left")

    def _add_stream(self, address: Address, table: LeaseInputs.Stream, positions: Positions) -> None:
        stream = self.inputs.streams[address] = _stream(address, table)
        for number, indices in stream.by_chunk(positions):
            task_id = table.task_ids[number]
            first_split = table.first_splits[number]
            offset = table.offsets[number]
            elements = [index + offset for index in indices] if offset else indices
            if task_id not in self.by_task:
                self.by_task[task_id] = TaskFetch(GetElementRequest(task_id=task_id, session=self._session))
            fetch = self.by_task[task_id]
            fetch.request.fetch.parts.add(address=table.address, first_split=first_split, elements=elements)
            fetch.unanswered.append(_Wanted(address, first_split, elements, offset, stream.chunks[number]))


def _gather(need: Need, wanted: dict[Address, list[Positions]]) -> None:
    step, positions, scope = need
    if isinstance(step, Boundary):
        wanted[step.address(scope)].append(positions)
    elif not step.indexed:
        for earlier in step.needs(positions, scope):
            _gather(earlier, wanted)


def _stream(address: Address, table: LeaseInputs.Stream) -> Stream:
    stream = Stream(address)
    stream.known = table.known
    stream.failure = pickling.loads(table.failure) if table.failure else None
    edges = [*table.starts, table.known]
    stream.chunks = [Chunk(stop - start, None, start=start) for start, stop in itertools.pairwise(edges)]
    return stream
