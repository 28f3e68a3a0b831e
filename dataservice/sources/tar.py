"""Walks the members of a tar archive, several times as fast as `tarfile`, and on past a damaged header."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512

FILE, OTHER, UNREADABLE, DAMAGE = range(4)
"""Kinds of members. An unreadable one is a link or a sparse file."""

_KINDS = {ord(flag): kind for flags, kind in (("0\x007", FILE), ("12S", UNREADABLE)) for flag in flags}
_WITHOUT_DATA = b"123456"
_LONG_NAME, _LONG_LINK, _PAX = b"LKx"
_MAX_EXTENSION = 1 << 20
_ZEROS = bytes(BLOCK)


class Member(NamedTuple):
    kind: int
    name: str
    start: int
    """Where its first header is."""
    data: int
    size: int

    @property
    def stop(self) -> int:
        return self.data + self.size


def size_in(header: bytes) -> int | None:
    """The size that a header gives, or None if it is no intact header."""
    # Adler's low half is 1 more than the sum of up to 256 bytes. The checksum's own field counts as spaces.
    parts = zlib.adler32(header[:148]), zlib.adler32(header[156:400]), zlib.adler32(header[400:])
    total = (parts[0] & 0xFFFF) + (parts[1] & 0xFFFF) + (parts[2] & 0xFFFF) - 3 + 8 * ord(" ")
    try:
        if len(header) < BLOCK or int(header[148:156].strip(b"\0 "), 8) != total:
            return None
        size = int.from_bytes(header[125:136], "big") if header[124] == 0x80 else _octal(header[124:136])
    except ValueError:
        return None
    return size if 0 <= size < 1 << 56 else None


def _octal(field: bytes) -> int:
    return int(field.strip(b"\0 ") or b"0", 8)


def members(read: Callable[[int, int], bytes]) -> Iterator[Member]:
    """Each stretch that is no member is one of kind DAMAGE. So is a missing end marker, which lies past the end."""
    start = offset = 0
    extended: dict[bytes, bytes] = {}
    zeros = 0
    damaged = False
    while len(header := read(offset, BLOCK)) == BLOCK:
        size = size_in(header)
        if size is None:
            zeros, damaged = (zeros + 1, damaged) if header == _ZEROS else (0, True)
            offset += BLOCK
            continue
        if damaged or zeros == 1:  # two or more zero blocks end an archive, and another may follow
            yield Member(DAMAGE, "", start, offset, 0)
        if damaged or zeros:
            start = offset
            extended = {}
            zeros = 0
            damaged = False
        flag = header[156]
        data = offset + BLOCK
        if flag in (_LONG_NAME, _LONG_LINK, _PAX):
            extension = read(data, size) if size <= _MAX_EXTENSION else None
            try:
                extended.update(_attributes(flag, extension))
            except ValueError:
                damaged = True
            offset = data + size + -size % BLOCK
            continue
        size = 0 if flag in _WITHOUT_DATA else int(extended.get(b"size", size))
        name = extended.get(b"path") or _name(header)
        kind = UNREADABLE if b"GNU.sparse.name" in extended else _KINDS.get(flag, OTHER)
        yield Member(kind, name.decode("utf-8", "surrogateescape"), start, data, size)
        start = offset = data + size + -size % BLOCK
        extended = {}
    if damaged:
        yield Member(DAMAGE, "", start, offset, len(header))
    elif not zeros and (offset or header):
        yield Member(DAMAGE, "", start, offset, BLOCK)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _attributes(flag: int, extension: bytes | None) -> dict[bytes, bytes]:
    if extension is None:
        raise ValueError("too long")
    if flag != _PAX:
        return {b"path": extension.partition(b"\0")[0]} if flag == _LONG_NAME else {}
    found = {}
    offset = 0
    while offset < len(extension):  # each is "length key=value\n"
        space = extension.index(b" ", offset)
        offset += int(extension[offset:space])
        if offset <= space or extension[offset - 1 : offset] != b"\n":
            raise ValueError("wrong length")
        key, _, value = extension[space + 1 : offset - 1].partition(b"=")
        found[key] = value
    if not 0 <= int(found.get(b"size", 0)) < 1 << 56:
        raise ValueError("wrong size")
    return found
