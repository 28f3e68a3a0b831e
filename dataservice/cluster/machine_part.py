"""One machine's part of the service that a run's ranks have formed: a worker, and on one machine the dispatcher."""

import contextlib
from typing import NamedTuple

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.cluster.local import EmbeddedCluster, _Server
from dataservice.errors import DataServiceError
from dataservice.rpc import tokens
from dataservice.rpc.addresses import split_address

_CALL_SECONDS = 2.0


class Membership(NamedTuple):
    host: str
    """This machine's address on the interface that the run uses."""
    dispatcher: str
    """Empty if this machine is to start it on a free port."""
    has_dispatcher: bool


class MachinePart(EmbeddedCluster):
    """In a node daemon, which has been handed the service's token."""

    def __init__(self, executors: int, membership: Membership) -> None:
        self._membership = membership
        super().__init__(executors)

    def _new_token(self) -> tokens.Token:
        assert tokens.handed is not None
        return tokens.handed

    @property
    def _together(self) -> bool:
        return False

    def _worker(self) -> _Server:
        return _Server("worker", f"--executors={self._executors}", f"--host={self._membership.host}")

    def _begin(self, workers: int, dispatcher_flags: list[str]) -> None:
        host, dispatcher, has_dispatcher = self._membership
        if has_dispatcher:
            port = split_address(dispatcher)[1] if dispatcher else 0
            super()._begin(workers, [f"--host={host}", f"--port={port}"])
        else:
            self._address = dispatcher
            self._await(self._start([self._worker()]))

    def is_in_use(self) -> bool:
        """Whether any rank still has a job. Those on other machines may be behind."""
        from dataservice.rpc.channel import Channel  # gRPC is slow to import, and other daemons never need it

        with contextlib.suppress(DataServiceError), contextlib.closing(Channel("Dispatcher", self._address)) as channel:
            return bool(channel.call("GetOverview", pb.GetOverviewRequest(), pb.Overview, _CALL_SECONDS).jobs)
        return False
