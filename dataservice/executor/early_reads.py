"""Finds out what a run read, when it is computed early: before the loop has begun its epoch.

The program may rewrite a file between two epochs, so early work is used only if all that it read is unchanged.
An executor lists the files that Python code opened in the run, those that were open already, and those that the code
names. It cannot list what came over a connection, from another process, or from a file that native code opened. It
notices those reads, and reports the list as incomplete. The supervisor checks the list when the epoch begins.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from types import FrameType

from dataservice import linux
from dataservice._protos import types_pb2
from dataservice.dataset.plan.fingerprint import QuickWalk, is_installed
from dataservice.dataset.plan.named_files import NamedFiles
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.file_reads import FileReads, Stamp, counted_paths, stamp_of
from dataservice.executor.verdict import ReadsVerdict

_MAX_FILES = 20_000
_MAX_WALKED_VALUES = 5000
_WRITE_BACK_NS = 60 * 10**9
_OWN_NAME = re.compile("[0-9a-f]{32}|[0-9a-f]{64}")  # a record index or a blob, which is written once
_MAX_NAMED_FILES = 256

_own_sockets: set[str] = set()
_is_connecting = False


def _sockets() -> set[str]:
    return {target for _, target, _ in linux.open_files() if target.startswith("socket:")}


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


def named_files(stage: Stage) -> list[str]:
    """The paths that the stage's code names. It may test for those files, or have native code map them."""
    walk = QuickWalk(_MAX_WALKED_VALUES)
    for step in stage.steps:
        if not step.known_by_arguments:
            walk.of(step.code)
    paths = (path for path in NamedFiles(walk).candidates() if not os.path.isdir(path))
    existing_first = sorted(paths, key=lambda path: not os.path.exists(path))
    return [os.path.abspath(path) for path in existing_first[:_MAX_NAMED_FILES] if "\0" not in path]


class RunReads(FileReads):
    """For one run in an executor."""

    def __init__(self, named: list[str]) -> None:
        self._named = {path: stamp_of(path) for path in named}
        self._stamps: dict[str, Stamp | None] = {}
        self._is_complete = True

    def on_read(self, path: str, stamp: Stamp | None, caller: FrameType) -> None:
        absolute = os.path.abspath(path)
        if not (is_installed(absolute) or absolute.startswith("/proc/")):
            self._stamps.setdefault(absolute, stamp)

    def on_write(self, path: str) -> None:
        self._named.pop(os.path.abspath(path), None)

    def on_map(self, descriptor: int) -> None:
        stamp = stamp_of(descriptor) if descriptor >= 0 else None
        if stamp is not None and _may_change_unseen(linux.target_of(descriptor), stamp):
            self._is_complete = False

    def on_leaving_process(self) -> None:
        if not _is_connecting:
            self._is_complete = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        open_bytes = self._note_open_descriptors()
        with self.watching():
            self.readable_bytes += open_bytes
            yield

    def _note_open_descriptors(self) -> int:
        """Returns the size of the open files that user code may read other than through a memory map."""
        size = 0
        files = {}
        for descriptor, target, is_readable in linux.open_files():
            if target.startswith("socket:") and target not in _own_sockets:
                self._is_complete = False
            has_name = target.startswith("/") and not target.endswith(" (deleted)")
            if is_readable and has_name and (stamp := stamp_of(descriptor)) is not None:
                files[target] = stamp
        self._stamps.update(files)
        maps = linux.memory_maps() if files else b""
        for path, stamp in files.items():
            if os.fsencode(f" {path}\n") not in maps:
                size += 0 if path in counted_paths else stamp.size
            elif _may_change_unseen(path, stamp):
                self._is_complete = False
        return size

    def message(self) -> types_pb2.Reads:
        if self.has_unseen_reads or not self._is_complete or len(self._stamps) > _MAX_FILES:
            return types_pb2.Reads(incomplete=True)
        reads = types_pb2.Reads()
        for path, stamp in (self._named | self._stamps).items():
            reads.files.add(path=os.fsencode(path), stamp=_text_of(stamp), is_only_named=path not in self._stamps)
        return reads


def _may_change_unseen(path: str, stamp: Stamp) -> bool:
    """A write through a memory map sets the file's time only if the page has been saved since the write before."""
    if _OWN_NAME.fullmatch(os.path.basename(path)) or path.endswith(" (deleted)"):
        return False
    return time.time_ns() - stamp.modified_ns < _WRITE_BACK_NS or path.startswith("/dev/shm/")


def _text_of(stamp: Stamp | None) -> str:
    return "" if stamp is None else " ".join(map(str, stamp))


def _any_changed(files: Iterable[types_pb2.Reads.File]) -> bool:
    distinct = {(file.path, file.stamp) for file in files}
    return any(_text_of(stamp_of(os.fsdecode(path))) != stamp for path, stamp in distinct)


def check(reads: types_pb2.Reads) -> ReadsVerdict:
    """In the worker, once the epoch has begun."""
    if not reads.incomplete and not _any_changed(reads.files):
        return ReadsVerdict.UNCHANGED
    has_read_changed_file = _any_changed(file for file in reads.files if not file.is_only_named)
    return ReadsVerdict.CHANGED if has_read_changed_file else ReadsVerdict.UNCERTAIN
