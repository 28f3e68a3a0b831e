"""The methods of Dataset that read arrays, tokens and the stores of other libraries."""

from collections.abc import Iterable
from typing import Any

from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, StorageOptions


class FormatSources(SourceMethods):
    @classmethod
    def from_npy(
        cls: type[Source], paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The rows of .npy files. Those of .npz files and of structured arrays are dicts, of `columns` if given."""
        from dataservice.sources import npy

        return cls._from_source(npy.source(paths, columns, storage_options))

    @classmethod
    def from_huggingface(cls: type[Source], dataset: Any) -> Source:
        """The examples of a `datasets.Dataset` or `datasets.IterableDataset`, in its own format."""
        from dataservice.sources import huggingface

        return cls._from_source(huggingface.source(dataset))
