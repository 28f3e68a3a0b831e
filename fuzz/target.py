"""What a target is, and memory in which AddressSanitizer sees a read of one byte too many."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dataservice import errors
from dataservice._native.memory import Buffer

_poison = ctypes.CDLL(None)["__asan_poison_memory_region"]
_poison.argtypes, _poison.restype = (ctypes.c_void_p, ctypes.c_size_t), None


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]
    inputs: int
    """In the short run."""
    seal: Callable[[bytes], bytes] = bytes
    """Puts the checksums right."""
    words: Sequence[bytes] = ()
    """Worth inserting."""
    refusals: tuple[type[Exception], ...] = ()
    """What it raises by contract, for its caller to add the file and the place."""

    def is_clear(self, error):
        ours = isinstance(error, errors.DataServiceError) and not isinstance(error, errors.Internal)
        return ours or type(error) in self.refusals


def exact_buffer(data):
    view = memoryview(Buffer.allocate(len(data)))
    view[:] = data
    return view


def forbid_end(view, size):
    """No native code may touch the last bytes of this `exact_buffer` from now on."""
    _poison(view.obj.address + len(view) - size, size)


def exact_bytes(data):
    """A copy whose closing NUL, which would hide an overread, may not be touched."""
    copy = bytes(bytearray(data))
    if len(copy) > 1:  # shorter ones are shared
        _poison(id(copy) + bytes.__basicsize__ - 1 + len(copy), 1)
    return copy
