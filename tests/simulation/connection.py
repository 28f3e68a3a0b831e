"""A connection between a reader and a worker. The reader's end acts as `rpc.connection.Connection` does."""

import collections
from typing import NamedTuple

from dataservice._native.frame import Frame
from dataservice._native.memory import Buffer, Loan
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.rpc.connection import Reply
from dataservice.wire.messages import picked
from simulation.network import Pipe

_REPEATABLE_ACTIONS = {"ack_split", "awaited", "passed", "claims", "close"}


class Message(NamedTuple):
    """From the worker."""

    head: bytes
    payload: bytes | None = None
    file: object = None
    borrower: int | None = None
    loan: object = None


class Connection:
    def __init__(self, network, party, worker, shares_memory, on_reply, on_closed):
        self._network = network
        self.party = party
        self.worker = worker
        self.shares_memory = shares_memory
        self.transport = "shm" if shares_memory else "tcp"
        self.closed = False
        self.retired = False
        self._on_reply = on_reply
        self._on_closed = on_closed
        self._files = {}
        self._loans = []
        self._unread = collections.deque()
        self._is_copying = False
        self.number = len(network.connections)
        network.connections.append(self)
        self.to_reader = Pipe(network, party, self._receive, lambda: self._receive(None))
        self.to_worker = Pipe(network, worker, *worker.accept(self))

    def __hash__(self):
        return self.number  # so that the order of a set replays

    def send(self, request):
        data = request.SerializeToString()
        self.to_worker.send(data)
        if request.WhichOneof("action") in _REPEATABLE_ACTIONS and self._network.repeats():
            self.to_worker.send(data)

    def post(self, message, is_action=False):
        self.send(GetElementRequest.FromString(message))

    post_at_once = post

    def flush(self):
        """`post` keeps nothing back."""

    def _receive(self, message):
        self._unread.append(message)
        self._read()

    def _read(self):
        while self._unread and not self._is_copying:
            message = self._unread.popleft()
            if self.closed:
                drop(message)
            elif message is None:
                self.close()
            else:
                self._handle(message)

    def _handle(self, message):
        response = GetElementResponse.FromString(message.head)
        self._network.world.note(self.party, "from", self.worker.name, response)
        if response.file_follows:
            self._files[response.task_id] = message.file, message.borrower
            return
        if response.task_ended:
            self._close_file(response.task_id)
        if not response.slot_bytes:
            self._on_reply(self, Reply(response, None if message.payload is None else Frame(message.payload)))
        elif response.read_only and response.HasField("part"):
            self._is_copying = True  # which takes time, and the process may be frozen meanwhile
            self.party.after(self._network.delay(), self._finish_copy, response, [self._borrow(response, message.loan)])
        else:
            self._on_reply(self, Reply(response, self._borrow(response, message.loan)))

    def _finish_copy(self, response, lent):
        frame = Frame(bytes(picked(lent.pop(), response.part, Buffer.allocate).data))
        self._is_copying = False
        self._on_reply(self, Reply(response, frame))
        self._read()

    def _borrow(self, response, loan):
        opened = self._files[response.task_id]
        returned = GetElementRequest(returned=[{"task_id": response.task_id, "slot": response.slot}])
        self._loans.append(loan)

        def give_back(_):
            loan.end()
            self._loans.remove(loan)
            if self._files.get(response.task_id) is opened:
                self.to_worker.send(returned.SerializeToString())

        return Frame(Loan(opened[0].slots[response.slot], response.slot_bytes, give_back))

    def _close_file(self, task_id):
        if task_id in self._files:
            file, borrower = self._files.pop(task_id)
            file.descriptors.discard(borrower)

    def close(self):
        if self.closed:
            return
        self.closed = True
        self.to_worker.close()
        self.to_reader.lose_messages()
        self.to_reader.is_closed = True
        while self._unread:
            drop(self._unread.popleft())
        for task_id in list(self._files):
            self._close_file(task_id)
        if self.party.is_alive:
            self._on_closed(self)

    def reader_died(self):
        self.close()
        for loan in self._loans:
            loan.end()

    def cut(self):
        self.to_reader.cut()
        self.to_worker.cut()


def drop(message):
    """The reader will never see it."""
    if message is not None and message.loan is not None:
        message.loan.end()
    if message is not None and message.file is not None:
        message.file.descriptors.discard(message.borrower)
