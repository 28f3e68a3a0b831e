"""The service that ranks on several machines form by themselves, so that a pipeline is computed once for all.

A rank gets the same elements from this service as from its own machine's workers. So each rank decides alone which of
them it reads from. It *leaves* the service when that has been out of reach for a while. If only the dispatcher was out
of reach, the rank looks for it again before a later epoch.
"""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable

from dataservice import linux
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.read.meter import Meter
from dataservice.client.rendezvous import Invitation, Rendezvous
from dataservice.client.services import ServiceAddress, Trouble, tending
from dataservice.cluster.machine_part import Membership
from dataservice.cluster.node import NodeCluster
from dataservice.errors import DataServiceError, Unavailable
from dataservice.integrations.announcements import value_announcements_of
from dataservice.integrations.world import World
from dataservice.rpc import tokens
from dataservice.rpc.addresses import split_address
from dataservice.rpc.channel import Channel

logger = logging.getLogger("dataservice")

PATIENCE_SECONDS = 20.0
"""Longer than a dispatcher takes to drop the worker of a lost machine."""

_CONNECT_SECONDS = 3.0
_LOOK_AGAIN_SECONDS = 30.0

_formed: dict[tuple[int, World, int | None], "RankService | None"] = {}
_forming = threading.Lock()


def service_of_ranks(world: World, executors: int | None) -> "RankService | None":
    """Joins it if need be. None if the ranks have no such service, or this rank cannot use it now."""
    store = value_announcements_of(world) if len(world.neighbours) < world.size else None
    if store is None or not store.host:
        return None
    key = os.getpid(), world, executors
    with _forming:
        if key not in _formed:
            _formed[key] = None
            try:
                _formed[key] = _form(Rendezvous(world, store, f"service {executors}"), world, executors)
            except DataServiceError as error:
                _report_going_alone(str(error))
        service = _formed[key]
    return service if service is not None and service.is_usable() else None


def _report_going_alone(cause: str) -> None:
    logger.warning(
        "the ranks' machines cannot share their work: %s. This machine goes on alone, with the same batches, and "
        "computes all of each streamed, filtered or packed pipeline",
        cause,
    )


def _form(rendezvous: Rendezvous, world: World, executors: int | None) -> "RankService | None":
    host = rendezvous.own_address()
    if host is None:
        return None
    if not rendezvous.is_leader():
        invitation = rendezvous.await_invitation()
        if invitation.failure:
            raise Unavailable(f"the dispatcher did not start: {invitation.failure}")
        return RankService(invitation, host, _daemon(invitation, world, executors))
    invitation = Invitation("", linux.machine(), secrets.token_hex(32))
    daemon = _daemon(invitation, world, executors)
    daemon.membership = Membership(host, "", has_dispatcher=True)
    try:
        invitation = invitation._replace(dispatcher=daemon.ensure())
    except DataServiceError as error:
        rendezvous.invite_all(invitation._replace(failure=str(error)))
        raise
    rendezvous.invite_all(invitation)
    return RankService(invitation, host, daemon)


def _daemon(invitation: Invitation, world: World, executors: int | None) -> NodeCluster:
    token = tokens.Token(invitation.token, "the ranks' rendezvous")
    return NodeCluster(token.sign("node daemon"), executors, len(world.neighbours), token)


class RankService:
    def __init__(self, invitation: Invitation, host: str, daemon: NodeCluster) -> None:
        self._dispatcher = invitation.dispatcher
        self._token = tokens.Token(invitation.token, "the ranks' rendezvous")
        self._daemon = daemon
        daemon.membership = Membership(host, invitation.dispatcher, invitation.machine == linux.machine())
        tokens.remember(invitation.dispatcher, invitation.token)
        self.joins = 0
        """How often this rank has joined it."""
        self._has_left = True
        self._look_at = 0.0

    def is_usable(self) -> bool:
        """Before an epoch."""
        if self._has_left and time.monotonic() < self._look_at:
            return False
        try:
            if self._has_left and not (self._daemon.membership and self._daemon.membership.has_dispatcher):
                self._probe()
            self._daemon.ensure()
        except DataServiceError as error:
            self._leave(str(error), for_good=False)
            return False
        self.joins += self._has_left
        self._has_left = False
        return True

    def _probe(self) -> None:
        host, port = split_address(self._dispatcher)
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        except OSError as error:
            raise Unavailable(
                f"TCP port {port} of {host}, the dispatcher's, cannot be reached ({error.strerror or error}). "
                "Each machine needs to reach free ports of the others, as for NCCL and Gloo"
            ) from None
        with contextlib.closing(Channel("Dispatcher", self._dispatcher)) as channel:  # a stranger may have the port now
            channel.call("GetWorkers", pb.Empty(), pb.GetWorkersResponse, PATIENCE_SECONDS)

    def _leave(self, cause: str, for_good: bool) -> None:
        if not self._has_left or not self._look_at:
            _report_going_alone(cause)
        self._has_left = True
        self._look_at = float("inf") if for_good else time.monotonic() + _LOOK_AGAIN_SECONDS
        if for_good:
            self._daemon.withdraw()

    def address(self, meter: Meter, own_machine: Callable[[], ServiceAddress]) -> ServiceAddress:
        """For one job. `own_machine` gives the address to move to when this rank leaves."""
        restart = tending(meter, self._daemon.note_progress, self._daemon.ensure)

        def on_trouble(trouble: Trouble) -> ServiceAddress | None:
            if not self._has_left:
                try:
                    restart()
                except DataServiceError as error:
                    self._leave(str(error), for_good=True)
            if not self._has_left and time.monotonic() - trouble.since > PATIENCE_SECONDS:
                self._leave(trouble.cause, for_good=trouble.is_of_worker)
            return own_machine() if self._has_left else None

        return ServiceAddress(self._dispatcher, replacement=on_trouble, token=self._token)
