"""Finds where the records of one file lie: in this machine's indexes, in the stored one, or by a scan."""

import contextlib
from collections.abc import Iterable

import numpy as np

from dataservice.sources import index_cache, stored_index
from dataservice.sources.cache import host_cache
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.storage import StoredFile

SMALL_FILE_BYTES = 64 << 10
"""A local file up to this size is scanned faster than its index could be loaded, so none is kept."""


class RecordIndex:
    """`cutting` names everything besides the file that bears on where its records lie."""

    def __init__(self, stored: StoredFile, files: Files, cutting: str) -> None:
        self._file = stored.file
        self._files = files
        self._cutting = cutting
        self._entry = index_cache.Entry(stored, cutting, files.identity(stored.file))

    def known(self) -> Spans | None:
        """The index, if it can be had without a scan."""
        spans = self._entry.load()
        if spans is None and (stored := stored_index.load(self._file, self._files, self._cutting)) is not None:
            return self._keep(stored)
        return spans

    def get(self, scan: Iterable[Spans]) -> Spans:
        """`scan` is iterated only if no index is known. One thread of the machine at a time scans a remote file."""
        spans = self._entry.load()
        if spans is not None:
            return spans
        with contextlib.ExitStack() as stack:
            if self._file.remote:
                cache = host_cache.shared()
                lock = cache.entry(f"index {self._cutting} {self._files.identity(self._file)}").lock
                stack.enter_context(cache.locks.holding(lock, host_cache.PATIENCE_SECONDS))
            is_small = self._file.size <= SMALL_FILE_BYTES  # to ask for a stored index would cost a second request
            spans = self._entry.load() if is_small else self.known()
            return self._keep(gathered(scan)) if spans is None else spans

    def publish(self, spans: Spans, folder: str | None) -> None:
        """Stores the index where other machines find it."""
        stored_index.store(self._file, self._files, self._cutting, spans, folder)

    def _keep(self, spans: Spans) -> Spans:
        self._entry.store(spans)
        mapped = self._entry.load()
        return spans if mapped is None else mapped


def gathered(scan: Iterable[Spans]) -> Spans:
    rows = bytearray()
    for some in scan:
        rows += some.tobytes()
    return np.frombuffer(rows, np.int64).reshape(-1, 3)
