"""Reads and writes the bytes of remote objects.

A read is one request, and its answer names the version that it came from. That is compared with the listed version,
which works even where a server ignores If-Match. Only if the answer leaves it open is the store asked afterwards.
"""

import contextlib
import dataclasses
import functools

from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import FailedPrecondition
from dataservice.redaction import without_signature
from dataservice.sources.remote import faults
from dataservice.sources.remote.drivers import store_of
from dataservice.sources.remote.store import Answer, Store, file_of, version_of
from dataservice.sources.source_file import File

_OTHER_VERSION = "the store has another version"


@dataclasses.dataclass
class _Experience:
    """What the answers for one version of a file have shown."""

    takes_ranges: bool | None = None
    tag: str | None = None
    """The first tag of an answer that proved to be of this version. A CDN may have other tags than the listing."""
    location: str | None = None
    """Where that answer was redirected to."""


@functools.lru_cache(1 << 14)
def _experience_with(file: File) -> _Experience:
    return _Experience()


_takes_ranges: dict[Store, bool] = {}
"""What each server did last. It is expected to do the same for a file that has not been read yet."""


class RemoteFile:
    """Requests parts of one version of a file. It holds no connection and no data, and any thread may use it."""

    def __init__(self, file: File, storage_options: StorageOptions) -> None:
        self.file = file
        self._storage_options = storage_options
        self._experience = _experience_with(file)

    @property
    def _store(self) -> Store:
        return store_of(self.file.path, self._storage_options)  # not kept, since a fork needs another

    @property
    def takes_ranges(self) -> bool | None:
        """Whether the server honours ranges. None until one of its answers to this process has shown that."""
        if not self.file.path.startswith(("http://", "https://")):
            return True
        if self._experience.takes_ranges is not None:
            return self._experience.takes_ranges
        return _takes_ranges.get(self._store)

    def fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        """`start` and these bytes. If the server ignores ranges, 0 and the whole file."""
        if start >= stop:
            return start, b""
        try:
            return faults.retried(self.file.path, self._storage_options, lambda: self._fetch(start, stop))
        except FileNotFoundError:
            raise self.file.changed("it is gone") from None

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        store = self._store
        answer = self._read_redirected(store, start, stop) or self._read(store, start, stop)
        is_part = stop - start < self.file.size
        is_whole = answer.is_whole or (is_part and len(answer.data) == self.file.size)
        expected = self.file.size if is_whole else stop - start
        if len(answer.data) != expected:
            raise OSError(f"{len(answer.data)} bytes came, and not {expected}")
        if is_part or not is_whole:  # a server may answer a range that covers everything as if there were none
            self._experience.takes_ranges = not is_whole
            _takes_ranges[store] = not is_whole
        return (0 if is_whole else start), answer.data

    def _read_redirected(self, store: Store, start: int, stop: int) -> Answer | None:
        """Goes straight to where the last request was redirected. None if that no longer serves this version."""
        location = self._experience.location
        if location is None:
            return None
        with contextlib.suppress(Exception):  # such a link expires, and the server then gives a new one
            answer = store.read_redirected(self.file.path, location, start, stop)
            if self._has_known_tag(answer) and answer.size == self.file.size:
                return answer
        self._experience.location = None
        return None

    def _read(self, store: Store, start: int, stop: int) -> Answer:
        try:
            answer = store.read(self.file.path, start, stop)
        except Exception as error:
            if faults.status_of(error) == faults.RANGE_PAST_END:
                raise self.file.changed("it has become shorter") from None
            raise
        self._check(store, answer)
        if answer.tags:
            self._experience.tag = answer.tags[0]
            self._experience.location = answer.location
        return answer

    def _check(self, store: Store, answer: Answer) -> None:
        file = self.file
        if answer.size not in (None, file.size):
            raise file.changed(f"it had {file.size:,} bytes, and now has {answer.size:,}")
        if self._has_known_tag(answer) or file.version in map(version_of, answer.tags):
            return
        if not file.version and answer.size is not None:
            return  # the size is all that the listing had
        if file.version and answer.has_listed_tag:
            raise file.changed(_OTHER_VERSION)
        check_details(file, store.info(file.path))

    def _has_known_tag(self, answer: Answer) -> bool:
        return bool(answer.tags) and answer.tags[0] == self._experience.tag


def check_details(file: File, details: dict[str, object] | None) -> None:
    """Raises unless the store's description of the file is the one that was listed."""
    if details is None or details["type"] == "directory":
        raise file.changed("it is gone")
    now = file_of(file.path, details)
    if now.size != file.size:
        raise file.changed(f"it had {file.size:,} bytes, and now has {now.size:,}")
    if now.version != file.version:
        raise file.changed(_OTHER_VERSION)


def read_small(url: str, storage_options: StorageOptions, stop: int | None = None) -> bytes | None:
    """An object that has not been listed, or its bytes before `stop`, in one request. None if absent or refused."""
    store = store_of(url, storage_options)

    def attempt() -> bytes | None:
        try:
            return store.read(url, 0, None).data if stop is None else store.read_start(url, max(stop, 1))[:stop]
        except Exception as error:
            if faults.status_of(error) == faults.RANGE_PAST_END:
                return b""
            if faults.is_absence(error) or faults.is_refusal(error):
                return None
            raise

    return faults.retried(url, storage_options, attempt)


def write(url: str, data: bytes, storage_options: StorageOptions) -> None:
    """Stores an object, in place of any that is there. Raises FailedPrecondition if the store does not allow it."""
    store = store_of(url, storage_options)
    try:
        faults.retried(url, storage_options, lambda: store.write(url, data), "written")
    except FileNotFoundError:
        raise FailedPrecondition(
            f"{without_signature(url)} cannot be written, because its bucket or folder does not exist"
        ) from None
