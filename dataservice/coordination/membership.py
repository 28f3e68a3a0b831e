"""A task's side of one incarnation: its connection, its heartbeats, and the first error that it learns of."""

import contextlib
import copy
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination.call import Outcome
from dataservice.coordination.failure import GroupError
from dataservice.errors import Cancelled, DataServiceError, DeadlineExceeded, NotFound, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.wait_reports import WaitReports
from dataservice.wire.messages import error_of

logger = logging.getLogger("dataservice.coordination")

MARGIN = 5.0
"""How much longer than the service's timeout a call waits, so that the service's better message wins."""

_BEATS_PER_TIMEOUT = 3
_RETRY_SECONDS = 0.1
_LATE_SECONDS = 1.0

Callback = Callable[[DataServiceError], object]


class Membership:
    """Thread-safe. It owns one thread, which sends the heartbeats and runs the callbacks."""

    def __init__(self, address: str, registration: pb.RegisterTaskRequest) -> None:
        self._title = f"task {registration.task} of group {registration.group!r}"
        self._heartbeat_timeout = registration.heartbeat_timeout
        self._incarnation = registration.incarnation = secrets.randbits(63) + 1
        self._channel = Channel("Coordination", address, noun="coordination service")
        self._changed = threading.Condition()
        self._error: DataServiceError | None = None
        self._callbacks: list[Callback] = []
        self._watched = self._lost = self._leaving = self._closed = False
        self._thread = threading.Thread(target=self._run, name="dataservice-heartbeat", daemon=True)
        try:
            self._register(registration)
            # The service answers one heartbeat when it holds the next. From then on it sees our connection close.
            self._beat()
            self._beat()
            with self._changed:
                self._changed.wait_for(lambda: self._watched or self._error)
            self._thread.start()
        except BaseException:
            self.close()
            raise

    @property
    def has_left(self) -> bool:
        return self._closed

    def check(self) -> None:
        if self._error is not None:
            raise copy.copy(self._error)  # threads must not share a traceback

    def on_error(self, callback: Callback) -> None:
        with self._changed:
            error = self._error
            if error is None:
                self._callbacks.append(callback)
        if error is not None:
            callback(copy.copy(error))

    def call(self, name: str, request: Any) -> pb.CoordinationReply:
        self.check()
        outcome = self._exchange(name, request)
        if isinstance(outcome, DataServiceError):
            self.check()
            raise outcome
        return outcome

    def leave(self, name: str, request: Any) -> None:
        """Makes a last call and closes, whatever comes of it. Later ones do nothing."""
        with self._changed:
            if self._leaving:
                return
            self._leaving = True
        try:
            if not self._lost:
                outcome = self._exchange(name, request)
                if isinstance(outcome, DataServiceError):
                    self._fail(outcome)
        finally:
            self.close()

    def close(self) -> None:
        with self._changed:
            self._leaving = self._closed = True
            self._changed.notify_all()
        self._channel.close()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _register(self, request: pb.RegisterTaskRequest) -> None:
        began = time.monotonic()
        timeout = request.timeout
        reports = WaitReports(began=0.0)
        while True:
            try:
                reply = self._channel.call("RegisterTask", request, pb.CoordinationReply, request.timeout + MARGIN)
                break
            except Unavailable as error:
                waited = time.monotonic() - began
                if waited >= timeout:
                    raise Unavailable(f"{self._title} could not join within {timeout:g} s: {error}") from None
                if reports.is_due(waited):
                    logger.warning("%s has been waiting for %.0f s: %s", self._title, waited, error)
            request.timeout = timeout - waited
            time.sleep(_RETRY_SECONDS)
        if isinstance(outcome := _outcome_of(reply), DataServiceError):
            raise outcome

    def _exchange(self, name: str, request: Any) -> Outcome:
        """Waits on a condition and not in gRPC, so that the loss of the service ends the wait, as does Ctrl-C."""
        outcomes: list[Outcome] = []

        def done(result: Outcome) -> None:
            with self._changed:
                outcomes.append(self._absorb(result))
                self._changed.notify_all()

        request.incarnation = self._incarnation
        deadline = getattr(request, "timeout", self._heartbeat_timeout) + MARGIN
        try:
            pending = self._channel.begin(name, request, pb.CoordinationReply, deadline, done)
        except Cancelled:
            return self._left()
        try:
            with self._changed:
                self._changed.wait_for(lambda: outcomes or self._lost or self._closed)
                return outcomes[0] if outcomes else self._left()
        finally:
            pending.cancel()

    def _absorb(self, result: Outcome) -> Outcome:
        """Keeps what a result says about the group or the service."""
        if isinstance(result, Cancelled):  # by us
            return self._left()
        outcome = _outcome_of(result)
        if isinstance(outcome, GroupError):
            self._fail(outcome)
        elif isinstance(result, DataServiceError) or isinstance(outcome, Unavailable | NotFound):
            outcome = Unavailable(
                f"{self._title} lost the coordination service: {outcome}. "
                "Its group is gone, so start the tasks again once the service runs"
            )
            # When the shutdown barrier passes, the service forgets us and may stop. The last call's result decides.
            if not self._leaving or isinstance(result, DeadlineExceeded):
                self._lost = True
                self._fail(outcome)
        return outcome

    def _fail(self, error: DataServiceError) -> None:
        with self._changed:
            if self._error is None and not self._closed:
                self._error = error
            self._changed.notify_all()

    def _left(self) -> Cancelled:
        return Cancelled(f"{self._title} has left it. Make a new Agent to join again")

    def _beat(self) -> None:
        deadline = self._heartbeat_timeout + MARGIN
        sent_at = time.monotonic()

        def done(result: Outcome) -> None:
            # A deadline that is noticed late means that this process was frozen. The next heartbeat learns the rest.
            overslept = isinstance(result, DeadlineExceeded) and time.monotonic() - sent_at > deadline + _LATE_SECONDS
            with self._changed:
                if not overslept:
                    self._absorb(result)
                if not self._watched:
                    self._watched = True
                    self._changed.notify_all()

        request = pb.TaskHeartbeatRequest(incarnation=self._incarnation, knows_error=self._error is not None)
        self._channel.begin("Heartbeat", request, pb.CoordinationReply, deadline, done)

    def _run(self) -> None:
        """Goes on beating in a failed group, which tells its latecomers of the error while a task is left."""
        told = False

        def has_news() -> bool:
            return self._closed or self._lost or (self._error is not None and not told)

        while True:
            with self._changed:
                self._changed.wait_for(has_news, self._heartbeat_timeout / _BEATS_PER_TIMEOUT)
                error = self._error
                over = self._closed or self._lost
            if over:
                self._channel.close()
            else:
                with contextlib.suppress(Cancelled):
                    self._beat()
            if error is not None and not told:
                told = True
                self._tell(error)
            if over:
                return

    def _tell(self, error: DataServiceError) -> None:
        for callback in self._callbacks:
            try:
                callback(copy.copy(error))
            except Exception:
                logger.exception("an on_error callback of %s failed", self._title)


def _outcome_of(result: Outcome) -> Outcome:
    if isinstance(result, DataServiceError):
        return result
    if result.HasField("group_error"):
        return GroupError(result.group_error.message, result.group_error.source)
    return error_of(result.error) if result.HasField("error") else result
