"""The methods of Dataset that read arrays, tokens and the stores of other libraries."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, StorageOptions


class FormatSources(SourceMethods):
    """Each method imports its reader when it is called. See docs/formats.md."""

    @classmethod
    def from_npy(
        cls: type[Source], paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The rows of .npy and .npz files. A row of a .npz file or of a structured array is a dict.

        Example:
            rows = Dataset.from_npy("train/*.npz", columns=["image", "label"])

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL or a list of those.
            columns: The arrays or fields to read. By default all.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources.formats import npy

        return cls._from_source(npy.source(paths, columns, storage_options))

    @classmethod
    def from_huggingface(cls: type[Source], dataset: Any) -> Source:
        """The examples of a Hugging Face dataset, in its own format and order.

        Example:
            stream = datasets.load_dataset("json", data_files="*.jsonl", split="train", streaming=True)
            examples = Dataset.from_huggingface(stream).shuffle(10_000)

        Args:
            dataset: A `datasets.Dataset`, which is indexed, or a `datasets.IterableDataset`. The files of an
                `IterableDataset` are read in parallel, unless a step such as its own `shuffle` or `take` spans them.
        """
        from dataservice.sources import huggingface

        return cls._from_source(huggingface.source(dataset))

    @classmethod
    def from_mds(
        cls: type[Source],
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        decode: bool = True,
        storage_options: StorageOptions = None,
    ) -> Source:
        """The samples that MosaicML Streaming's `MDSWriter` wrote, as dicts. Shards may be compressed.

        Example:
            samples = Dataset.from_mds("s3://bucket/train").shuffle(shards=16)

        Args:
            paths: A folder with an index.json, that file itself, a glob of either, or a list of those. May be URLs.
            columns: The columns to read. By default all. A pickled column must be left out.
            decode: Whether JPEG and PNG columns give Pillow images, or their bytes.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources.formats import mds

        return cls._from_source(mds.source(paths, columns, decode, storage_options))

    @classmethod
    def from_tokens(
        cls: type[Source],
        paths: Paths,
        sequence_length: int | None = None,
        *,
        overlap: int = 0,
        dtype: DTypeLike | None = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """Arrays of tokens, from Megatron's .bin and .idx files or from flat files of tokens.

        Example:
            sequences = Dataset.from_tokens("corpus_text_document", 2049, overlap=1).shuffle()
            pairs = sequences.map(lambda tokens: (tokens[:-1], tokens[1:]))

        Args:
            paths: A file, Megatron's prefix of a pair, a directory, a glob, a URL or a list of those.
            sequence_length: Cuts each file into sequences of this many tokens, across documents, and leaves out a
                shorter rest at the file's end. Without it, the elements are the sequences that the .idx file names.
            overlap: How many tokens at a sequence's end also begin the next sequence.
            dtype: The tokens' type in a file that has no header and no .idx file, such as "uint16".
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources.formats import tokens

        return cls._from_source(tokens.source(paths, sequence_length, overlap, dtype, storage_options))

    @classmethod
    def from_hdf5(
        cls: type[Source], paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The rows of the arrays in HDF5 files, as dicts by the arrays' paths. Needs h5py.

        Example:
            rows = Dataset.from_hdf5("scans/*.h5", columns=["images", "labels"]).shuffle(shards=64)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL or a list of those.
            columns: The paths of the arrays to read, which must have one length. By default all that have rows.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources.formats import hdf5

        return cls._from_source(hdf5.source(paths, columns, storage_options))

    @classmethod
    def from_zarr(
        cls: type[Source], paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> Source:
        """The rows of a Zarr array. Those of a group are dicts by the arrays' paths. Needs zarr.

        Example:
            rows = Dataset.from_zarr("s3://bucket/weather.zarr", columns=["wind", "rain"]).shuffle(shards=64)

        Args:
            paths: The folder of an array or a group, a glob of such folders, or a list of those. May be URLs.
            columns: The paths of a group's arrays to read, which must have one length. By default all that have rows.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources.formats import zarr

        return cls._from_source(zarr.source(paths, columns, storage_options))

    @classmethod
    def from_array_record(cls: type[Source], paths: Paths) -> Source:
        """Each record of local ArrayRecord files, as bytes. Needs array-record.

        Example:
            examples = Dataset.from_array_record("train/*.array_record").shuffle().map(json.loads)

        Args:
            paths: A file, a directory, a glob, a brace pattern or a list of those.
        """
        from dataservice.sources.formats import array_record

        return cls._from_source(array_record.source(paths))

    @classmethod
    def from_files(cls: type[Source], paths: Paths, *, storage_options: StorageOptions = None) -> Source:
        """Each file as a dict of its "path" and its "data", which is its bytes as they are stored.

        Example:
            texts = Dataset.from_files("articles/**/*.txt").shuffle().map(lambda file: file["data"].decode())

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL or a list of those.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.sources.formats import whole_files

        return cls._from_source(whole_files.source(paths, storage_options))
