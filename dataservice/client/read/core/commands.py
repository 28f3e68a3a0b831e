"""What a `StreamReader` asks its driver to do."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias

from dataservice._protos.worker_pb2 import GetElementRequest

ConnectionKey: TypeAlias = Hashable
"""Stands for one connection to one worker. A new connection has a new key."""


class Open(NamedTuple):
    """From now on, the reader is given the replies that name this session."""

    session: int


class Close(NamedTuple):
    """The session's replies are dropped, also those that have arrived."""

    session: int


class Send(NamedTuple):
    connection: ConnectionKey
    request: GetElementRequest


class Ack(NamedTuple):
    """Tells a worker that a frame has left its budget. The driver may hold it until the loop comes to that frame."""

    connection: ConnectionKey
    message: bytes


class FlushAcks(NamedTuple):
    """The acks that are on their way must leave before the next `Send`."""

    connection: ConnectionKey


class AnswerReceiver(Protocol):
    def on_answer(self, answer: Any) -> None: ...


class Call(NamedTuple):
    """Calls the dispatcher, to join a session or to claim splits. The receiver gets the response or the error."""

    method: str
    request: Any
    response_type: type
    receiver: AnswerReceiver


class ReportStuck(NamedTuple):
    """A worker has said where an executor has been for long."""

    text: str
    in_setup: bool


class Log(NamedTuple):
    level: int
    text: str


class PollAgain(NamedTuple):
    """There is more to do, without any further event."""


Command: TypeAlias = Open | Close | Send | Ack | FlushAcks | Call | ReportStuck | Log | PollAgain
