"""The methods of Dataset that read tables. Each imports its reader when it is called."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.errors import InvalidArgument


class TableSources(SourceMethods):
    """See docs/tables.md."""

    @classmethod
    def from_parquet(
        cls: type[Source],
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        filters: Any = None,
        fill_null: Any = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Each row of Parquet files as a dict. Folder names such as `year=2024` give columns too.

        Example:
            rows = Dataset.from_parquet("s3://bucket/events", filters=[("year", ">=", 2024)], fill_null=0)
            batches = rows.shuffle().batch(1024)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL or a list of those.
            columns: The columns to read, in this order. By default, all.
            batch_size: Gives each `batch_size` rows of a row group as a dict of columns, instead of rows.
            filters: The rows to keep, as `pyarrow.parquet.read_table` takes them: a list of
                `(column, operator, value)` that must all hold, a list of such lists, or a pyarrow expression.
            fill_null: The value that replaces nulls, or a dict of values by column. Without one, a column of numbers
                that holds a null is a masked array in every batch.
            storage_options: For the fsspec driver of a URL.
        """
        from dataservice.sources.tables import parquet

        return cls._from_source(parquet.source(paths, columns, batch_size, filters, fill_null, storage_options))

    @classmethod
    def from_arrow(
        cls: type[Source],
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        fill_null: Any = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Each row of Arrow files as a dict: the IPC file and stream formats, Feather, and Hugging Face's `.arrow`.

        Example:
            batches = Dataset.from_arrow("saved/train", columns=["input_ids"]).shuffle().batch(64)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL or a list of those.
            columns: The columns to read, in this order. By default, all.
            fill_null: The value that replaces nulls, or a dict of values by column.
            storage_options: For the fsspec driver of a URL.
        """
        from dataservice.sources.tables import arrow_ipc

        return cls._from_source(arrow_ipc.source(paths, columns, fill_null, storage_options))

    @classmethod
    def from_lance(
        cls: type[Source],
        path: str | os.PathLike[str],
        *,
        columns: Iterable[str] | None = None,
        version: int | str | None = None,
        fill_null: Any = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Each row of one version of a Lance dataset as a dict.

        Example:
            batches = Dataset.from_lance("vectors.lance", columns=["vector", "label"]).shuffle().batch(256)

        Args:
            path: The dataset's folder or URL.
            columns: The columns to read, in this order. By default, all.
            version: A version's number or tag. By default, the one that is the latest now.
            fill_null: The value that replaces nulls, or a dict of values by column.
            storage_options: For Lance's own client of an object store.
        """
        from dataservice.sources.tables import lance

        return cls._from_source(lance.source(path, columns, version, fill_null, storage_options))


def table_of(given: Any, fill_null: Any) -> Table | BulkTable:
    """For `from_arrays`."""
    is_pandas = isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    if is_pandas or (hasattr(type(given), "__arrow_c_stream__") and hasattr(type(given), "columns")):
        from dataservice.sources.tables import memory_table

        return memory_table.MemoryTable(given, fill_null)
    if fill_null is not None:
        raise InvalidArgument("fill_null applies to a pandas or Arrow table, and not to a nest of arrays. Leave it out")
    return Table(given)
