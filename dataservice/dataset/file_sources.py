"""The methods of Dataset that read records and images from files. Each imports its reader when it is called."""

from collections.abc import Iterable
from typing import Any, Generic, Literal, cast, overload

from dataservice.dataset.base import (
    DatasetBase,
    DatasetOfAny,
    DatasetOfBytes,
    DatasetOfDicts,
    DatasetOfEncodedImages,
    DatasetOfImages,
    DatasetOfStr,
    DatasetOfStrDicts,
)
from dataservice.dataset.steps.files import Paths, StorageOptions


class FileSources(
    DatasetBase,
    Generic[
        DatasetOfAny,
        DatasetOfBytes,
        DatasetOfDicts,
        DatasetOfStr,
        DatasetOfStrDicts,
        DatasetOfImages,
        DatasetOfEncodedImages,
    ],
):
    """The sources for files of records, and for folders of images. docs/formats/files.md describes the formats."""

    @overload
    @classmethod
    def from_tfrecord(
        cls, paths: Paths, *, parse: Literal[True] = True, storage_options: StorageOptions = None
    ) -> DatasetOfDicts: ...
    @overload
    @classmethod
    def from_tfrecord(
        cls, paths: Paths, *, parse: Literal[False], storage_options: StorageOptions = None
    ) -> DatasetOfBytes: ...
    @overload
    @classmethod
    def from_tfrecord(cls, paths: Paths, *, parse: bool, storage_options: StorageOptions = None) -> DatasetOfAny: ...

    @classmethod
    def from_tfrecord(cls, paths: Paths, *, parse: bool = True, storage_options: StorageOptions = None) -> Any:
        """Reads the records of TFRecord files. TensorFlow is not needed.

        Both checksums of each record are verified.

        Examples:
            >>> examples = Dataset.from_tfrecord("reviews.tfrecord")
            >>> examples[0]
            {'stars': array([5]), 'text': [b'Works well']}

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form. Files may be compressed.
            parse: True parses each record as an `Example` or a `SequenceExample`. False gives each record's bytes,
                which any other kind of message needs.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts, or of `bytes` with `parse=False`. A feature is a 1-D array of int64 or float32, or a
                list of `bytes`, also when it has one value. A feature without a type is `[]`. The feature lists of a
                `SequenceExample` are in the same dict, each as a list of such values.

        Raises:
            NotFound: A path or a glob matches no file.
            DataLoss: During iteration, a record is damaged or a file is truncated.
        """
        from dataservice.sources import tfrecord

        return cls._from_source(tfrecord.source(paths, parse, storage_options))

    @classmethod
    def from_webdataset(cls, paths: Paths, *, storage_options: StorageOptions = None) -> DatasetOfDicts:
        """Reads the samples of tar files in the WebDataset layout.

        A sample is the consecutive members whose paths agree up to the first dot of the base name. Folders, hidden
        files, `__name__/` and names without a dot are passed over. A link or a sparse file is an error.

        Examples:
            >>> samples = Dataset.from_webdataset("reviews.tar")
            >>> samples[0]
            {'__key__': '0', 'txt': b'Works well', 'cls': b'5'}

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form. Files may be compressed.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts. `"__key__"` is the sample's name. Every other key is a member's extension in lower case,
                such as `"jpg"` or `"txt.gz"`, and holds the member's bytes. Nothing is decoded.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: The members of a sample are not adjacent. Pack the files with `tar --sort=name`. A streamed
                file may raise this only during iteration, and `ignore_errors` never skips it.
            DataLoss: During iteration, a header is damaged or a file is truncated.
        """
        from dataservice.sources import webdataset

        return cast(DatasetOfDicts, cls._from_source(webdataset.source(paths, storage_options)))

    @classmethod
    def from_jsonl(
        cls, paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None
    ) -> DatasetOfAny:
        """Reads files with one JSON value on each line, and files that are one JSON array.

        Blank lines are skipped. An array is read item by item, so it may be larger than memory. An array on a single
        line gives its items if the file is named `.json`, and is one element if the file is named `.jsonl` or
        `.ndjson`. Under any other name, it gives its items if the first item is an object.

        Examples:
            >>> reviews = Dataset.from_jsonl("reviews.jsonl")
            >>> reviews[1]
            {'text': 'Broke in a day', 'stars': 1}

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form. Files may be compressed.
            encoding: The encoding of files that have no byte-order mark. The default is UTF-8. A byte-order mark of
                UTF-8, UTF-16 or UTF-32 takes precedence.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of the values, as `json.loads` gives them.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: A file is one object on several lines. Load that file with `json.load`, and pass its
                records to `from_sequence`.
            DataLoss: During iteration, a record is not valid JSON.
        """
        from dataservice.sources import jsonl

        return cast(DatasetOfAny, cls._from_source(jsonl.source(paths, encoding, storage_options)))

    @classmethod
    def from_csv(
        cls,
        paths: Paths,
        *,
        delimiter: str | None = None,
        names: Iterable[str] | None = None,
        skip_lines: int = 0,
        encoding: str | None = None,
        quoting: Literal["auto", "minimal", "none"] | int = "auto",
        stray_rows: Literal["raise", "skip", "keep"] = "raise",
        storage_options: StorageOptions = None,
    ) -> DatasetOfStrDicts:
        """Reads the rows of CSV or TSV files.

        Values stay strings, so convert them in a `map`. Rows of nothing but delimiters and spaces are skipped.
        docs/formats/files.md says how headers, quotation marks and stray rows are recognised.

        Examples:
            >>> rows = Dataset.from_csv("reviews.csv")
            >>> rows[0]
            {'text': 'Works well', 'stars': '5'}
            >>> list(rows.map(lambda row: int(row["stars"])))
            [5, 1, 4]

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form. Files may be compressed.
            delimiter: One character. By default it is the comma, semicolon, tab or bar that fits the first rows, or the
                character that a line such as `sep=;` names.
            names: The column names, for files that have no header. By default each file's first row is its header.
            skip_lines: How many lines to pass over at the start of each file, before its header.
            encoding: The encoding of files that have no byte-order mark. The default is UTF-8. A byte-order mark of
                UTF-8, UTF-16 or UTF-32 takes precedence.
            quoting: What quotation marks mean. With `"minimal"`, they enclose a field that starts with one, and a mark
                within that field is doubled. With `"none"`, they are plain text, so each line is a row. `"auto"`
                decides for each file with tabs or bars, from about 256 KiB of rows around the first mark, and is
                `"minimal"` for any other delimiter. `csv.QUOTE_MINIMAL`, `csv.QUOTE_ALL` and `csv.QUOTE_NONE` are
                accepted too.
            stray_rows: What to do with a row that contradicts the columns, such as units below the header or a total at
                the end. `"skip"` leaves such rows out of every file, and `"keep"` gives them as data. `"raise"` raises
                before the first element, unless a later step may drop the row. Those steps are `filter`, `flat_map`,
                `map_split` and `ignore_errors`, and `skip` or `take` on one unshuffled file. `"raise"` examines at most
                16 local or 4 remote files.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts from column names to strings.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: A file's delimiter, header or quoting is in doubt, or a file has a stray row. The message
                names the option to pass.
            DataLoss: During iteration, a row is damaged.
        """
        from dataservice.sources import csv

        step = csv.source(paths, delimiter, names, skip_lines, encoding, quoting, stray_rows, storage_options)
        return cast(DatasetOfStrDicts, cls._from_source(step))

    @classmethod
    def from_text(
        cls, paths: Paths, *, encoding: str | None = None, storage_options: StorageOptions = None
    ) -> DatasetOfStr:
        """Reads the lines of text files.

        A line ends at LF, CRLF or CR. Blank lines are kept.

        Examples:
            >>> list(Dataset.from_text("reviews.txt"))
            ['Works well', 'Broke in a day', 'Good value']

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form. Files may be compressed.
            encoding: The encoding of files that have no byte-order mark. The default is UTF-8. A byte-order mark of
                UTF-8, UTF-16 or UTF-32 takes precedence.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of strings, without their line endings.

        Raises:
            NotFound: A path or a glob matches no file.
            DataLoss: During iteration, a line cannot be decoded or the compression is damaged.
        """
        from dataservice.sources import text

        return cast(DatasetOfStr, cls._from_source(text.source(paths, encoding, storage_options)))

    @overload
    @classmethod
    def from_image_folder(
        cls,
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: Literal[True] = True,
        mode: Literal["RGB"] | None = "RGB",
        storage_options: StorageOptions = None,
    ) -> DatasetOfImages: ...
    @overload
    @classmethod
    def from_image_folder(
        cls,
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: Literal[False],
        mode: Literal["RGB"] | None = "RGB",
        storage_options: StorageOptions = None,
    ) -> DatasetOfEncodedImages: ...
    @overload
    @classmethod
    def from_image_folder(
        cls,
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: bool,
        mode: Literal["RGB"] | None = "RGB",
        storage_options: StorageOptions = None,
    ) -> DatasetOfAny: ...

    @classmethod
    def from_image_folder(
        cls,
        root: Paths,
        *,
        classes: Iterable[str] | None = None,
        decode: bool = True,
        mode: Literal["RGB"] | None = "RGB",
        storage_options: StorageOptions = None,
    ) -> Any:
        """Reads labelled images, with one folder for each class.

        An image's class is the first folder below `root`. If the image is named by itself, or `root` has no such
        folders, its class is the folder that it is in. JPEG, PNG, WebP, BMP, GIF, TIFF and PPM files are found by their
        extensions. The dataset is always indexed. Decoding needs Pillow, from the extra `images`.

        Examples:
            >>> photos = Dataset.from_image_folder("pets")
            >>> photos.classes
            ['cat', 'dog']
            >>> pixels, label = photos[0]
            >>> pixels.shape, label
            ((375, 500, 3), 0)

        Args:
            root: The directory or URL that holds the folders of the classes. A glob or a list of images works too.
            classes: The class of each label. By default the classes are the folders that have images, sorted. Pass
                `train.classes` for a validation set that may lack some classes.
            decode: False gives each file's bytes. The transforms of `dataservice.image` take those bytes, and decode
                only the crop that they need.
            mode: `"RGB"` gives three channels of uint8 and drops alpha. A 16-bit image gives its high bytes. None keeps
                each file's own channels and depth, as uint8, uint16, int32 or float32, and expands a palette. None
                cannot read several channels of 16 bits, so pass `decode=False` for such files.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of pairs `(image, label)`. The image is an array of shape (height, width, channels), turned as its
                EXIF data says. The label is an `int` index into the dataset's `classes`.

        Raises:
            NotFound: There is no image under `root`.
            InvalidArgument: An image lies beside the folders of the classes, or `classes` lacks an image's class.
                During iteration, `mode` would lose an image's values, as with floats that are not levels from 0 to 255,
                or 16-bit values within an eighth of their range.
            DataLoss: During iteration, an image is damaged.
        """
        from dataservice.sources import image_folder

        return cls._from_source(image_folder.source(root, classes, decode, mode, storage_options))
