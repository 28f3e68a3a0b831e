"""TFRecord files."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataservice._native import example
from dataservice._native.tfrecord import HEADER_BYTES, cut, find_header, payload
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.sources import record_format, records
from dataservice.sources.index_cache import Spans
from dataservice.sources.storage import Bytes

_LARGE_RECORD = 16 << 10


def source(paths: Paths, parse: bool, storage_options: StorageOptions) -> Step:
    return records.source(TFRecord(bool(parse)), paths, storage_options)


@dataclass
class TFRecord(record_format.Format):
    parse: bool

    name = "from_tfrecord"
    usual_name = r"tfrec"

    def is_plain(self, head: bytes) -> bool:
        return find_header(head[:HEADER_BYTES]) == 0

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return _Parser(self.parse)


@dataclass
class _Parser(record_format.Parser):
    parse: bool

    def decode(self, record: bytes) -> Any:
        return example.parse(payload(record)) if self.parse else payload(record)

    def cut(self, data: Bytes) -> Iterator[Spans]:
        offset = 0
        size = HEADER_BYTES
        while block := data.read(offset, size):
            spans = cut(block)
            if not len(spans):
                spans = np.array([[0, _next_header(data, offset + 1) - offset, 0]])
            start, stop, _ = spans[-1].tolist()
            spans[:, :2] += offset
            yield spans
            offset += stop
            # Between large records, only the headers are read.
            size = HEADER_BYTES if stop - start > _LARGE_RECORD else record_format.BLOCK_BYTES


def _next_header(data: Bytes, offset: int) -> int:
    """Where the records go on after a damaged header, or else the end."""
    while True:
        block = data.read(offset, record_format.BLOCK_BYTES)
        if (found := find_header(block)) >= 0:
            return offset + found
        if len(block) < record_format.BLOCK_BYTES:
            return offset + len(block)
        offset += len(block) - HEADER_BYTES + 1
