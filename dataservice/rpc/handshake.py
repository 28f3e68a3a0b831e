"""How a client and a server show each other that they hold one token, without sending it.

1. The client sends a nonce.
2. The server sends a *challenge*: its own nonce and a digest of its address, signed along with the client's nonce.
3. The client finds the token that made that signature, and signs both nonces: its *proof*.
4. Over gRPC, which reconnects unseen, each call carries the proof and each answer a *signature*.

Every signature names the service, so what a stranger learns on a dead worker's port opens no dispatcher.
"""

import hashlib
import hmac
import ipaddress
import os
import secrets
import socket
import zlib
from dataclasses import dataclass, field

from dataservice.errors import DataLoss, Unauthenticated, Unavailable
from dataservice.rpc import tokens
from dataservice.rpc.addresses import split_address
from dataservice.rpc.tokens import Token
from dataservice.wire.environment import TOKEN_VARIABLE

INSECURE_VARIABLE = "DATASERVICE_INSECURE"
NONCE_KEY = "dataservice-nonce"
PROOF_KEY = "dataservice-proof"
CHALLENGE_KEY = "dataservice-challenge"
SIGNATURE_KEY = "dataservice-receipt"
NONCE_SIZE = 32
PROOF_SIZE = 64
CHALLENGE_SIZE = 158

# The words of the handshake never change, so that a peer of another release gets as far as the version check.
_SIGNATURE_LABEL = "receipt"
_NO_CLUSTER = "-" * 32


def new_nonce() -> str:
    return secrets.token_hex(NONCE_SIZE // 2)


def same(ours: str, theirs: str) -> bool:
    return hmac.compare_digest(ours.encode(), theirs.encode(errors="replace"))


def _digest(address: str) -> str:
    return hashlib.sha256(address.encode()).hexdigest()[:16]


def _checksum(*words: str) -> str:
    """Tells damage on the way, in either direction, from another token."""
    return f"{zlib.crc32(' '.join(words).encode(errors='replace')):08x}"


@dataclass(frozen=True)
class Credentials:
    """What a client has after the handshake. It is empty for a server that checks no token."""

    nonce: str = ""
    proof: str = field(default="", repr=False)
    signature: str = field(default="", repr=False)


def _credentials(token: Token, service: str, client_nonce: str, server_nonce: str) -> Credentials:
    words = service, client_nonce, server_nonce
    return Credentials(client_nonce, token.sign("proof", *words), token.sign(_SIGNATURE_LABEL, *words))


class ClientAuth:
    """The client's side. It keeps to `token`, or else to the first of this process's tokens that a server shows."""

    def __init__(self, token: Token | None = None) -> None:
        self.token = token

    def answer(
        self, challenge: str, service: str, nonce: str, noun: str, address: str, advertised: str | None = None
    ) -> Credentials:
        """With `advertised`, the server must be the one that goes by that address, and not a relay to another."""
        peer = f"the {noun} at {address}"
        fields = challenge.split(",")
        if len(fields) != 6 or fields[-1] != _checksum(service, nonce, *fields[:-1]):
            raise DataLoss(f"the greeting of {peer} arrived damaged")
        server_nonce, cluster, name, is_open, signature, _ = fields
        if advertised is not None and name != _digest(advertised):
            raise Unavailable(f"another server answers in place of {peer}")
        tried = []
        for token in [self.token] if self.token else tokens.candidates(cluster if cluster.isalnum() else ""):
            if same(token.sign("challenge", service, nonce, server_nonce, name), signature):
                self.token = token
                return _credentials(token, service, nonce, server_nonce)
            tried.append(token.source)
        if is_open == "1":
            if os.environ.get(INSECURE_VARIABLE) == "1" or not (self.token or _expects_token(address)):
                return Credentials()
            raise Unauthenticated(
                f"{peer} checks no token, so it could be anybody's. To use it anyway, set {INSECURE_VARIABLE}=1"
            )
        held = f"does not accept the token in {tried[-1]}" if tried else "needs a token, and this process has none"
        raise Unauthenticated(
            f"{peer} {held}. Put the service's token in {TOKEN_VARIABLE}, or name its file in {tokens.FILE_VARIABLE}"
        )


def _expects_token(address: str) -> bool:
    """On loopback, any user of the machine could listen and claim to need none."""
    if tokens.explicit() is not None:
        return True
    try:
        found = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
    except OSError:
        return True
    hosts = [ipaddress.ip_address(entry[4][0]) for entry in found]
    return any(host.is_loopback or host.is_unspecified for host in hosts)


class ServerAuth:
    """The server's side. An open one lets everybody in.

    Unless its token was `given`, a worker takes on the one that its dispatcher shows, which may be a LocalCluster's.
    """

    def __init__(self, token: Token, *, given: bool = True, is_open: bool = False) -> None:
        self._token = token
        self.is_open = is_open
        self.upstream = ClientAuth(token if given else None)
        self.advertised = ""

    @property
    def token(self) -> Token:
        return self.upstream.token or self._token

    def challenge(self, service: str, client_nonce: str, server_nonce: str) -> str:
        token = self.token
        name = _digest(self.advertised)
        signature = token.sign("challenge", service, client_nonce, server_nonce, name)
        fields = server_nonce, token.cluster or _NO_CLUSTER, name, str(int(self.is_open)), signature
        return ",".join([*fields, _checksum(service, client_nonce, *fields)])

    def signature(self, service: str, client_nonce: str, server_nonce: str, proof: str) -> str | None:
        """None, unless the proof is right."""
        credentials = _credentials(self.token, service, client_nonce, server_nonce)
        return credentials.signature if same(credentials.proof, proof) else None

    def admits(self, token: str) -> bool:
        """For a client that sends the token itself, such as a health probe or a browser."""
        return self.is_open or self.token.matches(token)
