"""The methods of Dataset that read records and images from files. Each imports its reader when it is called."""

from collections.abc import Iterable

from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, ReadIndexedFiles, StorageOptions
from dataservice.dataset.steps.step import Step


class FileSources(SourceMethods):
    """`paths` is a file, a directory, a glob, a brace pattern, a URL or a list of those. See docs/sources.md."""

    @classmethod
    def from_tfrecord(
        cls: type[Source], paths: Paths, *, parse: bool = True, storage_options: StorageOptions = None
    ) -> Source:
        """Each Example or SequenceExample as a dict, or with `parse=False` each record's bytes."""
        from dataservice.sources import tfrecord

        return cls._from_source(tfrecord.source(paths, parse, storage_options))

    @classmethod
    def from_webdataset(cls: type[Source], paths: Paths, *, storage_options: StorageOptions = None) -> Source:
        """The samples of tar files, as dicts of "__key__" and each member's bytes under its extension."""
        from dataservice.sources import webdataset

        return cls._from_source(webdataset.source(paths, storage_options))

    @classmethod
    def from_jsonl(
        cls: type[Source], paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The JSON value on each line that is not blank."""
        from dataservice.sources import jsonl

        return cls._from_source(jsonl.source(paths, encoding, storage_options))

    @classmethod
    def from_csv(
        cls: type[Source],
        paths: Paths,
        *,
        delimiter: str | None = None,
        names: Iterable[str] | None = None,
        skip_lines: int = 0,
        encoding: str | None = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Each row as a dict of strings.

        The header is the first row after `skip_lines` lines, and shows the delimiter. Files without one take `names`.
        """
        from dataservice.sources import csv

        return cls._from_source(csv.source(paths, delimiter, names, skip_lines, encoding, storage_options))

    @classmethod
    def from_text(
        cls: type[Source], paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """Each line as a string, without its ending."""
        from dataservice.sources import text

        return cls._from_source(text.source(paths, encoding, storage_options))

    @classmethod
    def from_image_folder(
        cls: type[Source],
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: bool = True,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Pairs (image, label) from a folder for each class. A label is the folder's place in `classes`.

        An image is an upright RGB array of uint8, or with `decode=False` the file's bytes.
        """
        from dataservice.sources import image_folder

        return cls._from_source(image_folder.source(root, classes, decode, storage_options))


def classes_of(step: Step) -> list[str]:
    while len(step.inputs) == 1:
        step = step.input
    if not (isinstance(step, ReadIndexedFiles) and hasattr(step.code, "classes")):
        raise AttributeError("only a dataset that is made from one from_image_folder() has classes")
    return list(step.code.classes)
