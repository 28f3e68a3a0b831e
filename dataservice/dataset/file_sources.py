"""The methods of Dataset that read files. Each imports its reader when it is called."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from dataservice.dataset.files import ReadIndexedFiles
from dataservice.dataset.plan import Options
from dataservice.dataset.step import Step

if TYPE_CHECKING:
    from dataservice.dataset.dataset import Dataset

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
StorageOptions: TypeAlias = Mapping[str, Any] | None


class FileSources:
    """`paths` is a file, a directory, a glob, a brace pattern, a URL or a list of those. See docs/sources.md."""

    @staticmethod
    def from_tfrecord(paths: Paths, *, parse: bool = True, storage_options: StorageOptions = None) -> "Dataset":
        """Each Example or SequenceExample as a dict, or with `parse=False` each record's bytes."""
        from dataservice.sources import tfrecord

        return _dataset(tfrecord.source(paths, parse, storage_options))

    @staticmethod
    def from_webdataset(paths: Paths, *, storage_options: StorageOptions = None) -> "Dataset":
        """The samples of tar files, as dicts of "__key__" and each member's bytes under its extension."""
        from dataservice.sources import webdataset

        return _dataset(webdataset.source(paths, storage_options))

    @staticmethod
    def from_parquet(
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        batch_size: int | None = None,
        storage_options: StorageOptions = None,
    ) -> "Dataset":
        """Each row as a dict or, much faster, each `batch_size` rows of a row group as a dict of columns."""
        from dataservice.sources import parquet

        return _dataset(parquet.source(paths, columns, batch_size, storage_options))

    @staticmethod
    def from_jsonl(paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None) -> "Dataset":
        """The JSON value on each line that is not blank."""
        from dataservice.sources import jsonl

        return _dataset(jsonl.source(paths, encoding, storage_options))

    @staticmethod
    def from_csv(
        paths: Paths,
        *,
        delimiter: str | None = None,
        names: Iterable[str] | None = None,
        skip_lines: int = 0,
        encoding: str | None = None,
        storage_options: StorageOptions = None,
    ) -> "Dataset":
        """Each row as a dict of strings.

        The header is the first row after `skip_lines` lines, and shows the delimiter. Files without one take `names`.
        """
        from dataservice.sources import csv

        return _dataset(csv.source(paths, delimiter, names, skip_lines, encoding, storage_options))

    @staticmethod
    def from_text(paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None) -> "Dataset":
        """Each line as a string, without its ending."""
        from dataservice.sources import text

        return _dataset(text.source(paths, encoding, storage_options))

    @staticmethod
    def from_npy(
        paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> "Dataset":
        """The rows of .npy files. Those of .npz files and of structured arrays are dicts, of `columns` if given."""
        from dataservice.sources import npy

        return _dataset(npy.source(paths, columns, storage_options))

    @staticmethod
    def from_image_folder(
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: bool = True,
        storage_options: StorageOptions = None,
    ) -> "Dataset":
        """Pairs (image, label) from a folder for each class. A label is the folder's place in `classes`.

        An image is an upright RGB array of uint8, or with `decode=False` the file's bytes.
        """
        from dataservice.sources import image_folder

        return _dataset(image_folder.source(root, classes, decode, storage_options))

    @staticmethod
    def from_huggingface(dataset: Any) -> "Dataset":
        """The examples of a `datasets.Dataset` or `datasets.IterableDataset`, in its own format."""
        from dataservice.sources import huggingface

        return _dataset(huggingface.source(dataset))


def classes_of(step: Step) -> list[str]:
    while len(step.inputs) == 1:
        step = step.input
    if not (isinstance(step, ReadIndexedFiles) and hasattr(step.code, "classes")):
        raise AttributeError("only a dataset that is made from one from_image_folder() has classes")
    return list(step.code.classes)


def _dataset(step: Step) -> "Dataset":
    from dataservice.dataset.dataset import Dataset

    return Dataset(step, Options())
