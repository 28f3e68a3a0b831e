"""The shards of MosaicML Streaming.

A shard has a uint32 count of samples, a uint32 offset for each sample and for the end, its settings, and the samples.
A plain shard is read in place. A compressed shard is unpacked into the host cache.
"""

import contextlib
import functools
import hashlib
import importlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import compression, decoded, extras, record_format, storage
from dataservice.sources.cache.byte_ranges import ByteRanges
from dataservice.sources.decoded import Decoded
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.formats import mds_encodings, mds_index
from dataservice.sources.formats.mds_encodings import Decoder
from dataservice.sources.formats.mds_index import Schema, Shard
from dataservice.sources.positions import CountedFiles, are_consecutive, elements_per_read
from dataservice.sources.seekable import Bytes

_NAME = "from_mds"
_STREAM_CODECS = {"gz": "gzip", "bz2": "bzip2", "zstd": "zstd"}
_ARROW_CODECS = {"br": "brotli", "snappy": "snappy"}


def source(paths: Paths, columns: Iterable[str] | None, decode: bool, storage_options: StorageOptions) -> Step:
    names = distinct_names("columns", columns)
    listed, shards = mds_index.find(paths, storage_options)
    files, _ = storage.probe(listed, storage_options, lambda head: True)
    reader = MdsSamples(files, shards, names, bool(decode))
    digest = listing(list(files), names, bool(decode), [shard.samples for shard in shards])
    return steps.indexed(_NAME, reader, len(files), digest)


