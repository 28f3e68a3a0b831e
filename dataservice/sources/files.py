"""A source's list of files, as they were when the dataset was built."""

import hashlib
import itertools
import json
import os
import re
import socket
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import InvalidArgument
from dataservice.redaction import SecretDict
from dataservice.sources import remote
from dataservice.sources.cache import host_cache
from dataservice.sources.source_file import File, in_threads

_ALWAYS_CHECKED = 8
_CHECK_PAUSE = 50
_SECONDS_TO_LIST_A_FILE = 0.0004

_PROCESS = uuid.uuid4().hex
_SIGNATURE = re.compile(r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|awsaccesskeyid|sig|se|st)=[^&]*", re.I)
"""The parts of a query that change when a URL is signed again. Any other part may choose the object."""


class Files:
    """Held in arrays, which a host maps once for all its executors."""

    _signed_urls: Mapping[int, str] = SecretDict()
    """By file number. The arrays may be written to disk, so they hold URLs without their signatures."""

    stray_rows: Mapping[str, str] = {}
    """If a table's "first" or "last" rows are no data: the message for a pipeline that would deliver them."""

    listed_as: Any = None
    """A `former_listing.ListedAs`, if a resume accepts files that were added to the source."""

    _next_check = 0.0
    _build = ""
    """Tells this listing from all others."""

    def __init__(self, files: Sequence[File], storage_options: StorageOptions) -> None:
        names = _names(files)
        self.remote = not all(name[0] == "/" for name in names)
        if self.remote and (signed := {n: file.path for n, file in enumerate(files) if file.path != names[n]}):
            self._signed_urls = SecretDict(signed)
        joined = "".join(names)
        self._paths = np.frombuffer(os.fsencode(joined), np.uint8)
        lengths = map(len, names if joined.isascii() else map(os.fsencode, names))
        self._edges = np.cumsum(np.fromiter(itertools.chain([0], lengths), np.int64))
        numbers = itertools.chain.from_iterable(file[1:] for file in files)
        self._numbers = np.fromiter(numbers, np.int64).reshape(-1, len(File._fields) - 1)
        self.storage_options = SecretDict(storage_options) if storage_options else {}
        self.host = socket.gethostname()
        if self.remote and not self._numbers[:, 1].all():
            self._build = uuid.uuid4().hex
        if self.remote:
            self._put_off_check(0)
        self.copies: dict[str, int] = {}
        """The version at which this process first saw its host's own copy of a file."""

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: int) -> File:
        name = os.fsdecode(self._paths[self._edges[number] : self._edges[number + 1]].tobytes())
        return File(self._signed_urls.get(number, name), *self._numbers[number].tolist())

    def __iter__(self) -> Iterator[File]:
        return map(self.__getitem__, range(len(self)))

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self._numbers[:, 0]

    def names_digest(self) -> str:
        return hashlib.sha256(self._paths.tobytes()).hexdigest()

    def identity(self, file: File) -> str:
        """Names this version of the file, for keys in the host cache. It may hold secrets, so only its hash is stored.

        If a store tells no version, the name holds only for this listing.
        """
        if not file.remote:
            return f"{file.size} {file.version} {file.inode} {file.ends} {file.path}"
        return f"{file.size} {file.version or self._build or _PROCESS} {_SIGNATURE.sub('', file.path)}"

    def check_fresh(self) -> None:
        """Before an epoch. A read from the cache asks no store, so this is what notices a changed remote file.

        Many files are checked less often than in each epoch, so that checks take about a fiftieth of the time.
        """
        began = time.time()
        if not self.remote or began < self._next_check or not host_cache.shared().limit:
            return
        remote.check_unchanged([file for file in self if file.remote], self.storage_options)
        self._put_off_check(time.time() - began)

    def _put_off_check(self, seconds_taken: float) -> None:
        if len(self) > _ALWAYS_CHECKED:
            self._next_check = time.time() + _CHECK_PAUSE * max(seconds_taken, _SECONDS_TO_LIST_A_FILE * len(self))

    def first_newer_than(self, time_ns: int) -> str | None:
        """The name of a file that was changed after this time, or whose store does not say when it was."""

        def is_newer(file: File) -> bool:
            changed_ns = remote.modified_ns(file, self.storage_options) if file.remote else file.version
            return changed_ns is None or changed_ns > time_ns

        files = list(self)
        verdicts = in_threads(is_newer, files) if self.remote else map(is_newer, files)
        return next((file.name for file in itertools.compress(files, verdicts)), None)


def _names(files: Sequence[File]) -> list[str]:
    """A local file's name is its path. Taking that saves two calls for each of millions."""
    return [file.path if file.path[0] == "/" else file.name for file in files]


def listing(files: Sequence[File], *options: Any) -> str:
    """A digest of the files and options, which stays the same when the files move together."""
    names = _names(files)
    lowest, highest = min(names), max(names)  # what these two share, all do
    folder = lowest[: lowest.rfind("/") + 1]
    while not highest.startswith(folder):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return digest([name[len(folder) :] for name in names], [(file.size, file.ends) for file in files], *options)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, check_circular=False).encode()).hexdigest()[:16]


def distinct_names(argument: str, names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, (str, bytes, set, frozenset)) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of strings, not a {type(names).__name__}")
    listed = [str(arguments.text(f"each of {argument}", name)) for name in names]
    if not listed or len(set(listed)) < len(listed):
        raise InvalidArgument(f"{argument} must hold at least one name and none twice, but is {listed!r:.300}")
    return listed
