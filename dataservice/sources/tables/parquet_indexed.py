"""Parquet by index. Each row group is a shard, which a machine decodes once into the host cache."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps.files import ShardWindow
from dataservice.errors import DataLoss
from dataservice.sources.cache.planner import Planned
from dataservice.sources.progress import Progress
from dataservice.sources.source_file import in_threads
from dataservice.sources.tables.parquet_decoder import GroupDecoder
from dataservice.sources.tables.table_layout import Layout
from dataservice.sources.tables.table_shards import Decoded, ShardedTable

_ROWS_PER_BLOCK = 1 << 20


class IndexedRows(ShardedTable):
    """An IndexedReader of the stream's rows.

    Args:
        decoder: Reads the files.
        layout: The columns and their forms.
        groups: A row for each row group, with the fields of `parquet_catalog.Group`.
        batch_size: The stream's, which decides how many rows before a damage can be had.
    """

    def __init__(self, decoder: GroupDecoder, layout: Layout, groups: Positions, batch_size: int | None) -> None:
        self._decoder = decoder
        self._batch_size = batch_size
        files, numbers, counts, sizes = groups.T
        if decoder.row_filter is not None:
            with Progress("filtering", "row groups", len(groups)) as progress:
                passing = np.array(in_threads(lambda group: decoder.count(*group[:2]), groups.tolist(), progress))
            sizes = (sizes * (passing / counts)).astype(np.int64) + 1
            counts = passing.astype(np.int64)
        has_rows = counts > 0
        self._groups = np.stack([files, numbers], axis=1)[has_rows]
        super().__init__(
            "from_parquet", layout, decoder.files.files, np.stack([files, counts, sizes], axis=1)[has_rows]
        )

    @property
    def file_of_parts(self) -> Positions:
        files: Positions = self._groups[:, 0]
        return files

    def key_of(self, shard: int) -> str:
        number, group = self._groups[shard].tolist()
        return f"{group} {self._decoder.description(number)}"

    def download(self, shard: int) -> None:
        if self._decoder.files.fits_cache:
            number, group = self._groups[shard].tolist()
            for task in self._decoder.begin_fetching(number, group, self.layout.schema.names):
                task.result()

    def decode(self, shard: int) -> Decoded:
        number, group = self._groups[shard].tolist()
        schema = self.layout.schema
        pieces: list[Any] = []
        try:
            with contextlib.suppress(DataLoss):
                pieces = list(self._decoder.batches(number, group, schema, _ROWS_PER_BLOCK, keeps_bytes=False))
            if not pieces:
                for piece in self._decoder.batches(number, group, schema, self._batch_size, keeps_bytes=False):
                    pieces.append(piece)
        except DataLoss as error:
            return Decoded(pieces, str(error))
        if sum(map(len, pieces)) != self.edges[shard + 1] - self.edges[shard]:
            raise self.files[number].changed("other rows pass the filter")
        return Decoded(pieces)


class IndexedBatches(Planned):
    """An IndexedReader of the batches that the stream gives with `batch_size`."""

    def __init__(self, rows: IndexedRows, batch_size: int) -> None:
        self._rows = rows
        self._batch_size = batch_size
        self.files = rows.files
        self.edges = np.cumsum([0, *(-(-np.diff(rows.edges) // batch_size)).tolist()], dtype=np.int64)
        self.size = int(self.edges[-1])

    def read(self, positions: Positions) -> Iterator[Any]:
        shards, numbers, _ = routing.find(self.edges, positions)
        return itertools.starmap(self._batch, zip(shards.tolist(), numbers.tolist(), strict=True))

    def _batch(self, shard: int, number: int) -> Any:
        first, end = self._rows.edges[shard : shard + 2].tolist()
        start = number * self._batch_size
        stop = min(start + self._batch_size, end - first)
        self._rows.check_files(np.array([shard]))
        decoded = self._rows.shard(shard)
        if stop > sum(map(len, decoded.pieces)):
            return Failure(DataLoss(decoded.damage), "")
        return self._rows.layout.columns(self._rows.in_layout(decoded.pieces[0].slice(start, stop - start)))

    @property
    def file_of_parts(self) -> Positions:
        return self._rows.file_of_parts

    def path_of(self, position: int) -> str:
        return self._rows.path_of(self._rows.edges[self.edges.searchsorted(position, "right") - 1])

    def prepared_bytes(self, shard: int) -> int:
        return self._rows.prepared_bytes(shard)

    def prepare_shard(self, shard: int) -> None:
        self._rows.prepare_shard(shard)

    def expect_shards(self, window: ShardWindow) -> None:
        self._rows.drop_past_windows(window)
        super().expect_shards(window)
