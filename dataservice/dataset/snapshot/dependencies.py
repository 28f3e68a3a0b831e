"""Records what a snapshot's elements depend on besides its key, and finds out whether any of that has changed.

The records are in the snapshot's folder `dependencies`:

    declared.jsonl   what was known when the pipeline was built: its sources, and what its code names
    folders.jsonl    the files in the folders that its code names, if native code was found to read files
    <random>.jsonl   what one process saw user code read and write while it computed splits

Each is JSON lines of version 1. The first line is a header. The later lines are:

    [path, stamp, digest or null]   it was read, or is named
    [path, null]                    it was missing
    [path]                          it was written. It counts only as it was read afterwards, like a download
    [path, "scratch"]               it was written after it was read. It never counts

A file that has gone is no change, since a snapshot is often kept in place of its inputs.
"""

import contextlib
import functools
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

from dataservice import atomic_file, linux
from dataservice.dataset.plan.fingerprint import is_installed
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.file_reads import SQLITE_LOG, FileReads, Stamp, stamp_of
from dataservice.dataset.steps.files import ListedFiles
from dataservice.errors import FailedPrecondition

FOLDER = "dependencies"
DECLARED = "declared.jsonl"
HASHED_BYTES = 64 << 20
"""One record holds the digests of this much. A file with a digest may be copied, or written again with its content."""

_VERSION = 1
_IN_FOLDERS = "folders.jsonl"
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/run/", "/var/run/", "/System/Library/")
_USER_SETTINGS = (".aws", ".azure", ".boto", ".cache/huggingface/token", ".config", ".kube", ".netrc", ".s3cfg", ".ssh")
_CODE_READERS = frozenset({"importlib", "linecache", "pkgutil", "tokenize", "zipimport"})
_SCRATCH = "scratch"
_OWN_READERS = (
    "dataservice.linux",
    "dataservice.run_folder",
    "dataservice.sources.",
    "dataservice.dataset.snapshot.store",
    __name__,
)


def open_files() -> set[str]:
    return {file.target for file in linux.open_files()}


def content_digest(path: str, held: set[str]) -> str | None:
    """Of a file's bytes, or of the names in a folder. None if it cannot be read, or is among the `held` files.

    Closing a file would drop the locks that this process has on it, such as those of a database.
    """
    if os.path.realpath(path) in held:
        return None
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
        self.held = open_files()

    @staticmethod
    def header(**facts: Any) -> str:
        return json.dumps({"version": _VERSION, "host": socket.gethostname(), **facts}) + "\n"

    def line(self, path: str, stamp: Stamp | None) -> str:
        if stamp is None:
            return json.dumps([path, None]) + "\n"
        digest = None
        if stamp.size <= self._bytes_left:
            self._bytes_left -= max(stamp.size, 4096)
            digest = content_digest(path, self.held)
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
        self._read: dict[str, bool] = {}
        """By path, whether it existed."""
        self._written: set[tuple[str, ...]] = set()
        self._new_reads: list[tuple[str, Stamp | None]] = []
        self._new_writes: list[tuple[str, ...]] = []
        # In the training program, the threads that are there already work for the program and not for the pipeline.
        others = threading.enumerate() if not executor_hook.installed().is_executor else []
        self._other_threads = {thread.ident for thread in others} - {threading.get_ident()}

    def _portable(self, path: str) -> str:
        """A relative path stays one, since the program may be run from a copy of its folder."""
        return os.path.normpath(path) if os.path.isabs(path) else os.path.relpath(path or ".", self._directory)

    def on_read(self, path: str, stamp: Stamp | None, caller: FrameType) -> None:
        if threading.get_ident() in self._other_threads or not _may_be_data(path, caller) or _is_own_read(caller):
            return
        if stamp is not None and os.path.isdir(path) and _is_library_call(caller):
            return  # a library looks for its files there, and those that it opens are noted
        name = self._portable(path)
        if name in self._read and not self._read[name] and stamp is not None:  # it was put there by a rename
            self._note_write(name)
            del self._read[name]
        if name not in self._read:
            self._read[name] = stamp is not None
            self._new_reads.append((name, stamp))

    def on_write(self, path: str) -> None:
        if threading.get_ident() in self._other_threads or _is_own_read(sys._getframe(2)):
            return
        name = self._portable(path)
        if self._read.get(name):
            self._note_write(name, _SCRATCH)
        else:
            self._note_write(name)

    def _note_write(self, *line: str) -> None:
        if line not in self._written:
            self._written.add(line)
            self._new_writes.append(line)

    def flush(self) -> None:
        """Before a split is stored, so that no stored split has a dependency that is not recorded."""
        if self.has_unseen_reads and self._data_folders:
            self._record_data_folders()
        reads = self._new_reads[:]
        writes = self._new_writes[:]
        if not reads and not writes:
            return
        self._writer.held = open_files()
        lines = [json.dumps(line) + "\n" for line in writes]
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
            writer = RecordWriter()
            with atomic_file.writing(path) as record:
                record.write(writer.header().encode())
                for file in data_files(_files_below(self._data_folders, os.path.dirname(self._folder))):
                    record.write(writer.line(*file).encode())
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
    logs = {file.target for file in linux.open_files() if not file.is_readable}
    for number in (1, 2):
        with contextlib.suppress(OSError):
            logs.add(linux.target_of(number))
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


