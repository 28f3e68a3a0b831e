"""The methods of Dataset that read tables. Each imports its reader when it is called."""

import os
import sys
from collections.abc import Iterable
from typing import Any, Generic, cast

from dataservice.dataset.base import DatasetBase, DatasetOfDicts
from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.errors import InvalidArgument


class TableSources(DatasetBase, Generic[DatasetOfDicts]):
    """docs/formats/tables.md describes the formats, and the type that each kind of column has in a row and a batch."""

    @classmethod
    def from_parquet(
        cls,
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        filters: Any = None,
        fill_null: Any = None,
        storage_options: StorageOptions = None,
    ) -> DatasetOfDicts:
        """Reads the rows of Parquet files.

        A folder with a name such as `year=2024` gives a column too. The dataset is a stream whose shards are its row
        groups, until `shuffle()`, `shuffle(shards=n)` or `dataset[i]` gives it an index. This source needs pyarrow,
        from the extra `parquet`.

        After such a shuffle, `batch` gathers whole columns and makes no rows, which is much faster. To keep that speed,
        put `map` and `ignore_errors` after `batch`, and use `filters` in place of `filter`. docs/formats/tables.md
        lists the type that each kind of column has in a row and in a batch.

        Examples:
            >>> good = Dataset.from_parquet("reviews.parquet", filters=[("stars", ">=", 4)])
            >>> list(good)
            [{'text': 'Works well', 'stars': 5}, {'text': 'Good value', 'stars': 4}]
            >>> list(Dataset.from_parquet("reviews.parquet", columns=["stars"], batch_size=2))
            [{'stars': array([5, 1])}, {'stars': array([4])}]

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form.
            columns: The columns to read, in this order. By default all columns are read.
            batch_size: Makes each element a dict of columns with this many rows, which is the quickest way to read in
                order. Such a batch never spans two row groups, so the last batch of each row group may be short.
                `shuffle()` then permutes whole batches.
            filters: The rows to keep, as `pyarrow.parquet.read_table` takes them. That is a list of
                `(column, operator, value)` that must all hold, a list of such lists of which one must hold, or a
                pyarrow expression. A filter may test columns that `columns` leaves out, and it sees nulls before they
                are filled. Files and row groups that it rules out are not read.
            fill_null: What replaces nulls. A number replaces null numbers and booleans, also within lists, structs and
                tensors, and must fit each column that has a null. A `str`, `bytes`, time or `Decimal` replaces the
                nulls of that type. A dict gives each named column its own value. `numpy.ma.masked`, alone or in the
                dict, always gives masks, and values and offsets for lists. By default a null is None in a row. A
                column of numbers that holds a null is a masked array in the batches of `batch_size`, and of `batch`
                after `shuffle()`. Any other `batch` collates rows, and refuses a None among numbers. A masked array
                does not become a tensor under `framework="torch"` or `"jax"`.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts by column name, with one dict for each row or, with `batch_size`, for each batch.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: A column has types in different files that cannot be joined. During iteration, a column
                holds a null or a list length that was not seen when the dataset was built. The message then names the
                `fill_null` to pass.
            DataLoss: A file is empty, or its footer is damaged. During iteration, a row group is damaged.
        """
        from dataservice.sources.tables import parquet

        return cast(
            DatasetOfDicts,
            cls._from_source(parquet.source(paths, columns, batch_size, filters, fill_null, storage_options)),
        )

    @classmethod
    def from_arrow(
        cls,
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        fill_null: Any = None,
        storage_options: StorageOptions = None,
    ) -> DatasetOfDicts:
        """Reads the rows of Arrow files.

        The files may be in Arrow's file or stream format, Feather 2, or the `.arrow` files of Hugging Face. The dataset
        is indexed, and each machine scans each file once for that. This source needs pyarrow, from the extra `parquet`.

        Examples:
            >>> Dataset.from_arrow("reviews.arrow", columns=["text"])[2]
            {'text': 'Good value'}

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. For a folder from Hugging
                Face's `save_to_disk`, name one split, as in `"saved/train"`. The `cache-*.arrow` files in it are passed
                over.
            columns: The columns to read, in this order. By default all columns are read.
            fill_null: What replaces nulls, as for `from_parquet`.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset with a dict for each row. Hugging Face's images and audio are dicts of `"bytes"` and `"path"`.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: A column has types in different files that cannot be joined.
            DataLoss: A file is empty, or its schema is damaged. During iteration, a record batch is damaged.
        """
        from dataservice.sources.tables import arrow_ipc

        return cast(DatasetOfDicts, cls._from_source(arrow_ipc.source(paths, columns, fill_null, storage_options)))

    @classmethod
    def from_lance(
        cls,
        path: str | os.PathLike[str],
        *,
        columns: Iterable[str] | None = None,
        version: int | str | None = None,
        fill_null: Any = None,
        storage_options: StorageOptions = None,
    ) -> DatasetOfDicts:
        """Reads the rows of one version of a Lance dataset.

        The dataset is indexed, and leaves out deleted rows. For `shuffle(shards=n)`, a shard is a fragment. This source
        needs pylance, from the extra `lance`.

        Examples:
            >>> Dataset.from_lance("reviews.lance")[0]
            {'text': 'Works well', 'stars': 5}

        Args:
            path: The folder or URL of the Lance dataset.
            columns: The columns to read, in this order. By default all columns are read. Blob columns must be left out.
            version: A version's number or tag. The default is the latest version at the time of this call.
            fill_null: What replaces nulls, as for `from_parquet`.
            storage_options: Options for Lance's own client of an object store. Lance fetches the rows itself, so the
                host cache is not used.

        Returns:
            A dataset with a dict for each row.

        Raises:
            NotFound: There is no Lance dataset at `path`.
            InvalidArgument: A column to read holds blobs.
            DataLoss: During iteration, a data file is damaged.
        """
        from dataservice.sources.tables import lance

        return cast(DatasetOfDicts, cls._from_source(lance.source(path, columns, version, fill_null, storage_options)))


def table_of(given: Any, fill_null: Any) -> Table | BulkTable:
    """For `from_arrays`."""
    is_pandas = isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    if is_pandas or (hasattr(type(given), "__arrow_c_stream__") and hasattr(type(given), "columns")):
        from dataservice.sources.tables import memory_table

        return memory_table.MemoryTable(given, fill_null)
    if fill_null is not None:
        raise InvalidArgument("fill_null applies to a pandas or Arrow table, and not to a nest of arrays. Leave it out")
    return Table(given)
