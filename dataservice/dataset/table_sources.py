"""The methods of Dataset that read tables. Each imports its reader when it is called."""

from collections.abc import Iterable

from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, StorageOptions


class TableSources(SourceMethods):
    @classmethod
    def from_parquet(
        cls: type[Source],
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Each row as a dict or, much faster, each `batch_size` rows of a row group as a dict of columns."""
        from dataservice.sources import parquet

        return cls._from_source(parquet.source(paths, columns, batch_size, storage_options))