class MdsSamples(CountedFiles):
    def __init__(self, files: Files, shards: list[Shard], columns: list[str] | None, decode: bool) -> None:
        super().__init__(files, [shard.samples for shard in shards])
        self._shards = shards
        self._columns = columns
        self._decode_images = decode
        self._group = elements_per_read(self.size, sum(shard.raw_bytes for shard in shards))
        self._has_compressed = any(shard.compression for shard in shards)
        self._decoders: dict[Schema, list[tuple[str, int, Decoder]]] = {}
        for number, shard in enumerate(shards):  # a wrong column or a missing library is best raised now
            self._decoders_of(number)
            _check_codec(shard.compression, files[number].name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoders": {}}

    def _decoders_of(self, number: int) -> list[tuple[str, int, Decoder]]:
        """For each column that is read: its name, its place in a sample, and its decoder."""
        schema = self._shards[number].schema
        if schema not in self._decoders:
            file_name = self.files[number].name
            decoders = []
            for name in self._columns or schema.names:
                if name not in schema.names:
                    advice = f"Choose columns= from {list(schema.names)!r:.1000}"
                    raise InvalidArgument(f"{file_name} has no column named {name!r}. {advice}")
                place = schema.names.index(name)
                subject = f"the column {name!r} of {file_name}"
                decode = mds_encodings.decoder(schema.encodings[place], self._decode_images, subject)
                decoders.append((name, place, decode))
            self._decoders[schema] = decoders
        return self._decoders[schema]

    # Shards in the cache

    def _is_unpacked(self, number: int) -> bool:
        """The planner fetches a source either by ranges or by shards. So plain remote shards go as the others do."""
        return bool(self._shards[number].compression) or (self._has_compressed and self.files[number].remote)

    def prepared_bytes(self, shard: int) -> int:
        return self._shards[shard].raw_bytes if self._is_unpacked(shard) else 0

    def prepare_shard(self, shard: int) -> None:
        if self._is_unpacked(shard):
            self._unpacked(shard).prepare()

    def _unpacked(self, number: int) -> Decoded:
        file = self.files[number]

        def make() -> bytes:
            return _unpack(decoded.read_to_decode(file, self.files, 0, file.size), self._shards[number], file.name)

        return Decoded(f"mds shard 1 {self.files.identity(file)}", make)

    # Plain remote shards

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        numbers, rows, _ = routing.find(self.edges, positions)
        remote = {number: rows[places] for number, places in routing.groups(numbers) if self.files[number].remote}
        decoded.load_together(map(self._remote_offsets, remote))
        return [ByteRanges(number, *_spans(self._remote_offsets(number), some)) for number, some in remote.items()]

    def shard_ranges(self, shard: int) -> Iterable[ByteRanges]:
        return [ByteRanges(shard, np.zeros(1, np.int64), self.files.sizes[shard : shard + 1])]

    def _remote_offsets(self, number: int) -> Decoded:
        """The start of the shard, which stays in the cache even where the samples do not."""
        file = self.files[number]

        def make() -> bytes:
            with storage.open_file(file, self.files) as stored:
                return stored.read(0, 4 * (self._shards[number].samples + 2))

        return Decoded(f"mds offsets 1 {self._shards[number].samples} {self.files.identity(file)}", make)

    # Samples

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        file = self.files[number]
        try:
            if self._is_unpacked(number):
                decoded.check_if_local(file, self.files)
                unpacked = self._unpacked(number)
                samples = _samples(unpacked, unpacked, self._shards[number], rows)
            else:
                with storage.open_file(file, self.files) as stored:
                    offsets = self._remote_offsets(number) if file.remote else stored
                    samples = _samples(offsets, stored, self._shards[number], rows)
        except DataLoss as error:
            message = f"{file.name} cannot be read, because {error}"
            return (Failure(DataLoss(message), "") for _ in rows)
        return map(functools.partial(self._element, number), rows.tolist(), samples)

    def _element(self, number: int, row: int, sample: bytes | None) -> Any:
        decoders = self._decoders_of(number)
        reason = "its offsets are wrong, or it has more than 1 GiB"
        if sample is not None:
            try:
                values = mds_encodings.split(sample, self._shards[number].schema.sizes)
                return {name: decode(values[place]) for name, place, decode in decoders}
            except MemoryError:
                raise
            except Exception as error:  # Pillow's decoders raise many types
                reason = f"{type(error).__name__}: {error!s:.300}"
        return Failure(DataLoss(f"{self.files[number].name} is damaged at its sample {row} ({reason})"), "")


def _spans(offsets: Bytes, rows: Positions) -> tuple[Positions, Positions]:
    first = int(rows.min())
    span = int(rows.max()) + 1 - first
    if span <= 1024 * len(rows):
        edges = np.frombuffer(offsets.read(4 + 4 * first, 4 * (span + 1)), "<u4").astype(np.int64)
        return edges[rows - first], edges[rows - first + 1]
    pairs = np.frombuffer(b"".join([offsets.read(4 + 4 * row, 8) for row in rows.tolist()]), "<u4").astype(np.int64)
    return pairs[::2], pairs[1::2]


def _samples(offsets: Bytes, data: Bytes, shard: Shard, rows: Positions) -> list[bytes | None]:
    """None where a sample's offsets are damaged."""
    count = int.from_bytes(offsets.read(0, 4), "little")
    if count != shard.samples:
        raise DataLoss(f"it counts {count:,} samples at offset 0, and its index counts {shard.samples:,}")
    starts, stops = _spans(offsets, rows)
    is_sound = (starts >= 4 * (count + 2)) & (starts <= stops) & (stops <= shard.raw_bytes)
    is_sound &= stops - starts <= record_format.MAX_RECORD_BYTES
    if is_sound.all() and are_consecutive(rows):
        joined = data.read(int(starts[0]), int(stops[-1] - starts[0]))
        edges = [0, *(stops - starts[0]).tolist()]
        return [joined[start:stop] for start, stop in itertools.pairwise(edges)]
    spans = zip(starts.tolist(), stops.tolist(), is_sound.tolist(), strict=True)
    return [data.read(start, stop - start) if sound else None for start, stop, sound in spans]


def _check_codec(codec: str | None, name: str) -> None:
    if codec in _ARROW_CODECS or codec == "zstd":
        extras.require("zstandard" if codec == "zstd" else "pyarrow", f"unpacking {name}")
    elif codec is not None and codec not in _STREAM_CODECS:
        raise InvalidArgument(f"{name} is compressed as {codec!r:.40}. Write it with compression='zstd'")


def _unpack(data: bytes, shard: Shard, name: str) -> bytes:
    """Never gives much more than the size that the index names."""
    if shard.compression in _ARROW_CODECS:
        pyarrow = extras.require("pyarrow", f"unpacking {name}")
        codec = _ARROW_CODECS[shard.compression]
        try:
            data = cast(bytes, pyarrow.decompress(data, shard.raw_bytes, codec, asbytes=True))
        except OSError as error:
            raise DataLoss(f"its {codec} stream is damaged ({error})") from None
        last_offset = 4 * (shard.samples + 1)  # pyarrow fills up a stream that is too short
        data = data[: int.from_bytes(data[last_offset : last_offset + 4], "little")]
    elif shard.compression is not None:
        chunks = []
        size = 0
        for chunk in compression.decompress(_STREAM_CODECS[shard.compression], iter([data]), name):
            chunks.append(chunk)
            size += len(chunk)
            if size > shard.raw_bytes:
                break
        data = b"".join(chunks)
    if len(data) != shard.raw_bytes:
        raise DataLoss(f"it does not unpack to the {shard.raw_bytes:,} bytes that its index names")
    _verify(data, shard.hashes)
    return data


def _verify(data: bytes, hashes: dict[str, str]) -> None:
    """With one of the index's hashes, if this Python can compute any."""
    for algorithm, expected in sorted(hashes.items(), reverse=True):  # the quick xxh hashes come first
        with contextlib.suppress(ImportError):
            library = importlib.import_module("xxhash") if algorithm.startswith("xxh") else hashlib
            if algorithm in getattr(library, "algorithms_guaranteed", ()) and not algorithm.startswith("shake"):
                if getattr(library, algorithm)(data).hexdigest() != expected:
                    raise DataLoss(f"its {algorithm} hash is not the one in its index")
                return
