"""Gives the zarr library, of version 2 or 3, the listed files of one array as a store that it can only read."""

import asyncio
import bisect
import functools
from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

from dataservice.sources import decoded, storage
from dataservice.sources.files import Files
from dataservice.sources.source_file import File


class ListedStore(MutableMapping[str, bytes]):
    """The files with these `numbers`, which are sorted by path, under their paths within `folder`.

    A key is absent only if it was not listed. A listed file that has gone raises, so it never reads as fill values.
    """

    def __init__(self, files: Files, numbers: range, folder: str) -> None:
        self._files = files
        self._numbers = numbers
        self._prefix = f"{folder}/"

    def find(self, key: str) -> File | None:
        path = self._prefix + key
        index = bisect.bisect_left(self._numbers, path, key=lambda number: self._files[number].path)
        file = self._files[self._numbers[index]] if index < len(self._numbers) else None
        return file if file is not None and file.path == path else None

    def read(self, file: File, start: int, stop: int) -> bytes:
        return decoded.read_to_decode(file, self._files, start, stop)

    def read_end(self, file: File, size: int) -> bytes:
        """A shard's index, which is read again for each of its chunks, and so is cached."""
        with storage.open_file(file, self._files) as stored:
            return stored.read(max(0, file.size - size), size)

    def __getitem__(self, key: str) -> bytes:
        file = self.find(key)
        if file is None:
            raise KeyError(key)
        return self.read(file, 0, file.size)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.find(key) is not None

    def __iter__(self) -> Iterator[str]:
        return (self._files[number].path.removeprefix(self._prefix) for number in self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __setitem__(self, key: str, value: bytes) -> None:
        _unsupported()

    def __delitem__(self, key: str) -> None:
        _unsupported()


def _unsupported(*arguments: Any) -> NoReturn:
    raise NotImplementedError("this store only reads keys")


def open_array(zarr: Any, listed: ListedStore) -> Any:
    if zarr.__version__.startswith("2."):
        return zarr.open_array(listed, mode="r")
    return zarr.open_array(_store_class(zarr)(listed), mode="r", zarr_format=3 if "zarr.json" in listed else 2)


@functools.cache
def _store_class(zarr: Any) -> Any:
    """Version 3 takes only subclasses of its own Store, and calls them on an event loop."""

    class Store(zarr.abc.store.Store):  # type: ignore[misc]
        supports_writes = supports_partial_writes = supports_deletes = supports_listing = False
        get_partial_values = set = set_partial_values = delete = list = list_prefix = list_dir = _unsupported

        def __init__(self, listed: ListedStore) -> None:
            super().__init__(read_only=True)
            self._listed = listed

        def __eq__(self, other: object) -> bool:
            return self is other

        async def exists(self, key: str) -> bool:
            return key in self._listed

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            file = self._listed.find(key)
            if file is None:
                return None
            return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, file, byte_range))

        def _read(self, file: File, byte_range: Any) -> bytes:
            requests = zarr.abc.store
            if isinstance(byte_range, requests.SuffixByteRequest):
                return self._listed.read_end(file, byte_range.suffix)
            if isinstance(byte_range, requests.RangeByteRequest):
                return self._listed.read(file, byte_range.start, byte_range.end)
            return self._listed.read(file, 0 if byte_range is None else byte_range.offset, file.size)

    return Store
