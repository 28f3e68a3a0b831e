"""A call as the state machine sees it: something to answer once, now or later."""

from collections.abc import Callable
from typing import Any

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination import limits
from dataservice.errors import Cancelled, DataServiceError

Outcome = pb.CoordinationReply | DataServiceError

DONE = pb.CoordinationReply()


class Call:
    """Its owner calls `time_out()` after `timeout` seconds, if there is one, and `hang_up()` if the caller goes."""

    def __init__(self, deliver: Callable[[Outcome], object]) -> None:
        self.timeout: float | None = None
        self.answered = False
        self.on_timeout: Callable[[], None] | None = None
        self.on_hang_up: Callable[[], None] | None = None
        self._deliver = deliver
        self._waiting_in: list[dict[Call, Any]] = []

    def set_timeout(self, seconds: float) -> None:
        self.timeout = limits.seconds("timeout", seconds)

    def wait_in(self, calls: "dict[Call, Any]", note: object = None) -> None:
        """Stays in `calls` until it is answered."""
        calls[self] = note
        self._waiting_in.append(calls)

    def answer(self, outcome: Outcome) -> None:
        if not self.answered:
            self.answered = True
            for calls in self._waiting_in:
                calls.pop(self, None)
            self.on_timeout = self.on_hang_up = None
            self._deliver(outcome)

    def time_out(self) -> None:
        if self.on_timeout is not None:
            self.on_timeout()

    def hang_up(self) -> None:
        if self.on_hang_up is not None:
            self.on_hang_up()
        self.answer(Cancelled("the caller has gone"))


def answer_all(calls: dict[Call, Any], outcome: Outcome) -> None:
    for call in list(calls):
        call.answer(outcome)
