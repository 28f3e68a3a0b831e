"""The three kinds of session that have one reader at a time: a loader's, and two for `WorkerClient`."""

from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.errors import DataServiceError
from dataservice.wire.messages import Selection, address_of, error_message
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.streams import HeldFrame
from dataservice.worker.core.task import LocalTask


class PushSession(LocalSession):
    """Frames go to the reader as they are finished, and count against the budget until it acks them."""

    def __init__(
        self, task: LocalTask, siblings: dict[int, LocalSession], request: GetElementRequest, reader: Reader
    ) -> None:
        subscribe = request.subscribe
        address = address_of(subscribe.address)
        super().__init__(task, siblings, request.session, address, subscribe.first_split, subscribe.start)
        self._reader = reader
        self.compression = reader.compression

    def _deliver(self, first: int) -> None:
        frame = self.root.held[first]
        response = self._response()
        response.records = frame.records
        self._reader.hand_over(response, frame.slot)

    def _pass_on(self, response: pb.GetSplitResponse) -> None:
        if response.skips or response.end_of_splits:
            self._reader.tell(self._news(self.number, response))

    def readers(self) -> list[Reader]:
        return [self._reader]

    def ack(self, first: int) -> None:
        self.root.drop(first)
        self._after_change()

    def reader_left(self, reader: Reader) -> bool:
        return reader is self._reader

    def close(self, error: DataServiceError | None) -> None:
        super().close(error)
        if error is not None:
            response = self._response()
            response.error.CopyFrom(error_message(error))
            self._reader.tell(response)


@dataclass
class Pull:
    """A call that waits for one answer."""

    reader: Reader
    request_id: int
    start: int = 0
    stop: int = ENDLESS
    is_for_round: bool = False
    """If there is no such element, the sequence has ended."""


class PullSession(LocalSession):
    """Each call gets the next split that this task has."""

    def __init__(
        self, task: LocalTask, siblings: dict[int, LocalSession], number: int, address: Address, first_split: int = 0
    ) -> None:
        super().__init__(task, siblings, number, address, first_split)
        self._pulls: list[Pull] = []
        self._served_up_to_failure: set[int] = set()

    def _root_run_length(self) -> int:
        return 1

    def pull(self, pull: Pull) -> None:
        self._pulls.append(pull)
        self._after_change()

    def _next_split(self) -> int | None:
        return min((*self.root.held, *self.root.running, *(work.first for work in self.root.queue)), default=None)

    def _after_change(self) -> None:
        while self._pulls:
            first = self._next_split()
            if first in self.root.held:
                self._serve(self._pulls.pop(0), first, self.root.held[first])
            elif first is None and self._has_all_leases:
                self._tell_end(self._pulls.pop(0))
            else:
                break
        super()._after_change()

    def _serve(self, pull: Pull, split: int, frame: HeldFrame) -> None:
        response = self._response(pull.request_id)
        if not frame.has_failed:
            pull.reader.hand_over(response, frame.slot)
        elif frame.elements and split not in self._served_up_to_failure:  # the error waits for the next call
            self._served_up_to_failure.add(split)
            pull.reader.send_copy(response, frame.slot, Selection(split, list(range(frame.elements)), with_notes=False))
            return
        else:
            pull.reader.send_copy(response, frame.slot, Selection(split, [], with_notes=True))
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


class SplitRead(PullSession):
    """One split, which is kept so that reads of it can be repeated."""

    @property
    def is_idle(self) -> bool:
        return not self._pulls

    def _next_split(self) -> int | None:
        exists = self.split_count is None or self.first_split < self.split_count
        return self.first_split if exists else None

    def _splits_wanted(self) -> int:
        return 1 if self.root.is_empty else 0

    def next_call(self) -> pb.GetSplitRequest | None:
        return super().next_call() if self.root.is_empty else None

    def _serve(self, pull: Pull, split: int, frame: HeldFrame) -> None:
        elements = list(range(frame.elements)[pull.start : pull.stop])
        reaches_failure = frame.has_failed and pull.stop > frame.elements
        if pull.is_for_round and not elements and not reaches_failure:
            self._tell_end(pull)
            return
        selection = Selection(split, elements, with_notes=reaches_failure)
        pull.reader.send_copy(self._response(pull.request_id), frame.slot, selection)
