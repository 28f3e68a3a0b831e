"""Finds files of tokens, and reads from their headers where the tokens lie.

Megatron keeps tokens end to end in a .bin file. Its .idx file has a header, an int32 length for each sequence, an int64
offset for each, and then the documents' edges. A flat file has only tokens, after a header of NumPy or llm.c, or none.
"""

import contextlib
import io
import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.errors import DataLoss, InvalidArgument, NotFound
from dataservice.sources import compression, storage
from dataservice.sources.files import Files
from dataservice.sources.formats import npy
from dataservice.sources.paths import each_given, list_files
from dataservice.sources.seekable import Bytes
from dataservice.sources.source_file import File, in_threads

_USUAL_NAME = r"\.(bin|idx|npy|ds|tokens)$"
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, and documents' edges
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_LLMC_HEADER = struct.Struct("<iii1012x")  # magic, version, tokens
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_HEAD_BYTES = 4096


class TokenFile(NamedTuple):
    data: int
    """The file's number."""
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    index_file: int | None = None
    """The number of Megatron's .idx file."""
    sequences: int = 0


def find(paths: Paths, dtype: np.dtype[Any] | None, storage_options: StorageOptions) -> tuple[Files, list[TokenFile]]:
    pairs = _pairs(_listed(paths, storage_options), storage_options)
    listed = [data for data, _ in pairs]
    numbers: list[tuple[int, int | None]] = []
    for number, (_, index) in enumerate(pairs):
        numbers.append((number, None if index is None else len(listed)))
        listed += [] if index is None else [index]
    files, _ = storage.probe(listed, storage_options, lambda head: True)

    def describe(pair: tuple[int, int | None]) -> TokenFile:
        data, index = pair
        found = _flat(files, data, dtype) if index is None else _megatron(files, data, index)
        if dtype is not None and found.dtype != dtype:
            raise InvalidArgument(f"{files[data].name} holds {found.dtype} tokens, and not {dtype}. Leave dtype= out")
        return found

    return files, in_threads(describe, numbers)


def _listed(paths: Paths, storage_options: StorageOptions) -> list[File]:
    """A path that names no file is taken as Megatron's prefix of a pair."""

    def list_one(path: Any) -> list[File]:
        try:
            return list_files(path, _USUAL_NAME, storage_options)
        except NotFound:
            if isinstance(path, (str, os.PathLike)):
                with contextlib.suppress(NotFound):
                    return list_files(f"{os.fspath(path)}.bin", _USUAL_NAME, storage_options)
            raise

    return [file for files in in_threads(list_one, each_given(paths)) for file in files]


def _pairs(listed: list[File], storage_options: StorageOptions) -> list[tuple[File, File | None]]:
    """Each file of tokens, with its .idx file if it has one."""
    by_name = {_without_query(file): file for file in listed}

    def sibling(file: File, suffix: str) -> File | None:
        name = _without_query(file).rpartition(".")[0] + suffix
        if name not in by_name and file.path == _without_query(file):  # a signature holds for one file only
            with contextlib.suppress(NotFound):
                matches = list_files(name, _USUAL_NAME, storage_options)  # the name may look like a glob
                return next((match for match in matches if match.path == name), None)
        return by_name.get(name)

    def pair(file: File) -> tuple[File, File | None] | None:
        name = _without_query(file)
        if not name.endswith(".idx"):
            return file, sibling(file, ".idx") if name.endswith(".bin") else None
        if f"{name[:-4]}.bin" in by_name:
            return None
        data = sibling(file, ".bin")
        if data is None:
            raise NotFound(f"{file.name} is an index, and the .bin file with its tokens is not beside it")
        return data, file

    return [one for one in in_threads(pair, listed) if one is not None]


def _without_query(file: File) -> str:
    return file.path.partition("?")[0] if file.path.startswith("http") else file.path


