"""A checksum on each gRPC message, since TCP's own lets damage through.

It is the message's last field, with a number that no message uses, so a protobuf parser ignores it.
The dispatcher and its callers require it.
"""

from typing import Any

from dataservice._native.link import crc32c
from dataservice.errors import DataLoss

_TAG = b"\xfd\xff\xff\xff\x0f"  # field 2**29 - 1, fixed32
_SIZE = len(_TAG) + 4


def with_checksum(data: bytes) -> bytes:
    return data + _TAG + (crc32c(data) if data else 0).to_bytes(4, "little")


def without_checksum(data: bytes, required: bool = False) -> bytes:
    body = data[:-_SIZE]
    if data[-_SIZE:-4] != _TAG and not required:
        return data
    if with_checksum(body) != data:
        raise DataLoss("a message arrived damaged")
    return body


def serialize(message: Any) -> bytes:
    return with_checksum(message.SerializeToString())
