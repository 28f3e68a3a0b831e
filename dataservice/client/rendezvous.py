"""Lets the ranks of a run agree on one dispatcher and its token, through the store in which they have met.

Theory of operation
-------------------

No step needs all ranks, since some may never build a loader. The first rank to claim the name "leader" makes the token
and starts the dispatcher. Every other rank publishes a public number. A thread of the leader answers each with an
*invitation*, which is sealed with the key that only those two can work out. So whoever reads the store learns neither
the token nor the port. Whoever can write to it can already send pickles to every rank.

A rank's address is that of its route to the store's host. On that host itself, the route may be loopback. A rank there
takes its route to another rank's address instead.
"""

import atexit
import contextlib
import ipaddress
import json
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from dataservice.errors import Unavailable
from dataservice.integrations.announcements import ValueAnnouncements
from dataservice.integrations.world import World
from dataservice.rpc import sealing

_ADDRESS_SECONDS = 10.0
_INVITATION_SECONDS = 60.0
_FIRST_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.5
_ANY_PORT = 9

Value = TypeVar("Value")


class Invitation(NamedTuple):
    dispatcher: str
    machine: str
    """The one that has the dispatcher."""
    token: str
    failure: str = ""
    """Why the leader has no dispatcher."""


def _await(known: Callable[[], Value | None], seconds: float) -> Value | None:
    deadline = time.monotonic() + seconds
    pause = _FIRST_POLL_SECONDS
    while (value := known()) is None and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_POLL_SECONDS)
    return value


def _route_to(host: str) -> str:
    """This machine's address towards that host. No packet is sent."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"this machine has no route to {host!r}, where the ranks have met: {error}") from None


class Rendezvous:
    """`name` tells the services of one run apart."""

    def __init__(self, world: World, store: ValueAnnouncements, name: str) -> None:
        self._world = world
        self._store = store
        self._name = name
        self._exchange = sealing.KeyExchange()
        self._stopped = threading.Event()

    def own_address(self) -> str | None:
        """None if no rank on another machine has shown itself."""
        own = ipaddress.ip_address(_route_to(self._store.host))
        self._store.publish(f"{self._name}/addresses", 0 if own.is_loopback else int(own))
        if not own.is_loopback:
            return str(own)
        other = _await(self._address_of_another, _ADDRESS_SECONDS)
        return _route_to(str(ipaddress.ip_address(other))) if other else None

    def _address_of_another(self) -> int | None:
        """0 if every rank has only loopback."""
        addresses = self._store.published(f"{self._name}/addresses").values()
        return max(addresses) if any(addresses) or len(addresses) == self._world.size else None

    def is_leader(self) -> bool:
        own = f"{self._exchange.public:x}"
        return self._store.claim(f"{self._name}/leader", own) == own

    def await_invitation(self) -> Invitation:
        self._store.publish(f"{self._name}/requests", self._exchange.public)
        sealed = _await(self._own_invitation, _INVITATION_SECONDS)
        leader = self._store.claimed(f"{self._name}/leader")
        if not sealed or not leader:
            raise Unavailable("the rank that was to start the dispatcher has not answered")
        text = sealing.unseal(bytes.fromhex(sealed), self._exchange.key(int(leader, 16)))
        return Invitation(*json.loads(text))

    def _own_invitation(self) -> str | None:
        """Empty if none will come."""
        sealed = self._store.claimed(f"{self._name}/invitation {self._exchange.public % 2**64}")
        if sealed != "":
            return sealed or ""
        return None if self._store.claimed(f"{self._name}/closed") == "" else ""

    def invite_all(self, invitation: Invitation) -> None:
        """In the background, until every rank has had one or this program ends."""
        self._store.publish(f"{self._name}/requests", 0)
        thread = threading.Thread(target=self._invite, args=(invitation,), name="dataservice-invite", daemon=True)
        thread.start()
        atexit.register(self._stop, thread)

    def _stop(self, thread: threading.Thread) -> None:
        """The store's native code would abort the program if the interpreter ended in one of its calls."""
        self._stopped.set()
        thread.join(_ADDRESS_SECONDS)

    def _invite(self, invitation: Invitation) -> None:
        text = json.dumps(invitation).encode()
        invited = {self._world.rank}
        pause = _FIRST_POLL_SECONDS
        with contextlib.suppress(RuntimeError):  # the store has ended
            while len(invited) < self._world.size:
                is_last_look = self._stopped.wait(pause)
                pause = min(1.2 * pause, _LONGEST_POLL_SECONDS)
                requests = self._store.published(f"{self._name}/requests")
                for rank in requests.keys() - invited:
                    invited.add(rank)
                    pause = _FIRST_POLL_SECONDS
                    sealed = sealing.seal(text, self._exchange.key(requests[rank]))
                    self._store.claim(f"{self._name}/invitation {requests[rank] % 2**64}", sealed.hex())
                if is_last_look or not requests:
                    self._store.claim(f"{self._name}/closed", "yes")
                    return
