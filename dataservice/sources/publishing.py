"""Indexes files on workers, and stores the indexes where other machines find them."""

import re
from dataclasses import dataclass
from typing import Any

from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import InvalidArgument
from dataservice.sources import record_index, storage
from dataservice.sources.cached_records import Indexer
from dataservice.sources.csv import Csv
from dataservice.sources.files import Files
from dataservice.sources.jsonl import JsonLines
from dataservice.sources.paths import list_files
from dataservice.sources.record_format import Format
from dataservice.sources.text import Text
from dataservice.sources.tfrecord import TFRecord
from dataservice.sources.webdataset import WebDataset

FORMATS: dict[str, type[Format]] = {
    "csv": Csv,
    "jsonl": JsonLines,
    "text": Text,
    "tfrecord": TFRecord,
    "webdataset": WebDataset,
}


def format_of(paths: list[str], storage_options: StorageOptions) -> str:
    """The one format whose usual names these files have."""
    names = [file.name.rpartition("/")[2] for file in list_files(paths, "", storage_options)]
    found = [name for name, kind in FORMATS.items() if any(re.search(kind.usual_name, one, re.I) for one in names)]
    if len(found) != 1:
        raise InvalidArgument(
            f"the files' names fit {' and '.join(found) or 'none of the formats that need an index'}. "
            f"Pass --format with one of {', '.join(FORMATS)}"
        )
    return found[0]


def files_of(paths: list[str], format_name: str, storage_options: StorageOptions) -> Files:
    listed = list_files(paths, FORMATS[format_name].usual_name, storage_options)
    return storage.probe(listed, storage_options, lambda head: True)[0]


@dataclass
class Publisher:
    """Is called with a file's number, and returns how many records the file has."""

    kind: Format
    files: Files
    folder: str | None

    def __call__(self, number: Any) -> int:
        file = self.files[number]
        with storage.open_file(file, self.files) as stored:
            indexer = Indexer(self.kind, self.files, stored)
            rows = indexer.rows()
            if file.remote or indexer.is_compressed or file.size > record_index.SMALL_FILE_BYTES:
                indexer.index.publish(rows, self.folder)
            return len(rows) - indexer.is_compressed
