"""Finds the index.json files of MDS datasets, and the shards that they name."""

import contextlib
import glob
import json
from typing import Any, NamedTuple

from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.errors import DataLoss, InvalidArgument, NotFound
from dataservice.redaction import without_signature
from dataservice.sources import paths, storage
from dataservice.sources.files import Files
from dataservice.sources.source_file import File, in_threads

_INDEX = "index.json"
_MAX_SHARD_BYTES = 1 << 32  # its offsets are uint32


class Schema(NamedTuple):
    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]


class Shard(NamedTuple):
    samples: int
    schema: Schema
    raw_bytes: int
    compression: str | None
    """That of the file that was found, such as "zstd"."""
    hashes: dict[str, str]
    """Of the uncompressed contents, by algorithm."""


class _Listed(NamedTuple):
    shard: Shard
    forms: list[tuple[str, int, str | None]]
    """The name, size and compression of each file that may hold the shard."""


def find(given: Paths, storage_options: StorageOptions) -> tuple[list[File], list[Shard]]:
    indexes = _index_files(given, storage_options)
    found = [pair for some in in_threads(lambda index: _shards(index, storage_options), indexes) for pair in some]
    if not found:
        raise NotFound(f"{indexes[0].name} lists no shards")
    return [file for file, _ in found], [shard for _, shard in found]


def _index_files(given: Paths, storage_options: StorageOptions) -> list[File]:
    found: list[paths.Match] = []
    for path in paths.each_given(given):
        is_web_folder = isinstance(path, str) and path.startswith(("http://", "https://")) and ".json" not in path
        if is_web_folder and not glob.has_magic(str(path)):  # a web server may not list folders
            found += paths.matches(f"{str(path).rstrip('/')}/{_INDEX}", storage_options)
        else:
            matches = paths.matches(path, storage_options)
            found += [match for match in matches if isinstance(match, str)] or matches
    return in_threads(lambda match: match if isinstance(match, File) else _index_in(match, storage_options), found)


def _index_in(folder: str, storage_options: StorageOptions) -> File:
    index = _file_at(f"{folder.rstrip('/')}/{_INDEX}", storage_options)
    if index is None:
        shown = without_signature(folder)
        raise NotFound(
            f"{shown} has no {_INDEX}, which MDSWriter writes last. If each of its folders has one, "
            f"write from_mds({shown + '/*'!r})"
        )
    return index


def _file_at(path: str, storage_options: StorageOptions) -> File | None:
    with contextlib.suppress(NotFound):
        match, *_ = paths.matches(path, storage_options)
        if isinstance(match, File) and (match.path == path or not glob.has_magic(path)):  # it is a name, not a glob
            return match
    return None


def _shards(index: File, storage_options: StorageOptions) -> list[tuple[File, Shard]]:
    listed = _parse(index, storage_options)
    folder = (index.path.partition("?")[0] if index.path.startswith("http") else index.path).rpartition("/")[0]
    known = None
    if index.remote and not index.path.startswith("http"):  # one listing is quicker than a request for each shard
        known = {file.path: file for file in paths.walk(folder, lambda name: False, storage_options)}

    def locate(one: _Listed) -> tuple[File, Shard]:
        # A store has the compressed form. Streaming's local copy may have either, and the plain one is quicker.
        for name, size, compression in reversed(one.forms) if index.remote else one.forms:
            path = f"{folder}/{name}"
            file = _file_at(path, storage_options) if known is None else known.get(path)
            if file is not None:
                if file.size != size:
                    raise DataLoss(f"{file.name} ends at offset {file.size}, and {index.name} gives it {size} bytes")
                return file, one.shard._replace(compression=compression)
        raise NotFound(f"{index.name} lists the shard {one.forms[-1][0]}, which does not exist")

    return in_threads(locate, listed) if index.remote and known is None else list(map(locate, listed))


def _parse(index: File, storage_options: StorageOptions) -> list[_Listed]:
    if ".json" not in index.name.rpartition("/")[2]:
        raise InvalidArgument(f"from_mds takes a folder or its {_INDEX}, and not {index.name}")
    with storage.open_file(index, Files([index], storage_options)) as stored:
        data = stored.read(0, index.size)
    schemas: dict[Schema, Schema] = {}
    try:
        document = json.loads(data)
        if document["version"] != 2:
            raise InvalidArgument(f"{index.name} has version {document['version']!r:.40}, and only 2 can be read")
        return [_parse_shard(entry, index, schemas) for entry in document["shards"]]
    except InvalidArgument:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataLoss(f"{index.name} is truncated, damaged or not an index of MDS ({error!r:.200})") from None


def _parse_shard(entry: dict[str, Any], index: File, schemas: dict[Schema, Schema]) -> _Listed:
    """Shards share equal schemas through `schemas`."""
    if entry["format"] != "mds":
        raise InvalidArgument(f"{index.name} lists shards in the format {entry['format']!r:.40}, which is not 'mds'")
    sizes = tuple(int(size) if size else None for size in entry["column_sizes"])
    schema = Schema(tuple(map(str, entry["column_names"])), tuple(map(str, entry["column_encodings"])), sizes)
    raw = entry["raw_data"]
    shard = Shard(int(entry["samples"]), schemas.setdefault(schema, schema), int(raw["bytes"]), None, {})
    if len(set(map(len, schema))) > 1 or not 0 < 4 * (shard.samples + 1) < shard.raw_bytes < _MAX_SHARD_BYTES:
        raise ValueError("a shard's counts contradict each other")
    forms: list[tuple[str, int, str | None]] = [(raw["basename"], shard.raw_bytes, None)]
    if packed := entry["zip_data"]:
        forms.append((packed["basename"], int(packed["bytes"]), entry["compression"].partition(":")[0]))
        shard = shard._replace(hashes=dict(raw["hashes"]))
    for name, _, _ in forms:
        if name.startswith("/") or ".." in name.split("/"):
            raise InvalidArgument(f"{index.name} names the shard {name!r:.200}, which lies outside its folder")
    return _Listed(shard, forms)
