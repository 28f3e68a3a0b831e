"""Any files, each of which is one element."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import NotFound, ResourceExhausted
from dataservice.redaction import without_signature
from dataservice.sources import paths, record_format, storage
from dataservice.sources.cache.byte_ranges import ByteRanges
from dataservice.sources.cache.planner import Planned
from dataservice.sources.files import Files, listing
from dataservice.sources.former_listing import ListedAs
from dataservice.sources.source_file import File

_NAME = "from_files"
_LEFT_BY_TOOLS = frozenset({"_SUCCESS", "__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"})


def source(given: Paths, storage_options: StorageOptions) -> Step:
    listed: list[File] = []
    for match in paths.matches(given, storage_options):
        found = [match] if isinstance(match, File) else paths.walk(match, _is_left_out, storage_options)
        listed += found
    if not listed:
        raise NotFound(f"the directory {without_signature(str(match))} holds no files, other than hidden ones")
    files = Files(listed, storage_options)
    files.listed_as = ListedAs()
    return steps.indexed(_NAME, WholeFiles(files), len(listed), listing(listed))


def _is_left_out(name: str) -> bool:
    """Other names that start with "_" stay, since cameras give such names to photographs."""
    return name.startswith(".") or name in _LEFT_BY_TOOLS


class WholeFiles(Planned):
    def __init__(self, files: Files) -> None:
        self.files = files
        self.size = len(files)

    def path_of(self, position: int) -> str:
        return self.files[position].name

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        start = np.zeros(1, np.int64)
        for number in positions.tolist():
            if self.files.sizes[number] <= record_format.MAX_RECORD_BYTES:
                yield ByteRanges(number, start, self.files.sizes[number : number + 1])

    def read(self, positions: Positions) -> Iterator[Any]:
        return map(self._element, positions.tolist())

    def _element(self, number: int) -> Any:
        file = self.files[number]
        if file.size > record_format.MAX_RECORD_BYTES:
            limit = f"{file.name} has more than {record_format.MAX_RECORD_BYTES:,} bytes, which is the limit"
            return Failure(ResourceExhausted(limit), "")
        with storage.open_file(file, self.files) as stored:
            return {"path": file.name, "data": stored.read(0, file.size)}
