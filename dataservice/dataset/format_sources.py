"""The methods of Dataset that read arrays, tokens and the stores of other libraries."""

from collections.abc import Iterable
from typing import Any, Generic, cast

from numpy.typing import DTypeLike

from dataservice.dataset.base import DatasetBase, DatasetOfAny, DatasetOfArrays, DatasetOfBytes, DatasetOfDicts
from dataservice.dataset.steps.files import Paths, StorageOptions


class FormatSources(DatasetBase, Generic[DatasetOfAny, DatasetOfBytes, DatasetOfDicts, DatasetOfArrays]):
    """Each method imports its reader when it is called. docs/formats/arrays.md describes the formats."""

    @classmethod
    def from_npy(
        cls, paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> DatasetOfAny:
        """Reads the rows of NumPy's `.npy` and `.npz` files.

        Files from `save` and `savez` are indexed. Compressed files, and remote files in Fortran order, are a stream
        that has `len()`. Shuffle such a stream with a `buffer_size`. Nothing is unpickled.

        Examples:
            >>> np.savez("scans.npz", image=np.zeros((50, 8, 8), np.uint8), label=np.arange(50))
            >>> rows = Dataset.from_npy("scans.npz")
            >>> len(rows), rows[7]["image"].shape, int(rows[7]["label"])
            (50, (8, 8), 7)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form.
            columns: The arrays of a `.npz` file, or the fields of a structured array, to read. By default all are read.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of the rows along the first axis, in native byte order. A row is an array or a NumPy scalar. A row
                of a `.npz` file or of a structured array is a dict of those.

        Raises:
            NotFound: A path or a glob matches no file.
            DataLoss: A file is empty, its header is damaged, or a member of a `.npz` file fails its checksum.
        """
        from dataservice.sources.formats import npy

        return cast(DatasetOfAny, cls._from_source(npy.source(paths, columns, storage_options)))

    @classmethod
    def from_huggingface(cls, dataset: Any) -> DatasetOfAny:
        """Reads one split of a Hugging Face dataset.

        Executors read the files of an `IterableDataset` in parallel. Its own `map` and `filter` run on each file
        separately, so their functions must not rely on earlier files. A single executor reads the whole stream after a
        step of that library which spans files, such as its `shuffle` or `take`. To stay parallel, apply such steps
        after `from_huggingface`.

        Examples:
            >>> import datasets
            >>> table = datasets.Dataset.from_dict({"text": ["Works well", "Good value"]})
            >>> Dataset.from_huggingface(table)[1]
            {'text': 'Good value'}

        Args:
            dataset: A `datasets.Dataset`, which is indexed, or a `datasets.IterableDataset`, which is a stream.

        Returns:
            A dataset of the examples, in the given dataset's own format and order.

        Raises:
            TypeError: `dataset` has several splits, or is no Hugging Face dataset.
        """
        from dataservice.sources import huggingface

        return cast(DatasetOfAny, cls._from_source(huggingface.source(dataset)))

    @classmethod
    def from_mds(
        cls,
        paths: Paths,
        *,
        columns: Iterable[str] | None = None,
        decode: bool = True,
        storage_options: StorageOptions = None,
    ) -> DatasetOfDicts:
        """Reads the samples that the `MDSWriter` of MosaicML Streaming wrote. That library is not needed.

        The dataset is indexed, also if its shards are compressed. Images need Pillow, zstd needs zstandard, and Brotli
        and Snappy need pyarrow. For `shuffle(shards=n)`, a shard is a file.

        Examples:
            >>> Dataset.from_mds("reviews_mds")[0]
            {'stars': 5, 'text': 'Works well'}

        Args:
            paths: A folder with an `index.json`, that file itself, a glob of either, or a list of those. Each may be a
                URL. The index may come from `merge_index`. For parts that were never merged, pass a glob such as
                `"train/*"`.
            columns: The columns to read. By default all columns are read. A `pkl` column must be left out, because
                nothing is unpickled.
            decode: True gives JPEG and PNG columns as Pillow images. False gives their bytes.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts, whose values have the types that Streaming gives.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: A column to read is pickled.
            DataLoss: A shard is shorter than the index says. During iteration, a sample or a compressed shard is
                damaged.
        """
        from dataservice.sources.formats import mds

        return cast(DatasetOfDicts, cls._from_source(mds.source(paths, columns, decode, storage_options)))

    @classmethod
    def from_tokens(
        cls,
        paths: Paths,
        sequence_length: int | None = None,
        *,
        overlap: int = 0,
        dtype: DTypeLike | None = None,
        storage_options: StorageOptions = None,
    ) -> DatasetOfArrays:
        """Reads sequences from files of tokens.

        The files may be Megatron's `.bin` and `.idx` pairs, `.npy` files with one row of integers, the `.bin` files of
        llm.c and modded-nanogpt, or plain tokens as `ndarray.tofile` writes them. The dataset is indexed, and building
        it reads only headers. For `shuffle(shards=n)`, a shard is about 16 MiB of a file.

        Examples:
            >>> np.arange(10, dtype=np.uint16).tofile("tokens.bin")
            >>> sequences = Dataset.from_tokens("tokens.bin", 4, overlap=1, dtype="uint16")
            >>> [tokens.tolist() for tokens in sequences]
            [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7, 8, 9]]

        Args:
            paths: A file, a directory, a glob, a URL, or a list of those. Name a Megatron pair by either file, or by
                their common prefix.
            sequence_length: Cuts each file into sequences of this many tokens, across its documents. A shorter rest at
                the end of a file is left out. By default the elements are the sequences that Megatron's `.idx` file
                names, which are usually documents.
            overlap: How many tokens at the end of a sequence also begin the next sequence. With 1, every token is a
                label once. It must be less than `sequence_length`.
            dtype: The integer type of the tokens, such as `"uint16"`. A file with no header and no `.idx` file needs
                it.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of 1-D arrays in the file's dtype.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: A file needs `dtype` or `sequence_length`, or every file is shorter than one sequence.
            DataLoss: A header is damaged, or a file is shorter than its header or index says.
        """
        from dataservice.sources.formats import tokens

        return cast(
            DatasetOfArrays, cls._from_source(tokens.source(paths, sequence_length, overlap, dtype, storage_options))
        )

    @classmethod
    def from_hdf5(
        cls, paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> DatasetOfDicts:
        """Reads the rows of the arrays in HDF5 files.

        The dataset is indexed. For `shuffle(shards=n)`, a shard is the rows of one chunk. This source needs h5py, from
        the extra `hdf5`. Filters such as Blosc also need hdf5plugin.

        Examples:
            >>> import h5py
            >>> with h5py.File("scans.h5", "w") as file:
            ...     file["train/image"] = np.zeros((50, 8, 8))
            ...     file["train/label"] = np.arange(50)
            >>> row = Dataset.from_hdf5("scans.h5")[7]
            >>> row["train/image"].shape, int(row["train/label"])
            ((8, 8), 7)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form.
            columns: The paths of the arrays to read, which must have one length. By default every array that has rows
                is read.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts by the paths of the arrays. Numbers, booleans, strings of fixed length and ragged rows
                are NumPy arrays or scalars. A string of varying length is a `str`, and a compound is a dict.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: The arrays differ in length, or an array is a reference, a virtual dataset or a link to
                another file.
            DataLoss: A header is damaged. During iteration, a chunk is damaged.
        """
        from dataservice.sources.formats import hdf5

        return cast(DatasetOfDicts, cls._from_source(hdf5.source(paths, columns, storage_options)))

    @classmethod
    def from_zarr(
        cls, paths: Paths, *, columns: Iterable[str] | None = None, storage_options: StorageOptions = None
    ) -> DatasetOfAny:
        """Reads the rows of a Zarr array, or of the arrays in a Zarr group.

        The dataset is indexed. For `shuffle(shards=n)`, a shard is the rows of one chunk. A chunk that is absent when
        the dataset is built has the array's fill value. This source needs zarr, from the extra `zarr`. It reads formats
        2 and 3, also with shards, and format 3 needs zarr 3.

        Examples:
            >>> import zarr
            >>> zarr.save_array("wind.zarr", np.arange(6).reshape(3, 2))
            >>> Dataset.from_zarr("wind.zarr")[1]
            array([2, 3])

        Args:
            paths: The folder of an array or a group, a glob of such folders, or a list of those. Each may be a URL, if
                its store can list folders.
            columns: The paths of a group's arrays to read, which must have one length. By default every array that has
                rows is read.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of an array's rows. A group gives dicts of rows, by the paths of its arrays.

        Raises:
            NotFound: A path or a glob matches no file.
            InvalidArgument: The arrays differ in length, or hold Python objects other than strings and bytes.
            DataLoss: During iteration, a chunk is damaged.
        """
        from dataservice.sources.formats import zarr

        return cast(DatasetOfAny, cls._from_source(zarr.source(paths, columns, storage_options)))

    @classmethod
    def from_array_record(cls, paths: Paths) -> DatasetOfBytes:
        """Reads the records of local ArrayRecord files.

        The dataset is indexed. Any `group_size` works, and for `shuffle(shards=n)` a group counts as a chunk. This
        source needs the extra `array-record`.

        Examples:
            >>> Dataset.from_array_record("reviews.array_record")[0]
            b'Works well'

        Args:
            paths: A file, a directory, a glob, a brace pattern, or a list of those. The library opens no URLs, so copy
                remote files or mount their store.

        Returns:
            A dataset of each record's `bytes`.

        Raises:
            NotFound: A path or a glob matches no file.
            DataLoss: A file is damaged. A damaged chunk raises during iteration.
        """
        from dataservice.sources.formats import array_record

        return cast(DatasetOfBytes, cls._from_source(array_record.source(paths)))

    @classmethod
    def from_files(cls, paths: Paths, *, storage_options: StorageOptions = None) -> DatasetOfDicts:
        """Reads whole files of any kind, one for each element.

        The dataset is indexed. A file may have up to 1 GiB.

        Examples:
            >>> Dataset.from_files("reviews.txt")[0]
            {'path': '...reviews.txt', 'data': b'Works well...'}

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. A directory gives its files
                at any depth, sorted by path. It leaves out names that start with `.`, and `_SUCCESS`, `__MACOSX`,
                `__pycache__`, `Thumbs.db` and `desktop.ini`.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts. `"path"` is the file's path or URL, and `"data"` is its bytes as they are stored.

        Raises:
            NotFound: A path or a glob matches no file.
        """
        from dataservice.sources.formats import whole_files

        return cast(DatasetOfDicts, cls._from_source(whole_files.source(paths, storage_options)))
