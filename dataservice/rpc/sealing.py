"""Keeps a secret from those who can read a network or a rendezvous store. It does not keep them from changing it."""

import hashlib
import secrets

from dataservice._protos.types_pb2 import Secrets
from dataservice.rpc import tokens

_NONCE_BYTES = 16
_PRIVATE_BITS = 256

# The group ffdhe2048 of RFC 7919.
_GENERATOR = 2
_PRIME = int(
    "FFFFFFFFFFFFFFFFADF85458A2BB4A9AAFDC5620273D3CF1D8B9C583CE2D3695A9E13641146433FBCC939DCE249B3EF97D2FE363"
    "630C75D8F681B202AEC4617AD3DF1ED5D5FD65612433F51F5F066ED0856365553DED1AF3B557135E7F57C935984F0C70E0E68B77"
    "E2A689DAF3EFE8721DF158A136ADE73530ACCA4F483A797ABC0AB182B324FB61D108A94BB2C8E3FBB96ADAB760D7F4681D4F42A3"
    "DE394DF4AE56EDE76372BB190B07A7C8EE0A6D709E02FCE1CDF7E2ECC03404CD28342F619172FE9CE98583FF8E4F1232EEF28183"
    "C3FE3B1B4C6FAD733BB5FCBC2EC22005C58EF1837D1683B2C6F34A26C1B2EFFA886B423861285C97FFFFFFFFFFFFFFFF",
    16,
)


def _masked(data: bytes, key: bytes) -> bytes:
    mask = hashlib.shake_256(key).digest(len(data))
    return (int.from_bytes(data, "little") ^ int.from_bytes(mask, "little")).to_bytes(len(data), "little")


def seal(data: bytes, key: str) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + _masked(data, nonce + key.encode())


def unseal(sealed: bytes, key: str) -> bytes:
    return _masked(sealed[_NONCE_BYTES:], sealed[:_NONCE_BYTES] + key.encode())


class KeyExchange:
    """One side of a Diffie-Hellman exchange. Two sides get the same key from each other's `public` number."""

    def __init__(self) -> None:
        self._private = secrets.randbits(_PRIVATE_BITS) | 1 << _PRIVATE_BITS
        self.public = pow(_GENERATOR, self._private, _PRIME)

    def key(self, their_public: int) -> str:
        if not 1 < their_public < _PRIME - 1:
            raise ValueError("this is not a public number of the group")
        return f"{pow(their_public, self._private, _PRIME):x}"


def sealed_secrets(plain: Secrets, token: tokens.Token) -> Secrets:
    if not plain.id:
        return plain
    return Secrets(id=plain.id, sealed=seal(plain.SerializeToString(), token.sign("secrets")))


def unseal_secrets(given: Secrets) -> None:
    """In place, in a process that a worker has started."""
    if given.sealed:
        assert tokens.handed is not None
        given.ParseFromString(unseal(given.sealed, tokens.handed.sign("secrets")))