def _may_be_data(path: str, caller: FrameType) -> bool:
    """Not code, and not the settings or credentials of the system or of the user."""
    absolute = os.path.abspath(path)
    home = os.path.expanduser("~")
    is_setting = absolute.startswith((*_SYSTEM_FOLDERS, *(os.path.join(home, name) for name in _USER_SETTINGS)))
    is_code = is_installed(absolute) or caller.f_globals.get("__name__", "").partition(".")[0] in _CODE_READERS
    return not (is_setting or is_code)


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
    check = _Check(thorough)
    for name in sorted(names):
        is_observed = name not in (DECLARED, _IN_FOLDERS)
        if name.endswith(".jsonl") and (thorough or is_observed):
            record = os.path.join(folder, FOLDER, name)
            try:
                check.read(record, is_observed)
            except (AttributeError, TypeError, ValueError):  # nobody knows any more what it listed
                return record
    return check.first_change()


class _Check:
    """Compares the records of one snapshot with the files as they are now."""

    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._changed: list[tuple[str, bool]] = []
        """Each with whether user code was seen to read it."""
        self._written: set[str] = set()
        self._scratch: set[str] = set()
        self._digest = functools.cache(functools.partial(content_digest, held=open_files()))

    def read(self, record: str, is_observed: bool) -> None:
        lines = _lines(record)
        header = next(lines, None) or {}
        is_own_host = header.get("host") == socket.gethostname()
        for path, *facts in lines:
            if facts in ([], [_SCRATCH]):
                absolute = os.path.abspath(path)
                (self._scratch if facts else self._written).add(absolute)
                self._scratch.add(os.path.dirname(absolute))  # its listing changes with the pipeline's own files
            elif self._has_changed(path, facts, is_own_host):
                self._changed.append((path, is_observed and facts[0] is not None))

    def first_change(self) -> str | None:
        for path, was_read in self._changed:
            absolute = os.path.abspath(path)
            # Within a run, another executor may be writing the same download.
            is_own = absolute in self._written and not (was_read and self._thorough)
            if not is_own and absolute not in self._scratch:
                return path
        return None

    def _has_changed(self, path: str, facts: list[Any], is_own_host: bool) -> bool:
        now = stamp_of(path)
        if now is None or (path.endswith(SQLITE_LOG) and not now.size):  # any reader makes an empty log
            return False
        if facts[0] is None:
            return True
        before = Stamp(*facts[0])
        if not self._thorough and (now == before or os.path.isdir(path)):
            return False
        if facts[1] is not None and (digest := self._digest(path)) is not None:
            return bool(digest != facts[1])
        # Another host may have a copy of its own, with a time of its own.
        is_copy = not is_own_host and now.inode != before.inode
        return now.size != before.size or (now.modified_ns != before.modified_ns and not is_copy)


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
