"""The three ways in which a session's frames reach a sole reader."""

from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.errors import DataServiceError
from dataservice.wire.messages import error_message
from dataservice.worker.session import Reader, Selection, Session
from dataservice.worker.streams import Held
from dataservice.worker.task import Task


@dataclass
class Pull:
    """A call that waits for one answer."""

    reader: Reader
    request_id: int
    start: int = 0
    stop: int = ENDLESS
    single: bool = False
    """For a round: where there is no such element, the sequence has ended."""


class Followed(Session):
    """Frames go to the reader as they are finished, and count against the budget until it takes them."""

    def __init__(
        self, task: Task, number: int, address: Address, follow: GetElementRequest.Subscribe, reader: Reader
    ) -> None:
        super().__init__(task, number, address, follow.first_split, follow.start)
        self._reader, self.compression = reader, reader.compression

    def _deliver(self, first: int) -> None:
        response, held = self._response(), self.root.held[first]
        response.records = held.records
        self._reader.hand_over(response, held.slot)

    def _pass_on(self, response: pb.GetSplitResponse) -> None:
        if response.skips or response.end_of_splits:
            self._reader.tell(self.news(self.number, response))

    def audience(self) -> list[Reader]:
        return [self._reader]

    def taken(self, first: int) -> None:
        self.root.drop(first)
        self._settle()

    def reader_left(self, reader: Reader) -> bool:
        return reader is self._reader

    def close(self, error: DataServiceError | None) -> None:
        super().close(error)
        if error is not None:
            message = self._response()
            message.error.CopyFrom(error_message(error))
            self._reader.tell(message)


class Pulled(Session):
    """Each call gets the next split that this task has."""

    def __init__(self, task: Task, number: int, address: Address, first_split: int = 0) -> None:
        super().__init__(task, number, address, first_split)
        self._pulls: list[Pull] = []
        self._half_served: set[int] = set()

    def _root_run_length(self) -> int:
        return 1

    def pull(self, pull: Pull) -> None:
        self._pulls.append(pull)
        self._settle()

    def _next_split(self) -> int | None:
        return min((*self.root.held, *self.root.running, *(work.first for work in self.root.queue)), default=None)

    def _settle(self) -> None:
        root = self.root
        while self._pulls:
            first = self._next_split()
            if first in root.held:
                self._serve(self._pulls.pop(0), first, root.held[first])
            elif first is None and self._leased_all:
                self._tell_end(self._pulls.pop(0))
            else:
                break
        super()._settle()

    def _serve(self, pull: Pull, split: int, held: Held) -> None:
        response = self._response(pull.request_id)
        if not held.failed:
            pull.reader.hand_over(response, held.slot)
        elif held.elements and split not in self._half_served:  # the error waits for the next call
            self._half_served.add(split)
            pull.reader.show(response, held.slot, Selection(split, list(range(held.elements)), False), whole=False)
            return
        else:
            pull.reader.show(response, held.slot, Selection(split, [], True), whole=False)
        self.root.drop(split)

    def _tell_end(self, pull: Pull) -> None:
        response = self._response(pull.request_id)
        response.end_of_sequence = True
        pull.reader.tell(response)

    def reader_left(self, reader: Reader) -> bool:
        self._pulls = [pull for pull in self._pulls if pull.reader is not reader]
        return False

    def close(self, error: DataServiceError | None) -> None:
        super().close(error)
        if error is None:
            return
        for pull in self._pulls:
            response = self._response(pull.request_id)
            response.error.CopyFrom(error_message(error))
            pull.reader.tell(response)


class Addressed(Pulled):
    """One split, which is kept so that reads of it can be repeated."""

    @property
    def idle(self) -> bool:
        return not self._pulls

    def _next_split(self) -> int | None:
        return self.first_split if self.split_count is None or self.first_split < self.split_count else None

    def _wanted(self) -> int:
        return int(not (self.root.queue or self.root.running or self.root.held))

    def next_call(self) -> pb.GetSplitRequest | None:
        return super().next_call() if self._wanted() else None

    def _serve(self, pull: Pull, split: int, held: Held) -> None:
        elements = list(range(held.elements)[pull.start : pull.stop])
        fails = held.failed and pull.stop > held.elements
        if pull.single and not elements and not fails:
            self._tell_end(pull)
        else:
            pull.reader.show(self._response(pull.request_id), held.slot, Selection(split, elements, fails), whole=False)
