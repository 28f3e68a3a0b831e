"""Finds out what a run read, when it is computed early: before the loop has begun its epoch.

The program may rewrite a file between two epochs, so early work is used only if all that it read is unchanged.
An executor lists the files that Python code opened in the run, and those that were open already. It cannot list what
came over a connection, from another process, or from a file that native code opened. It notices those reads, and
reports the list as incomplete. The supervisor checks the list when the epoch begins.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from types import FrameType

from dataservice._protos import types_pb2
from dataservice.dataset.file_reads import FileReads, Stamp, stamp_of
from dataservice.dataset.fingerprint import is_installed

_MAX_FILES = 20_000
_FIRST_OWN_DESCRIPTOR = 3  # after the standard streams
_COUNTERS = "/proc/self/io"

_own_sockets: set[str] = set()
_is_connecting = False


def _descriptors() -> Iterator[tuple[str, str, bool]]:
    """For each open descriptor: its path under /proc, what it refers to, and whether it can be read."""
    for number in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{number}"
        if int(number) >= _FIRST_OWN_DESCRIPTOR:
            with contextlib.suppress(OSError):  # it was closed meanwhile
                yield link, os.readlink(link), bool(os.lstat(link).st_mode & stat.S_IRUSR)


def _sockets() -> set[str]:
    return {target for _, target, _ in _descriptors() if target.startswith("socket:")}


def note_own_sockets() -> None:
    """Before any user code runs."""
    _own_sockets.update(_sockets())


@contextlib.contextmanager
def own_connection() -> Iterator[None]:
    """The sockets that are made meanwhile belong to dataservice, and not to user code."""
    global _is_connecting
    before = _sockets()
    _is_connecting = True
    try:
        yield
    finally:
        _is_connecting = False
        _own_sockets.update(_sockets() - before)


def _bytes_read() -> tuple[int, int] | None:
    """What this process had read from files and pipes before this call, and after it."""
    try:
        with open(_COUNTERS, "rb", buffering=0) as file:
            text = file.read(4096)
    except OSError:
        return None
    count = int(text.split()[1])
    return count, count + len(text)


class RunReads(FileReads):
    """For one run in an executor."""

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp | None] = {}
        self._readable_bytes = 0
        """The most that the run can have read from the files that it is known to have had open."""
        self._is_complete = True

    def on_read(self, path: str, caller: FrameType) -> None:
        stamp = stamp_of(path)
        self._readable_bytes += stamp.size if stamp else 0
        absolute = os.path.abspath(path)
        if not (is_installed(absolute) or absolute.startswith("/proc/")):
            self._stamps.setdefault(absolute, stamp)

    def on_leaving_process(self) -> None:
        if not _is_connecting:
            self._is_complete = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        self._note_open_descriptors()
        before = _bytes_read()
        try:
            with self.watching():
                yield
        finally:
            after = _bytes_read()
            if before is None or after is None or after[0] - before[1] > self._readable_bytes:
                self._is_complete = False

    def _note_open_descriptors(self) -> None:
        for link, target, is_readable in _descriptors():
            if target.startswith("socket:") and target not in _own_sockets:
                self._is_complete = False
            has_name = target.startswith("/") and not target.endswith(" (deleted)")
            if is_readable and has_name and (stamp := stamp_of(link)) is not None:
                self._readable_bytes += stamp.size
                self._stamps[target] = stamp

    def message(self) -> types_pb2.Reads:
        if not self._is_complete or len(self._stamps) > _MAX_FILES:
            return types_pb2.Reads(incomplete=True)
        reads = types_pb2.Reads()
        for path, stamp in self._stamps.items():
            reads.files.add(path=os.fsencode(path), stamp=_text_of(stamp))
        return reads


def _text_of(stamp: Stamp | None) -> str:
    return "" if stamp is None else " ".join(map(str, stamp))


def is_unchanged(reads: types_pb2.Reads) -> bool:
    if reads.incomplete:
        return False
    files = {(file.path, file.stamp) for file in reads.files}
    return all(_text_of(stamp_of(os.fsdecode(path))) == stamp for path, stamp in files)
