"""One version of a Lance dataset. Lance itself fetches rows by index, so nothing passes through the host cache."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dataservice import arguments, redaction
from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, DataServiceError, FailedPrecondition, InvalidArgument, NotFound, Unavailable
from dataservice.sources import extras
from dataservice.sources.files import digest, distinct_names
from dataservice.sources.source_file import File
from dataservice.sources.tables import arrow_types, table_layout
from dataservice.sources.tables.fill_null import Fills
from dataservice.sources.tables.table_layout import Layout, Survey
from dataservice.sources.tables.table_reader import Fetched, TableReader, joined, validate

_NAME = "from_lance"
_SURVEYED_BYTES = 32 << 20
_GUESSED_VALUE_BYTES = 64


def source(
    path: str | os.PathLike[str],
    columns: Iterable[str] | None,
    version: int | str | None,
    fill_null: Any,
    options: StorageOptions,
) -> Step:
    names = distinct_names("columns", columns)
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    if not isinstance(version, str):
        version = arguments.optional_integer("version", version, 1)
    uri = os.fsdecode(path).removeprefix("file://")
    uri = uri if "://" in uri else os.path.abspath(os.path.expanduser(uri))
    reader = LanceRows(_Version(uri, version, options), names, fill_null)
    described = digest(reader.files.data_files, reader.edges.tolist(), names, reader.layout.fills.description)
    return steps.indexed(_NAME, reader, len(reader.files.data_files), described)


class _Version:
    """A dataset as it was when the source was built. As `ListedFiles`, it has the folder as its one file."""

    def __init__(self, uri: str, version: int | str | None, options: StorageOptions) -> None:
        self._uri = redaction.SecretDict({"uri": uri}) if redaction.without_signature(uri) != uri else {"uri": uri}
        self._options = redaction.SecretDict(options) if options else None
        self.name = redaction.without_signature(uri)
        self.remote = "://" in uri
        self._opened: tuple[int, Any] | None = None
        dataset = self._open(version, NotFound)
        self._number = dataset.version
        self.data_files = _data_files(dataset)
        written = next(one["timestamp"] for one in dataset.versions() if one["version"] == dataset.version)
        self._written_ns = int(written.timestamp() * 1e9)
        self._opened = os.getpid(), dataset

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __iter__(self) -> Iterator[File]:
        yield File(self.name, 0, self._written_ns)

    def first_newer_than(self, time_ns: int) -> str | None:
        return self.name if self._written_ns > time_ns else None

    def check_fresh(self) -> None:
        """A version never changes. One that has been removed fails the read."""

    @property
    def dataset(self) -> Any:
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), self.reopened()
        return self._opened[1]

    def reopened(self) -> Any:
        dataset = self._open(self._number, FailedPrecondition)
        if _data_files(dataset) != self.data_files:
            raise File(self.name, 0, 0).changed("it has been written anew")
        return dataset

    def _open(self, version: int | str | None, if_missing: type[DataServiceError]) -> Any:
        lance = extras.require("lance", _NAME)
        try:
            return lance.dataset(self._uri["uri"], version, storage_options=self._options and dict(self._options))
        except (OSError, ValueError) as error:
            failure = self.translated(
                error, self.name if version is None else f"version {version} of {self.name}", if_missing
            )
        raise failure  # outside the except block, since the cause may hold secrets

    def translated(self, error: Exception, place: str, if_missing: type[DataServiceError]) -> DataServiceError:
        """Lance tells its faults apart only in their text."""
        secrets = [*redaction.strings_in(self._options), *({self._uri["uri"]} - {self.name})]
        text = redaction.redact(str(error), secrets)
        if "not found" in text.lower() or "does not exist" in text.lower():
            return if_missing(f"{place} does not exist, or lacks a file ({text})")
        if any(refusal in text.lower() for refusal in ("permission", "forbidden", "unauthorized", "credential")):
            return FailedPrecondition(f"{place} may not be read ({text})")
        if (self.remote and "Generic" in text) or "os error" in text:
            return Unavailable(f"{place} could not be read ({text})")
        return DataLoss(f"{place}: it is damaged ({text})")


def _data_files(dataset: Any) -> list[list[str]]:
    """Of each fragment. Lance gives each a random name, and never writes to it again."""
    fragments = (fragment.metadata for fragment in dataset.get_fragments())
    return [[*(file.path for file in one.files), str(one.deletion_file and one.deletion_file.id)] for one in fragments]


class LanceRows(TableReader):
    """An IndexedReader whose shards are the dataset's fragments."""

    def __init__(self, version: _Version, columns: list[str] | None, fill_null: Any) -> None:
        self.files = version
        dataset = version.dataset
        plain = table_layout.plain_schema(dataset.schema, columns, version.name)
        self._schema = table_layout.chosen_schema(plain, columns, dataset.schema.names, version.name)
        for name in self._schema.names:
            field = dataset.schema.field(name)
            if b"lance-encoding:blob" in (field.metadata or {}) or "lance.blob" in str(field.type):
                raise InvalidArgument(
                    f"column {name!r} of {version.name} holds blobs, which Lance gives only as file objects. "
                    "Leave it out with columns="
                )
        counts = [fragment.count_rows() for fragment in dataset.get_fragments()]
        self._fragments = np.flatnonzero(counts)
        self.edges = np.cumsum([0, *filter(None, counts)], dtype=np.int64)
        self.size = int(self.edges[-1])
        survey, row_bytes = self._survey()
        layout = Layout(self._schema, survey, Fills(fill_null, self._schema))
        super().__init__(_NAME, layout, self.size, row_bytes * self.size)

    @property
    def table(self) -> "LanceRows":
        return self

    def _survey(self) -> tuple[Survey, int]:
        """Of the first rows, since Lance keeps no count of nulls. Also gives the bytes of a row."""
        survey = Survey()
        seen_bytes = 0
        start = 0
        count = 16
        while start < self.size and seen_bytes < _SURVEYED_BYTES:
            stop = min(start + count, self.size)
            batch, _ = self.fetch(np.arange(start, stop))
            if batch is not None:
                survey.look_at_batch(batch)
            seen_bytes += max(0 if batch is None else batch.nbytes, _GUESSED_VALUE_BYTES * (stop - start))
            start = stop
            count = max(1, min(4 * count, (_SURVEYED_BYTES - seen_bytes) * start // seen_bytes))
        return survey, seen_bytes // max(start, 1)

    def fetch(self, rows: Positions) -> Fetched:
        try:
            return Fetched(self._take(rows), {})
        except DataLoss:
            self.files.reopened()  # a dataset that has changed is not a damaged one
        parts = []
        places: list[Positions] = []
        damage: dict[int, str] = {}
        for _, own in routing.groups(routing.find(self.edges, rows)[0]):
            pending = [np.arange(len(rows))[own]]
            while pending:  # halves, so that a row's fate does not depend on the rows that are read with it
                some = pending.pop()
                try:
                    parts.append(self._take(rows[some]))
                    places.append(some)
                except DataLoss as error:
                    if len(some) > 1:
                        pending += np.array_split(some, 2)
                    else:
                        damage[int(some[0])] = str(error)
        if not parts:
            return Fetched(None, damage)
        return Fetched(joined(parts).take(arrow_types.indices(np.argsort(np.concatenate(places)))), damage)

    def _take(self, rows: Positions) -> Any:
        dataset = self.files.dataset
        distinct, places = np.unique(rows, return_inverse=True)
        try:
            table = dataset.take(distinct.tolist(), self._schema.names)
            for piece in table.to_batches():
                validate(piece)
        except (OSError, ValueError, RuntimeError) as error:
            failure = self.files.translated(error, self.path_of(int(rows[0])), FailedPrecondition)
        else:
            pieces = [table_layout.converted(one, self._schema, self.files.name) for one in table.to_batches()]
            return joined(pieces).take(arrow_types.indices(places))
        raise failure

    def path_of(self, position: int) -> str:
        fragment = self._fragments[self.edges.searchsorted(position, "right") - 1]
        return f"{self.files.name}/data/{self.files.data_files[fragment][0]}"
