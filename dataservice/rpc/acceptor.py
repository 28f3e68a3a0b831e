"""The handshake on a raw socket, in records of a fixed size, before either end reads a message."""

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dataservice.errors import Unavailable
from dataservice.rpc import limits
from dataservice.rpc.handshake import CHALLENGE_SIZE, NONCE_SIZE, PROOF_SIZE, ClientAuth, ServerAuth, new_nonce

MAGIC = b"DSH1"

_SERVICE = "link"
_GREETING_SIZE = len(MAGIC) + NONCE_SIZE
_PAUSE_SECONDS = 0.1


def send_handshake(connection: socket.socket, address: str, advertised: str) -> None:
    """The client's side, within the socket's timeout. The worker hangs up if it dislikes the proof."""
    nonce = new_nonce()
    challenge = b""
    connection.sendall(MAGIC + nonce.encode())
    while len(challenge) < CHALLENGE_SIZE:
        if not (data := connection.recv(CHALLENGE_SIZE - len(challenge))):
            raise Unavailable("the connection closed")
        challenge += data
    credentials = ClientAuth().answer(challenge.decode("latin-1"), _SERVICE, nonce, "worker", address, advertised)
    connection.sendall(credentials.proof.encode().ljust(PROOF_SIZE))


@dataclass
class _PendingConnection:
    deadline: float
    nonce: str = field(default_factory=new_nonce)
    heard: bytes = b""


class Acceptor:
    """Owns the listeners. One thread greets all who connect, so a stranger costs a descriptor for a few seconds."""

    def __init__(
        self, auth: ServerAuth, listeners: list[socket.socket], admit: Callable[[socket.socket], None]
    ) -> None:
        self._auth = auth
        self._listeners = listeners
        self._admit = admit
        self._pending: dict[socket.socket, _PendingConnection] = {}
        """The oldest first."""
        self._selector = selectors.DefaultSelector()
        self._stop_signal, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="accept", daemon=True)

    def start(self) -> None:
        for source in (*self._listeners, self._stop_signal):
            source.setblocking(False)
            self._selector.register(source, selectors.EVENT_READ, source)
        self._thread.start()

    def stop(self) -> None:
        self._stopper.close()
        self._thread.join()
        self._selector.close()
        for source in (*self._listeners, self._stop_signal, *self._pending):
            source.close()

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select(self._drop_overdue()):
                if key.data is self._stop_signal:
                    return
                if key.data in self._listeners:
                    self._accept(key.data)
                elif key.data in self._pending:
                    self._hear(key.data)

    def _drop_overdue(self) -> float | None:
        """Returns the time to the next deadline. In a crowd the oldest goes, so idlers cannot lock readers out."""
        while self._pending:
            connection, pending = next(iter(self._pending.items()))
            left = pending.deadline - time.monotonic()
            if left > 0 and len(self._pending) <= limits.MAX_HANDSHAKES:
                return left
            self._release(connection).close()
        return None

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionError):  # the peer has left already
            return
        except OSError:  # out of descriptors
            if self._pending:
                self._release(next(iter(self._pending))).close()
            else:
                time.sleep(_PAUSE_SECONDS)
            return
        connection.setblocking(False)
        self._pending[connection] = _PendingConnection(time.monotonic() + limits.HANDSHAKE_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _hear(self, connection: socket.socket) -> None:
        pending = self._pending[connection]
        verdict = False
        with contextlib.suppress(OSError):
            if (outcome := self._advance(connection, pending)) is None:
                return
            verdict = outcome
        self._release(connection)
        if verdict:
            self._admit(connection)
        else:
            connection.close()

    def _advance(self, connection: socket.socket, pending: _PendingConnection) -> bool | None:
        """Whether the peer may enter, once that is known."""
        has_greeted = len(pending.heard) >= _GREETING_SIZE
        goal = _GREETING_SIZE + PROOF_SIZE if has_greeted else _GREETING_SIZE
        data = connection.recv(goal - len(pending.heard))
        pending.heard += data
        if not data or not MAGIC.startswith(pending.heard[: len(MAGIC)]):
            return False
        if len(pending.heard) < goal:
            return None
        text = pending.heard.decode("latin-1")
        nonce = text[len(MAGIC) : _GREETING_SIZE]
        proof = text[_GREETING_SIZE:]
        if not proof:
            connection.sendall(self._auth.challenge(_SERVICE, nonce, pending.nonce).encode())
            return None
        return self._auth.is_open or self._auth.signature(_SERVICE, nonce, pending.nonce, proof) is not None

    def _release(self, connection: socket.socket) -> socket.socket:
        del self._pending[connection]
        self._selector.unregister(connection)
        return connection
