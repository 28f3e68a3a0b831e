"""Records what a snapshot's elements depend on besides its key, and finds out whether any of that has changed.

The records are in the snapshot's folder `dependencies`:

    declared.jsonl   what was known when the pipeline was built: its sources, and what its code names
    folders.jsonl    the files in the folders that its code names, if native code was found to read files
    <random>.jsonl   what one process saw user code read and write while it computed splits

Each is JSON lines of version 1. The first line is a header. Each later line is [path] for a file that was written,
[path, null] for one that was missing, or [path, stamp, digest or null] for one that was read.

A file that the pipeline also writes is no dependency: it is a log or a cache. Nor is a file that has gone, since a
snapshot is often kept in place of its inputs.
"""

import contextlib
import hashlib
import itertools
import json
import os
import socket
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from dataservice.dataset import breadcrumb
from dataservice.dataset.file_reads import FileReads, Stamp, descriptors, stamp_of
from dataservice.dataset.files import ListedFiles
from dataservice.dataset.fingerprint import is_installed
from dataservice.errors import FailedPrecondition

FOLDER = "dependencies"
DECLARED = "declared.jsonl"
HASHED_BYTES = 64 << 20
"""One record holds the digests of this much. A file with a digest may be copied, or written again with its content."""

_VERSION = 1
_IN_FOLDERS = "folders.jsonl"
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/run/", "/var/run/")
_CODE_SUFFIXES = (".py", ".pyc")
_OWN_READERS = ("dataservice.sources.", "dataservice.dataset.snapshot.store", __name__)


