"""Serves the coordination calls on a grpc.aio server that someone else owns. Waiting calls cost no thread."""

import asyncio
import logging
import time
from typing import Any

import grpc

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination.call import Call, Outcome
from dataservice.coordination.core import Coordinator
from dataservice.coordination.failure import GroupError
from dataservice.errors import DataServiceError, FailedPrecondition, Internal, Unavailable
from dataservice.rpc.channel import VERSION_KEY
from dataservice.wire.messages import check_version, error_message

logger = logging.getLogger("dataservice.coordination")

_SERVICE = pb.DESCRIPTOR.services_by_name["Coordination"]
_STOPPING = Unavailable("the service was stopped")


class CoordinationService:
    """Its host adds `handlers` to a server, and calls the methods from that server's event loop."""

    def __init__(self) -> None:
        self._core = Coordinator(time.monotonic)
        self._waiting: dict[Call, None] = {}
        self._stopping = False
        methods: dict[str, Any] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                self._handle, getattr(pb, method.input_type.name).FromString, pb.CoordinationReply.SerializeToString
            )
            for method in _SERVICE.methods
        }
        self.handlers = [grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)]

    def collect(self) -> None:
        """Call it about twice a second, but not right after a pause of the host, when heartbeats are still unread."""
        self._core.collect()

    def stop(self) -> None:
        """Call it before the server stops: cancelling the waiting calls would make gRPC complain in every peer."""
        self._stopping = True
        for call in list(self._waiting):
            call.answer(_STOPPING)

    async def _handle(self, request: Any, context: Any) -> pb.CoordinationReply:
        try:
            check_version(dict(context.invocation_metadata()).get(VERSION_KEY))
        except FailedPrecondition as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return _reply(_STOPPING if self._stopping else await self._outcome(request))

    async def _outcome(self, request: Any) -> Outcome:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()

        def deliver(outcome: Outcome) -> None:
            if not future.cancelled():
                future.set_result(outcome)

        call = Call(deliver)
        call.wait_in(self._waiting)
        try:
            self._core.receive(request, call)
        except Exception as error:
            logger.exception("%s failed", type(request).__name__)
            call.answer(Internal(f"the coordination service failed on a {type(request).__name__}: {error!r}"))
        timer = None if call.answered or call.timeout is None else loop.call_later(call.timeout, call.time_out)
        try:
            return await future
        except asyncio.CancelledError:
            call.hang_up()
            raise
        finally:
            if timer is not None:
                timer.cancel()


def _reply(outcome: Outcome) -> pb.CoordinationReply:
    if isinstance(outcome, GroupError):
        return pb.CoordinationReply(group_error=pb.ReportErrorToTask(source=outcome.source, message=str(outcome)))
    if isinstance(outcome, DataServiceError):
        return pb.CoordinationReply(error=error_message(outcome))
    return outcome