def _megatron(files: Files, data: int, index: int) -> TokenFile:
    """Reads the header and the last sequence's place, so the time does not depend on the files' sizes."""
    file = files[index]
    with storage.open_file(file, files) as stored:
        head = stored.read(0, _INDEX_HEADER.size)
        if len(head) < _INDEX_HEADER.size or not head.startswith(_INDEX_MAGIC):
            raise DataLoss(f"{file.name} is truncated, damaged or not an index in Megatron's 'mmap' format")
        _, version, code, sequences, documents = _INDEX_HEADER.unpack(head)
        if version != 1 or code not in _INDEX_DTYPES:
            raise DataLoss(f"{file.name} is damaged, or too new: its header has version {version} and dtype {code}")
        needed = _INDEX_HEADER.size + 12 * sequences + 8 * documents
        if file.size < needed:
            raise DataLoss(f"{file.name} is truncated: it needs {needed:,} bytes, and ends at offset {file.size}")
        dtype = np.dtype(_INDEX_DTYPES[code])
        end = 0
        if sequences:
            ((offset, length),) = places(stored, sequences, range(sequences - 1, sequences)).tolist()
            end = offset + length * dtype.itemsize
    if end != files[data].size:
        raise DataLoss(
            f"{files[data].name} ends at offset {files[data].size}, and {file.name} says that it ends at {end}. "
            "One of them is truncated or damaged, or they were not written together"
        )
    return TokenFile(data, dtype, 0, end // dtype.itemsize, index, sequences)


def places(index: Bytes, sequences: int, rows: range) -> np.ndarray[Any, np.dtype[np.int64]]:
    """For each of these sequences: its offset in bytes, and its length in tokens."""
    lengths = index.read(_INDEX_HEADER.size + 4 * rows.start, 4 * len(rows))
    offsets = index.read(_INDEX_HEADER.size + 4 * sequences + 8 * rows.start, 8 * len(rows))
    found = np.empty((len(rows), 2), np.int64)
    found[:, 0] = np.frombuffer(offsets, "<i8")
    found[:, 1] = np.frombuffer(lengths, "<i4")
    return found


def _flat(files: Files, number: int, dtype: np.dtype[Any] | None) -> TokenFile:
    file = files[number]
    with storage.open_file(file, files) as stored:
        head = stored.read(0, _HEAD_BYTES)
    if head.startswith(b"\x93NUMPY"):
        return _numpy(file, number, head)
    if len(head) >= _LLMC_HEADER.size and (fields := _LLMC_HEADER.unpack_from(head))[:2] in _LLMC_DTYPES:
        found = TokenFile(number, np.dtype(_LLMC_DTYPES[fields[:2]]), _LLMC_HEADER.size, fields[2])
        end = found.offset + found.tokens * found.dtype.itemsize
        if end != file.size:
            raise DataLoss(f"{file.name} ends at offset {file.size}, and its header says that it ends at {end}")
        return found
    codec = compression.recognise(head)
    if codec not in (None, "zlib"):  # zlib's two bytes are also an ordinary token
        raise InvalidArgument(f"{file.name} is compressed as {codec}, and tokens are read by their offsets. Unpack it")
    if dtype is None:
        raise InvalidArgument(
            f"{file.name} has no header and no .idx file, so the type of its tokens is unknown. "
            "Give the one that it was written with, as in dtype='uint16'"
        )
    if file.size % dtype.itemsize:
        raise DataLoss(f"{file.name} ends at offset {file.size}, within a token. It is truncated, or is not {dtype}")
    return TokenFile(number, dtype, 0, file.size // dtype.itemsize)


def _numpy(file: File, number: int, head: bytes) -> TokenFile:
    try:
        array = npy.read_header(io.BytesIO(head), file.name, 0, file.size)
    except InvalidArgument:
        raise
    except ValueError as error:
        raise DataLoss(f"{file.name} is truncated or damaged ({error})") from None
    if array.dtype.kind not in "iu" or len(array.shape) > 1:
        raise InvalidArgument(
            f"{file.name} holds {array.dtype} in the shape {array.shape}, and not one row of tokens. Use from_npy"
        )
    assert array.offset is not None
    return TokenFile(number, array.dtype, array.offset, math.prod(array.shape))
