"""Finds which of a source's files it had when a state was saved. The state holds only their number and a digest.

So likely subsets are tried, and one is accepted only if its digest is the state's.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.sources import remote
from dataservice.sources.files import Files, listing
from dataservice.sources.source_file import File, in_threads

_MAX_FILES_DIGESTED = 1_000_000
"""For each kind of search that tries many subsets. That takes a few seconds."""
_MAX_TRIES = 20_000


class ListedAs:
    """How a source's listing was made. `Files.listed_as` holds it, where a resume accepts added files.

    Args:
        options: Those of `listing`.
    """

    def __init__(self, *options: Any) -> None:
        self.options = options

    def count(self, files: Sequence[File]) -> int:
        """How many of the first files hold records. Any others belong to those."""
        return len(files)

    def listings(self, files: Sequence[File], kept: list[int]) -> Iterator[str]:
        """Those that a source of only the kept files may have had."""
        yield listing([files[number] for number in kept], *self.options)

    def reads_alike(self, files: Files, kept: list[int]) -> bool:
        """Whether the kept files give the elements that they would give without the others."""
        return True

    def find_former(self, files: Files, count: int, digest: str) -> NDArray[np.bool_] | None:
        """For each file that holds records, whether it is one of the `count` whose listing is `digest`."""
        listed = list(files)
        total = self.count(listed)
        for kept in _subsets(listed[:total], count, files):
            if digest in self.listings(listed, kept):
                return np.isin(np.arange(total), kept) if self.reads_alike(files, kept) else None
        return None


def _subsets(listed: list[File], count: int, files: Files) -> Iterator[list[int]]:
    """The likeliest come first."""
    numbers = list(range(len(listed)))
    added = len(listed) - count
    tries = min(_MAX_TRIES, _MAX_FILES_DIGESTED // count)
    yield numbers[:count]
    yield numbers[added:]
    if not files.remote:
        yield _oldest([file.version for file in listed], count)
    for start in range(1, count)[:tries]:
        yield numbers[:start] + numbers[start + added :]
    if files.remote:  # this asks the store about each file

        def changed_ns(file: File) -> int:
            return (remote.modified_ns(file, files.storage_options) or 0) if file.remote else file.version

        yield _oldest(in_threads(changed_ns, listed), count)
    yield from map(list, itertools.islice(itertools.combinations(numbers, count), tries))


def _oldest(times: list[int], count: int) -> list[int]:
    return sorted(sorted(range(len(times)), key=times.__getitem__)[:count])