def content_digest(path: str) -> str | None:
    """Of a file's bytes, or of the names in a folder. None if it cannot be read."""
    digest = hashlib.sha256()
    try:
        if os.path.isdir(path):
            digest.update(json.dumps(sorted(os.listdir(path))).encode())
        else:
            with open(path, "rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()[:32]


class RecordWriter:
    """Makes the lines of one record."""

    def __init__(self) -> None:
        self._bytes_left = HASHED_BYTES

    @staticmethod
    def header(**facts: Any) -> str:
        return json.dumps({"version": _VERSION, "host": socket.gethostname(), **facts}) + "\n"

    def line(self, path: str, stamp: Stamp | None) -> str:
        if stamp is None:
            return json.dumps([path, None]) + "\n"
        digest = None
        if stamp.size <= self._bytes_left:
            self._bytes_left -= max(stamp.size, 4096)
            digest = content_digest(path)
            if stamp_of(path) != stamp:  # the digest may not be of what was read
                digest = None
        return json.dumps([path, stamp, digest]) + "\n"


class Recorder(FileReads):
    """Notes what user code reads in this process, while it computes splits of the snapshot in `folder`.

    `data_folders` are the folders that the code names.
    """

    reruns_setup = True

    def __init__(self, folder: str, data_folders: list[str]) -> None:
        self._folder = folder
        self._data_folders = data_folders
        self._path = os.path.join(folder, FOLDER, f"{uuid.uuid4().hex}.jsonl")
        self._writer = RecordWriter()
        self._directory = os.getcwd()
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._new_reads: list[tuple[str, Stamp | None]] = []
        self._new_writes: list[str] = []
        # In the training program, the threads that are there already work for the program and not for the pipeline.
        others = threading.enumerate() if breadcrumb.executor is None else []
        self._other_threads = {thread.ident for thread in others} - {threading.get_ident()}

    def _portable(self, path: str) -> str:
        """A relative path stays one, since the program may be run from a copy of its folder."""
        return os.path.normpath(path) if os.path.isabs(path) else os.path.relpath(path or ".", self._directory)

    def on_read(self, path: str, stamp: Stamp | None, caller: FrameType) -> None:
        if threading.get_ident() in self._other_threads or not _may_be_data(path) or _is_own_read(caller):
            return
        if stamp is not None and os.path.isdir(path) and _is_library_call(caller):
            return  # a library looks for its files there, and those that it opens are noted
        name = self._portable(path)
        if name not in self._read:
            self._read.add(name)
            self._new_reads.append((name, stamp))

    def on_write(self, path: str) -> None:
        if threading.get_ident() in self._other_threads or _is_own_read(sys._getframe(2)):
            return
        if (name := self._portable(path)) not in self._written:
            self._written.add(name)
            self._new_writes.append(name)

    def flush(self) -> None:
        """Before a split is stored, so that no stored split has a dependency that is not recorded."""
        if self.has_unseen_reads and self._data_folders:
            self._record_data_folders()
        reads = self._new_reads[:]
        writes = self._new_writes[:]
        if not reads and not writes:
            return
        lines = [json.dumps([path]) + "\n" for path in writes]
        lines += [self._writer.line(path, stamp) for path, stamp in reads]
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with open(self._path, "a", encoding="ascii") as file:
            file.write(("" if file.tell() else self._writer.header()) + "".join(lines))
        del self._new_reads[: len(reads)]
        del self._new_writes[: len(writes)]

    def _record_data_folders(self) -> None:
        """Native code has read some file. Any in these folders may be the one. The first process lists them."""
        path = os.path.join(self._folder, FOLDER, _IN_FOLDERS)
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            draft = f"{path}.{uuid.uuid4().hex}.draft"
            writer = RecordWriter()
            with open(draft, "w", encoding="ascii") as record:
                record.write(writer.header())
                for file in data_files(_files_below(self._data_folders, os.path.dirname(self._folder))):
                    record.write(writer.line(*file))
            os.replace(draft, path)
        self._data_folders = []


def _files_below(folders: list[str], snapshots: str) -> Iterator[str]:
    for parent, children, names in itertools.chain.from_iterable(map(os.walk, folders)):
        if os.path.abspath(parent) == snapshots or FOLDER in children:  # this snapshot, or another
            children.clear()
            continue
        children[:] = [name for name in children if not name.startswith((".", "__pycache__"))]
        yield from (os.path.join(parent, name) for name in names if not name.endswith(".log"))


def data_files(paths: Iterable[str]) -> Iterator[tuple[str, Stamp]]:
    """The paths that name files, other than the files that this process is writing, such as its log."""
    logs = {target for _, target, is_readable in descriptors() if not is_readable}
    for number in (1, 2):
        with contextlib.suppress(OSError):
            logs.add(os.readlink(f"/proc/self/fd/{number}"))
    for path in paths:
        if os.path.isfile(path) and os.path.realpath(path) not in logs and (stamp := stamp_of(path)):
            yield path, stamp


def _is_library_call(caller: FrameType | None) -> bool:
    """Whether an installed package makes the call, directly or through the standard library."""
    while caller is not None:
        if caller.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names:
            is_ours = caller.f_globals.get("__name__", "").startswith("dataservice.")
            return is_installed(caller.f_code.co_filename) and not is_ours
        caller = caller.f_back
    return False


def _may_be_data(path: str) -> bool:
    """Not code, and not the settings or credentials of the system or of the user."""
    absolute = os.path.abspath(path)
    hidden = os.path.join(os.path.expanduser("~"), ".")
    is_setting = absolute.startswith(_SYSTEM_FOLDERS) or (
        absolute.startswith(hidden) and not absolute.startswith(f"{hidden}cache/")
    )
    is_code = absolute.endswith(_CODE_SUFFIXES) or is_installed(absolute)
    return not (is_setting or is_code or absolute in sys.path or absolute == os.getcwd())


def _is_own_read(caller: FrameType | None) -> bool:
    """Whether dataservice opens the file for itself. The files of a source are in the declared record."""
    while caller is not None:
        module: str = caller.f_globals.get("__name__", "")
        if module.startswith("dataservice."):
            return module.startswith(_OWN_READERS) and module != "dataservice.sources.huggingface"
        caller = caller.f_back
    return False


# Checking


def declared_facts(folder: str) -> dict[str, Any] | None:
    """The header of the declared record. None if there is no record."""
    path = os.path.join(folder, FOLDER, DECLARED)
    if not os.path.exists(path):
        return None
    with contextlib.suppress(ValueError, StopIteration):
        return dict(next(_lines(path)))
    return {}


def changed_file(folder: str, thorough: bool) -> str | None:
    """The path of a dependency that has changed.

    Only a `thorough` check looks at folders, at the files that the code merely names, and at contents whose stamp is
    the same.
    """
    try:
        names = os.listdir(os.path.join(folder, FOLDER))
    except OSError:
        return None
    changed: list[str] = []
    written: set[str] = set()
    digests: dict[str, str | None] = {}
    for name in sorted(names):
        if not name.endswith(".jsonl") or (name in (DECLARED, _IN_FOLDERS) and not thorough):
            continue
        record = os.path.join(folder, FOLDER, name)
        try:
            lines = _lines(record)
            header = next(lines, None) or {}
            is_own_host = header.get("host") == socket.gethostname()
            for path, *facts in lines:
                if not facts:
                    written.update((os.path.abspath(path), os.path.dirname(os.path.abspath(path))))
                elif _has_changed(path, facts, is_own_host, thorough, digests):
                    changed.append(path)
        except (AttributeError, TypeError, ValueError):  # nobody knows any more what it listed
            return record
    return next((path for path in changed if os.path.abspath(path) not in written), None)


def _lines(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        for number, line in enumerate(file):
            if not line.endswith(b"\n"):  # it is being written, and its split is not stored yet
                return
            value = json.loads(line)
            if not number and value["version"] > _VERSION:
                raise FailedPrecondition(
                    f"{path} has version {value['version']}, and this release reads {_VERSION}. Upgrade dataservice"
                )
            yield value


def _has_changed(
    path: str, facts: list[Any], is_own_host: bool, thorough: bool, digests: dict[str, str | None]
) -> bool:
    now = stamp_of(path)
    if now is None or facts[0] is None:
        return now is not None
    before = Stamp(*facts[0])
    if not thorough and (now == before or os.path.isdir(path)):
        return False
    if facts[1] is not None:
        if path not in digests:
            digests[path] = content_digest(path)
        return digests[path] not in (facts[1], None)
    # Another host may have a copy of its own, with a time of its own.
    is_copy = not is_own_host and now.inode != before.inode
    return now.size != before.size or (now.modified_ns != before.modified_ns and not is_copy)


def check_unchanged(folder: str, sources: Iterable[ListedFiles]) -> None:
    """At the start of an epoch. `sources` are the listed files of the steps before the snapshot."""
    changed = changed_file(folder, thorough=False)
    for file in itertools.chain.from_iterable(sources):
        now = None if changed or file.remote else stamp_of(file.path)
        if now is not None and (now.size, now.modified_ns) != (file.size, file.version):
            changed = file.path
    if changed is not None:
        raise FailedPrecondition(
            f"{changed} has changed since the snapshot in {folder} was made from it. Build the dataset again: "
            "snapshot() then starts a new one"
        )
