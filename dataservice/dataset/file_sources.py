"""The methods of Dataset that read records and images from files. Each imports its reader when it is called."""

from collections.abc import Iterable
from typing import Literal

from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, ReadIndexedFiles, StorageOptions
from dataservice.dataset.steps.step import Step


class FileSources(SourceMethods):
    """The sources for files of records, and for folders of images. docs/sources.md describes them."""

    @classmethod
    def from_tfrecord(
        cls: type[Source], paths: Paths, *, parse: bool = True, storage_options: StorageOptions = None
    ) -> Source:
        """The records of TFRecord files, each as a dict of its features.

        Example:
            examples = Dataset.from_tfrecord("train-*.tfrecord")
            labels = examples.map(lambda example: example["label"][0])

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. Files may be compressed.
            parse: Whether the records are Examples or SequenceExamples. False gives each record's bytes.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources import tfrecord

        return cls._from_source(tfrecord.source(paths, parse, storage_options))

    @classmethod
    def from_webdataset(cls: type[Source], paths: Paths, *, storage_options: StorageOptions = None) -> Source:
        """The samples of tar files, each as a dict of "__key__" and the bytes of its members by their extensions.

        Example:
            samples = Dataset.from_webdataset("shard-{000..127}.tar")
            pairs = samples.map(lambda sample: (sample["jpg"], int(sample["cls"])))

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. Files may be compressed.
            storage_options: Passed to the fsspec driver of a URL.

        Raises:
            InvalidArgument: The members of a sample are not adjacent in their file.
        """
        from dataservice.sources import webdataset

        return cls._from_source(webdataset.source(paths, storage_options))

    @classmethod
    def from_jsonl(
        cls: type[Source], paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The JSON value on each line that is not blank, or each item of a file that is one JSON array.

        Example:
            records = Dataset.from_jsonl(["web/*.jsonl.gz", "instructions.json"])
            texts = records.map(lambda record: record["text"])

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. Files may be compressed.
            encoding: For files without a byte-order mark. The default is UTF-8.
            storage_options: Passed to the fsspec driver of a URL.
        """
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
        quoting: Literal["auto", "minimal", "none"] | int = "auto",
        stray_rows: Literal["raise", "skip", "keep"] = "raise",
        storage_options: StorageOptions = None,
    ) -> Source:
        """The rows of CSV or TSV files, each as a dict of strings.

        Example:
            rows = Dataset.from_csv("reviews.tsv")
            pairs = rows.map(lambda row: (row["text"], int(row["stars"])))

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. Files may be compressed.
            delimiter: One character. By default it is the comma, semicolon, tab or bar that fits the first rows.
            names: The columns of files that have no header.
            skip_lines: How many lines to pass over at the start of each file, before its header.
            encoding: For files without a byte-order mark. The default is UTF-8.
            quoting: "minimal" if quotation marks enclose fields, or "none" if they are plain text. "auto" finds that
                out for each file with tabs or bars, and is "minimal" for any other. `csv.QUOTE_MINIMAL`,
                `csv.QUOTE_ALL` and `csv.QUOTE_NONE` are accepted too.
            stray_rows: What to do with a row of units below the header, or a total at the end, whose cells
                contradict the columns. "raise" raises before the first element, unless a later step such as `filter`
                may drop the row. "skip" leaves the row out, and "keep" gives it as data.
            storage_options: Passed to the fsspec driver of a URL.

        Raises:
            InvalidArgument: A file's delimiter, header or quoting is in doubt. The message names the option to pass.
        """
        from dataservice.sources import csv

        step = csv.source(paths, delimiter, names, skip_lines, encoding, quoting, stray_rows, storage_options)
        return cls._from_source(step)

    @classmethod
    def from_text(
        cls: type[Source], paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The lines of text files, each as a string without its ending.

        Example:
            lines = Dataset.from_text("books/*.txt").filter(str.strip)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. Files may be compressed.
            encoding: For files without a byte-order mark. The default is UTF-8.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources import text

        return cls._from_source(text.source(paths, encoding, storage_options))

    @classmethod
    def from_image_folder(
        cls: type[Source],
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: bool = True,
        mode: Literal["RGB"] | None = "RGB",
        storage_options: StorageOptions = None,
    ) -> Source:
        """Pairs (image, label) from a folder for each class. An image is an array of (height, width, channels).

        Example:
            train = Dataset.from_image_folder("photos/train")
            test = Dataset.from_image_folder("photos/test", classes=train.classes)

        Args:
            root: The directory or URL that holds the classes' folders. Globs and lists of images work too.
            classes: The class of each label. By default these are the folders that have images, sorted.
            decode: False gives each file's bytes instead of an array.
            mode: "RGB" gives three channels of uint8, and refuses an image whose values that would lose, such as
                one of floats. None keeps each file's own depth and channels.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources import image_folder

        return cls._from_source(image_folder.source(root, classes, decode, mode, storage_options))


def classes_of(step: Step) -> list[str]:
    while len(step.inputs) == 1:
        step = step.input
    if not (isinstance(step, ReadIndexedFiles) and hasattr(step.code, "classes")):
        raise AttributeError("only a dataset that is made from one from_image_folder() has classes")
    return list(step.code.classes)
