"""The public Dataset: an immutable description of a pipeline.

This file has the methods whose element type follows from an argument, and the ways to run a dataset. The bases of
Dataset have its other methods, by topic.
"""

import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.dataset.base import checked_name
from dataservice.dataset.building import indexing, rules, weighting
from dataservice.dataset.execution_methods import ExecutionMethods
from dataservice.dataset.file_sources import FileSources
from dataservice.dataset.format_sources import FormatSources
from dataservice.dataset.inspection_methods import InspectionMethods
from dataservice.dataset.media_sources import MediaSources
from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.plan.stage import LONG_SPLIT_SIZE, MAX_SPLIT_ELEMENTS
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.dataset.run import inline
from dataservice.dataset.selection_methods import SelectionMethods
from dataservice.dataset.shape_methods import ShapeMethods
from dataservice.dataset.snapshot import finished
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.boundary import positional
from dataservice.dataset.steps.chain import Chain
from dataservice.dataset.steps.generator import ReadGenerator
from dataservice.dataset.steps.gpu import MAX_GPUS, gpu_stage
from dataservice.dataset.steps.grouping import BatchBySize, GroupBy
from dataservice.dataset.steps.index import Enumerate, Zip
from dataservice.dataset.steps.indexed_sources import FromArrays, FromSequence, Range
from dataservice.dataset.steps.mapping import AUTO_THREADS, FlatMap, Map
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.regroup import BucketByLength, MapSplit
from dataservice.dataset.steps.shards import Interleave, ReadShards, listing_of
from dataservice.dataset.steps.step import Step, known_length, name_of
from dataservice.dataset.table_sources import TableSources, table_of
from dataservice.element_types import Collated, T
from dataservice.errors import InvalidArgument
from dataservice.loader_options import Compression, Framework, ModeName, Remainder, TargetWorkers, Transport

if TYPE_CHECKING:
    from dataservice.client.loader import Loader
    from dataservice.cluster.local import LocalCluster
    from dataservice.cluster.resolver import ClusterResolver
    from dataservice.rpc.modes import ProcessingMode

_MAX_THREADS = 1024
_MAX_LANES = 1024
_range = range

Array = NDArray[Any]
U = TypeVar("U")
V = TypeVar("V")
Resource = TypeVar("Resource")
Shard = TypeVar("Shard")


class Indexable(Protocol[T]):
    """What `from_sequence` takes."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


class Dataset(
    FileSources[
        "Dataset[Any]",
        "Dataset[bytes]",
        "Dataset[dict[str, Any]]",
        "Dataset[str]",
        "Dataset[dict[str, str]]",
        "Dataset[tuple[Array, int]]",
        "Dataset[tuple[bytes, int]]",
    ],
    FormatSources["Dataset[Any]", "Dataset[bytes]", "Dataset[dict[str, Any]]", "Dataset[Array]"],
    TableSources["Dataset[dict[str, Any]]"],
    MediaSources["Dataset[dict[str, Any]]"],
    SelectionMethods[T],
    ShapeMethods["Dataset[Any]", "Dataset[dict[str, Any]]"],
    ExecutionMethods,
    InspectionMethods,
):
    """An immutable description of an input pipeline, whose elements have the type `T`.

    Start from a source, such as `Dataset.from_sequence` or `Dataset.from_parquet`, and add steps, such as `map` and
    `batch`. Each step returns a new dataset and computes no element. `distribute` runs the pipeline on worker
    processes. Iterating the dataset runs it inline, in this process, and gives the same elements.

    | Expression | Result |
    |---|---|
    | `for element in dataset` | Runs epoch 0, or the epoch that `with_options` has set. Each loop gives the same. |
    | `len(dataset)` | The number of elements in an epoch. |
    | `dataset[i]` | Computes one element. A negative `i` counts from the end. |
    | `dataset[start:stop:step]` | A dataset of that slice. The step must be positive. |
    | `print(dataset)` | Shows the length, the steps and any known fields. It runs no user code. |

    `len()` raises `TypeError` if the dataset is endless, or if a stream or a step such as `filter` hides the count. A
    negative bound of a slice needs `len()` too. `dataset[i]` needs an *indexed* dataset, whose source can be read by
    position, and which has no step that hides the count or starts a new stage. It raises `TypeError` for any other
    dataset, and `IndexError` past the end. A dataset has nothing to close.

    **Elements.** An element is a *nest* of dicts, tuples, lists, named tuples and dataclasses. Its *leaves* are NumPy
    arrays, torch tensors, numbers, `str`, `bytes` or None. Any other leaf travels by pickle, and keeps its type.

    **Paths.** The sources that read files take these forms of `paths`:

    | Form | Files, in this order |
    |---|---|
    | `"data/**/*.jsonl"` | The matches, sorted as strings. |
    | `"shard-{000..127}.tar"`, `"{a,b}.csv"` | As a shell expands the pattern. Each file must exist. |
    | A directory | Its files at any depth, sorted as strings. |
    | `"s3://bucket/*.parquet"` | Any of these forms as a URL. It needs the extra `remote` and a driver such as s3fs. |
    | A list | The files of each entry in turn. |

    A directory gives the files with the format's usual extension, or all files if none has that extension. Names that
    start with `.` or `_` are left out. gzip, zlib, zstd, xz, bzip2 and zip are recognised by their content. Local files
    of records are indexed, remote files are indexed on demand, and compressed files are a stream.

    The list of files is fixed when the dataset is built. A path that matches no file then raises `NotFound`. A folder
    that cannot be listed raises `FailedPrecondition`, and a store that stays out of reach raises `Unavailable`. A file
    that changes later raises `FailedPrecondition` during iteration. docs/formats/files.md has the details.

    Examples:
        >>> squares = Dataset.range(10).map(lambda x: x * x)
        >>> len(squares), squares[3], list(squares[-2:])
        (10, 9, [64, 81])
        >>> with squares.batch(4).distribute(executors=1) as loader:
        ...     for batch in loader:
        ...         print(batch)
        [0 1 4 9]
        [16 25 36 49]
        [64 81]
    """

    @classmethod
    def _with(cls, step: Step, options: Options) -> "Dataset[Any]":
        return Dataset(step, options)

    # Sources

    @staticmethod
    def range(start: int, stop: int | None = None, step: int = 1, /) -> "Dataset[int]":
        """Counts as the built-in `range` does.

        Examples:
            >>> list(Dataset.range(3))
            [0, 1, 2]
            >>> list(Dataset.range(10, 0, -4))
            [10, 6, 2]

        Args:
            start: The first number. If it is the only argument, it is the count of numbers from 0.
            stop: The number at which to stop, which is not included.
            step: The difference between consecutive numbers.

        Returns:
            An indexed dataset of Python ints.
        """
        if stop is None:
            stop = arguments.integer("n", start)
            start = 0
        numbers = _range(start, stop, step)
        size = max(0, -((numbers.start - numbers.stop) // numbers.step))
        return Dataset(Range(size=size, start=numbers.start, stride=numbers.step), Options())

    @staticmethod
    def from_sequence(obj: Indexable[U]) -> "Dataset[U]":
        """Reads the items of a list, a map-style PyTorch dataset, or any other object with a length and indices.

        The object travels to the workers by pickle, and `obj[i]` runs there.

        Examples:
            >>> Dataset.from_sequence(["cat", "dog", "bird"])[1]
            'dog'

        Args:
            obj: An object with `__len__` and `__getitem__`. If it also has `__getitems__`, that method gets all the
                indices of a split in one call.

        Returns:
            An indexed dataset of `obj[0]`, `obj[1]` and so on.

        Raises:
            TypeError: `obj` lacks `__len__` or `__getitem__`. For a generator, use `from_generator` or `from_shards`.
        """
        if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
            raise TypeError(
                f"from_sequence needs __len__ and __getitem__, and {type(obj).__name__} lacks one. "
                "For a generator, use Dataset.from_generator or Dataset.from_shards"
            )
        in_bulk = callable(getattr(obj, "__getitems__", None))
        return Dataset(FromSequence(code=obj, size=len(obj), name=type(obj).__name__, in_bulk=in_bulk), Options())

    @staticmethod
    def from_arrays(nest: Any, *, fill_null: Any = None) -> "Dataset[Any]":
        """Reads the rows of arrays or of a table in memory.

        Each row is a copy, so later steps may change it in place. If only shuffles and other reorderings stand between
        this source and `batch`, whole batches are gathered without any Python code for each row.

        Examples:
            >>> Dataset.from_arrays({"x": [1, 2], "name": ["a", "b"]})[1]
            {'x': 2, 'name': 'b'}

        Args:
            nest: A nest of arrays, tensors or lists that have one length. A list is part of the nest if it holds only
                arrays, lists or nests of them. Any other list, such as a list of strings, is a column. `nest` may also
                be a pandas, Arrow or Polars table, which needs pyarrow. A pandas index is a column only if it has a
                name.
            fill_null: For a table, what replaces nulls, as for `from_parquet`. A NaN in a pandas column of NumPy floats
                is no null, and stays a NaN.

        Returns:
            An indexed dataset of rows. A row has the structure of `nest`, and the row of a table is a dict.

        Raises:
            InvalidArgument: The leaves differ in length, or `fill_null` is given and `nest` is no table.
        """
        table = table_of(nest, fill_null)
        return Dataset(FromArrays(code=table, size=table.rows), Options())

    @staticmethod
    def from_shards(
        shards: Iterable[Shard], read: Callable[[Shard], Iterable[U]], *, interleave: int | None = None
    ) -> "Dataset[U]":
        """Streams the records that a function of yours reads from each shard.

        One executor reads a shard from start to end. So keep `read` cheap, and do the costly work in a `map` after it,
        which runs on every executor.

        Examples:
            >>> def read(shard):
            ...     for line in range(2):
            ...         yield f"{shard}{line}"
            >>> list(Dataset.from_shards(["a", "b"], read))
            ['a0', 'a1', 'b0', 'b1']
            >>> list(Dataset.from_shards(["a", "b"], read, interleave=2))
            ['a0', 'b0', 'a1', 'b1']

        Args:
            shards: Up to 4,194,304 values of any kind, such as paths, in a fixed order. A shard may be empty or
                endless. Each shard has a fixed cost, so group tiny files.
            read: Gets a shard, and yields its records. After a fault or a resume it is called again, and must yield the
                same records. The global random generators are seeded anew for each split, also within `read`, so a seed
                of your own needs a generator of your own.
            interleave: How many shards take turns, one record each, from 1 to 1,024. A shard that ends gives its turn
                to the next shard. The default is 1, so nothing after an endless shard is reached. A later
                `shuffle(buffer_size)` makes the default 16.

        Returns:
            A stream of the records. A stream has no length and no index, and its `shuffle` needs a `buffer_size`.

        Raises:
            TypeError: `shards` is a string or a set.
        """
        arguments.function("read", read)
        if isinstance(shards, (str, bytes, set, frozenset)):
            raise TypeError(f"shards must be a list, or another ordered collection, not a {type(shards).__name__}")
        listed = list(itertools.islice(shards, MAX_SHARDS + 1))
        count = arguments.integer("the number of shards", len(listed), 0, MAX_SHARDS)
        lanes = arguments.optional_integer("interleave", interleave, 1, _MAX_LANES)
        reader = ReadShards(code=(listed, read), name=name_of(read), shards=count, listing=listing_of(listed))
        return Dataset(Interleave(inputs=(positional(reader),), shards=count, lanes=lanes), Options())

    @staticmethod
    def from_generator(fn: Callable[[], Iterable[U]]) -> "Dataset[U]":
        """Streams what a generator function yields.

        One executor runs the generator, so do the costly work in a `map` after it. To read in parallel, use
        `from_shards`.

        Examples:
            >>> list(Dataset.from_generator(lambda: (n * n for n in range(3))))
            [0, 1, 4]

        Args:
            fn: A function without arguments that returns an iterable. It is called for each epoch. After a fault or a
                resume it is called again, and must yield the same records.

        Returns:
            A stream with one shard. A stream has no length and no index.

        Raises:
            TypeError: `fn` is a generator, which can be read only once. Pass the function that makes the generator.
        """
        if isinstance(fn, Iterator):
            raise TypeError(
                "from_generator needs a function that it can call for each epoch, and an iterator can be read only "
                "once. Write from_generator(fn) rather than from_generator(fn()), or pass lambda: fn(arguments)"
            )
        reader = ReadGenerator(code=fn, name=checked_name("fn", fn), shards=1)
        return Dataset(Interleave(inputs=(positional(reader),), shards=1, lanes=None), Options())

    @staticmethod
    def from_snapshot(
        path: str | os.PathLike[str], *, version: str | int | None = None, allow_pickle: bool = False
    ) -> "Dataset[Any]":
        """Reads a finished snapshot, without the code of the pipeline that made it.

        A snapshot is finished once its pipeline has been read to the end. Opening it reads the head of every file.

        Examples:
            >>> list(Dataset.range(10).filter(lambda x: x % 2).snapshot("odd"))
            [1, 3, 5, 7, 9]
            >>> stored = Dataset.from_snapshot("odd")
            >>> len(stored), stored[-1]
            (5, 9)

        Args:
            path: The folder that was given to `snapshot`, or one pipeline's own folder within it.
            version: Picks the snapshot that was made with this `version`, if `path` holds several snapshots.
            allow_pickle: Whether to load pickles, which can run any code. Named tuples, dataclasses and objects of
                other classes are stored as pickles. Dicts, tuples, lists, numeric and string arrays, tensors, 64-bit
                numbers, `str`, `bytes` and None need no pickle.

        Returns:
            An indexed dataset of the stored elements, even if the pipeline that made them was not indexed.

        Raises:
            NotFound: `path` holds no snapshot.
            InvalidArgument: `path` holds the snapshots of several pipelines. The message lists them.
            FailedPrecondition: The snapshot is unfinished, or it holds pickles and `allow_pickle` is False.
            DataLoss: A file of the snapshot is damaged.
        """
        return Dataset(finished.source(path, version, allow_pickle), Options())

    @staticmethod
    def mix(
        datasets: "Sequence[Dataset[U]] | Mapping[str, Dataset[U]]",
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        stop: Literal["first", "all"] = "first",
        schedule: Mapping[int, Sequence[float] | Mapping[str, float]] | None = None,
    ) -> "Dataset[U]":
        """Takes elements from several datasets, in proportion to their weights.

        The order is fixed, not random. Each dataset's share holds to within two elements over any stretch of the mix.
        To oversample a small dataset, `repeat()` it.

        Examples:
            >>> web, books = Dataset.from_sequence("wwwwww"), Dataset.from_sequence("bbbb")
            >>> "".join(Dataset.mix({"web": web, "books": books}, {"web": 3, "books": 1}))
            'wwwbwwwb'
            >>> "".join(Dataset.mix([web, books], [3, 1], stop="all"))
            'wwwbwwwbbb'
            >>> "".join(Dataset.mix([web, books], [1, 0], schedule={3: [0, 1]}))
            'wwwbbbb'

        Args:
            datasets: A list of datasets, or a dict of them by name. They may be filtered, packed, streamed or endless.
                Only the weights of a dict can change in a resume or by `Loader.set_weights`.
            weights: One number for each dataset, in order or by name. By default the weights are equal. A weight is 0,
                which leaves its dataset out, or at least a millionth of the sum. Weights count the elements that reach
                the mix, so after `pack` they count tokens.
            stop: `"first"` ends the mix when a dataset's turn comes and it has no element left. With `"all"`, the other
                datasets go on in their own ratio, so every element comes once.
            schedule: A dict from positions to the weights that hold from there on. A position counts the elements of
                the mix within an epoch, whatever the batch size and the number of ranks. A dataset may join late and
                leave early, but cannot come back. The mix ends when none of its present datasets has an element left. A
                resume needs the same schedule, and `Loader.set_weights` refuses a mix that has a schedule.

        Returns:
            A dataset of the mixed elements.

        Raises:
            InvalidArgument: The weights do not match the datasets or are all 0, a dataset comes back in the schedule,
                or the datasets differ in their `epoch` or `split_size` option.
        """
        arguments.one_of("stop", stop, ("first", "all"))
        if isinstance(datasets, Dataset):
            raise TypeError("mix takes a list or a dict of datasets, as in Dataset.mix([a, b])")
        named: dict[Any, Dataset] = dict(datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets))
        phases = weighting.phases_of(list(named), weights, schedule)
        is_used = [any(own[lane] for _, own in phases) for lane in range(len(named))]
        inputs, options = _joined(list(itertools.compress(named.values(), is_used)))
        names = [str(name) for name in itertools.compress(named, is_used)]
        (_, first), *later = [(start, list(itertools.compress(own, is_used))) for start, own in phases]
        is_unique = len(set(names)) == len(names)
        if later and not is_unique:
            raise InvalidArgument(f"a mix with a schedule needs distinct names, and has {names}")
        by_name = isinstance(datasets, Mapping) and is_unique
        step = Mix(
            inputs=inputs, names=names, weights=first, until_last=stop == "all", named=by_name, schedule=later or None
        )
        return Dataset(step, options)

    # Steps that call user code

    @overload
    def map(
        self, fn: Callable[[T], U], *, threads: int | Literal["auto"] = 1, setup: None = None, gpus: int = 0
    ) -> "Dataset[U]": ...
    @overload
    def map(
        self,
        fn: Callable[[T, Resource], U],
        *,
        threads: int | Literal["auto"] = 1,
        setup: Callable[[], Resource],
        gpus: int = 0,
    ) -> "Dataset[U]": ...

    def map(
        self,
        fn: Callable[..., U],
        *,
        threads: int | Literal["auto"] = 1,
        setup: Callable[[], Any] | None = None,
        gpus: int = 0,
    ) -> "Dataset[U]":
        """Replaces each element with `fn(element)`.

        `random`, `numpy.random`, torch's CPU generator and the generators that `fn` holds are seeded for each split. So
        their draws differ between samples and epochs, and repeat between runs. An exception in `fn` reaches the loop at
        that element's place, with its own type.

        Examples:
            >>> list(Dataset.range(3).map(lambda x: x * 10))
            [0, 10, 20]

            `setup` loads what `fn` needs, once in each process:

            >>> def load_vocabulary():
            ...     return {"cat": 0, "dog": 1}
            >>> words = Dataset.from_sequence(["dog", "cat"])
            >>> list(words.map(lambda word, vocabulary: vocabulary[word], setup=load_vocabulary))
            [1, 0]

        Args:
            fn: Gets an element, and returns the new element. With `setup`, it also gets the result of `setup`.
            threads: How many calls run at once in each executor, from 1 to 1,024. Use threads for a function that waits
                on a disk or a network. With `"auto"`, each executor starts with 8 and finds the best number from 1 to
                256 while it runs. If user code without threads comes earlier in the stage, more than 32 threads need a
                larger `split_size`. A threaded call that draws from torch's global generator raises
                `FailedPrecondition`, so use `random_map` for such a function.
            setup: A function without arguments that loads what is costly or cannot be pickled, such as a tokenizer. It
                runs once in each process that needs it, before any seeding. A function from an importable module runs
                once for all pipelines that use it.
            gpus: The number of GPUs that the step needs, up to 64. The step becomes a stage of its own. Each worker
                that can get this many GPUs runs the step in one further executor, which sees only those GPUs. Tensors
                in the result are copied to the CPU. CUDA's generators are not seeded. Later steps have no index, so
                shuffle first. An inline run uses the GPUs that its process sees. See docs/operations/gpus.md.

        Returns:
            A dataset of the results, in the same order and with the same length.

        Raises:
            ResourceExhausted: During iteration, no worker has `gpus` free GPUs.
        """
        return self._map(fn, threads, setup, gpus, random=False)

    @overload
    def random_map(
        self,
        fn: "Callable[[T, np.random.Generator], U]",
        *,
        threads: int | Literal["auto"] = 1,
        setup: None = None,
        gpus: int = 0,
    ) -> "Dataset[U]": ...
    @overload
    def random_map(
        self,
        fn: "Callable[[T, np.random.Generator, Resource], U]",
        *,
        threads: int | Literal["auto"] = 1,
        setup: Callable[[], Resource],
        gpus: int = 0,
    ) -> "Dataset[U]": ...

    def random_map(
        self,
        fn: Callable[..., U],
        *,
        threads: int | Literal["auto"] = 1,
        setup: Callable[[], Any] | None = None,
        gpus: int = 0,
    ) -> "Dataset[U]":
        """Replaces each element with `fn(element, rng)`, where `rng` is a random generator of the element's own.

        The generator depends on the seed, the epoch and the element's place. It does not depend on the workers, on
        `threads`, on `split_size` or on later steps.

        Examples:
            >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random())
            >>> list(noisy) == list(noisy)
            True
            >>> list(noisy) == list(noisy.with_options(epoch=1))
            False

        Args:
            fn: Gets an element and a `numpy.random.Generator`, and returns the new element. With `setup`, it gets the
                result of `setup` as a third argument.
            threads: How many calls run at once in each executor, or `"auto"`, as for `map`.
            setup: A function that loads what `fn` needs once in each process, as for `map`.
            gpus: The number of GPUs that the step needs, as for `map`.

        Returns:
            A dataset of the results, in the same order and with the same length.
        """
        return self._map(fn, threads, setup, gpus, random=True)

    def _map(
        self,
        fn: Callable[..., U],
        threads: int | Literal["auto"],
        setup: Callable[[], Any] | None,
        gpus: int,
        random: bool,
    ) -> "Dataset[Any]":
        if setup is not None:
            arguments.function("setup", setup)
        fields = {
            "code": (fn, setup),
            "name": checked_name("fn", fn),
            "threads": _checked_threads(threads),
            "random": random,
            "has_setup": setup is not None,
        }
        if gpus := arguments.integer("gpus", gpus, 0, MAX_GPUS):
            return Dataset(gpu_stage(self._step, gpus, **fields), self._options)
        return self._then(Map, **fields)

    def flat_map(self, fn: Callable[[T], Iterable[U]]) -> "Dataset[U]":
        """Replaces each element with any number of elements.

        If a few elements turn into many costly ones, follow this step with `resplit`.

        Examples:
            >>> list(Dataset.from_sequence(["a b", "", "c"]).flat_map(str.split))
            ['a', 'b', 'c']

        Args:
            fn: Gets an element, and returns or yields the new elements.

        Returns:
            A dataset of all the new elements, in order. It has no length and no index.
        """
        return cast("Dataset[U]", self._then(FlatMap, code=fn, name=checked_name("fn", fn)))

    def map_split(self, fn: Callable[[Iterator[T]], Iterable[U]]) -> "Dataset[U]":
        """Passes the elements of each split through a generator function, for a grouping rule of your own.

        A split is the run of consecutive elements that one executor computes. By default it has 32 samples, and
        `with_options(split_size=n)` or `resplit(n)` changes that. A `map` after this step spreads over all executors by
        itself.

        Examples:
            >>> def add_up(numbers):
            ...     yield sum(numbers)
            >>> list(Dataset.range(6).map_split(add_up).with_options(split_size=3))
            [3, 12]

        Args:
            fn: Gets an iterator over the elements of one split, and yields the new elements.

        Returns:
            A dataset of everything that `fn` yields. It has no length and no index.
        """
        return cast("Dataset[U]", self._then(MapSplit, code=fn, name=checked_name("fn", fn)))

    def apply(self, fn: "Callable[[Dataset[T]], U]") -> U:
        """Calls `fn(dataset)`, so that a function which adds several steps can stand in a chain of calls.

        Examples:
            >>> def middle(data):
            ...     return data.skip(1).take(2)
            >>> list(Dataset.range(5).apply(middle).map(str))
            ['1', '2']

        Args:
            fn: Gets the whole dataset, at once and in this process. For a function of each element, use `map`.

        Returns:
            What `fn` returns.
        """
        arguments.function("fn", fn)
        return fn(self)

    # Steps that make batches

    def batch(
        self, size: int, *, drop_remainder: bool = False, collate: Callable[[list[T]], Collated] | None = None
    ) -> "Dataset[Collated]":
        """Groups consecutive elements into batches.

        By default a batch has the structure of an element, and each leaf is stacked:

        | Leaves | In the batch |
        |---|---|
        | Arrays, NumPy scalars, tensors | One array or tensor with a new first axis. Different dtypes are promoted. |
        | Python `int`, `float`, `bool` | An array of int64, float64 or bool. |
        | Anything else | A list. |

        A list is a nest, so its items are batched one by one. Turn lists of tokens into arrays first, or use
        `padded_batch`. Dataclasses are rebuilt without calling `__init__`.

        Examples:
            >>> list(Dataset.range(5).batch(2))
            [array([0, 1]), array([2, 3]), array([4])]
            >>> Dataset.range(5).map(lambda x: {"id": x, "name": f"n{x}"}).batch(2)[0]
            {'id': array([0, 1]), 'name': ['n0', 'n1']}
            >>> list(Dataset.range(5).batch(2, drop_remainder=True, collate=sum))
            [1, 5]

        Args:
            size: The number of elements in a batch.
            drop_remainder: Whether to leave out a last batch that has fewer than `size` elements.
            collate: Gets the list of a batch's elements, and returns the batch. It replaces the stacking.

        Returns:
            A dataset of batches.

        Raises:
            InvalidArgument: During iteration, the elements of a batch differ in their shapes or keys, or a field has a
                number beside None. The message names the field and the sample.
        """
        name = "" if collate is None else checked_name("collate", collate)
        size = arguments.integer("size", size, 1)
        batches = self._index(Batch, size=size, drop_remainder=bool(drop_remainder), code=collate, name=name)
        return cast("Dataset[Collated]", batches)

    def bucket_by_length(
        self,
        length_fn: Callable[[T], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int] | int,
        *,
        group: int = 1,
        collate: Callable[[list[T]], Collated] | None = None,
    ) -> "Dataset[Collated]":
        """Sorts elements into buckets by their length, and batches each bucket, so that batches need little padding.

        The buckets are emptied at the end of each split, which by default has 4,096 elements. So a few batches are
        smaller.

        Examples:
            >>> words = Dataset.from_sequence(["a", "long", "b", "word"])
            >>> list(words.bucket_by_length(len, [3], 2, collate=list))
            [['a', 'b'], ['long', 'word']]

        Args:
            length_fn: Gets an element, and returns its length.
            boundaries: Increasing lengths at which a new bucket starts. Bucket `i` holds the lengths from
                `boundaries[i - 1]` up to, but without, `boundaries[i]`.
            batch_sizes: One batch size for all buckets, or a size for each of the `len(boundaries) + 1` buckets.
            group: This many consecutive batches come from one bucket. Pass the number of ranks, so that the ranks get
                batches of similar length in each step. To keep groups whole, a bucket's last elements are spread evenly
                over `group` batches, and fewer than `group` elements may move to a longer bucket. A group is incomplete
                only if its split has fewer than `group` elements, or a batch size is 1.
            collate: Gets the list of a batch's elements, and returns the batch. By default the elements are padded with
                0, as in `padded_batch`.

        Returns:
            A dataset of batches. It has no length and no index.

        Raises:
            InvalidArgument: The boundaries do not increase, or `batch_sizes` does not have a size for each bucket.
        """
        edges = [arguments.real("a boundary", edge) for edge in boundaries]
        if not all(low < high for low, high in itertools.pairwise(edges)):
            raise InvalidArgument(f"boundaries must increase, but are {list(boundaries)}")
        sizes = list(batch_sizes) if isinstance(batch_sizes, Iterable) else [batch_sizes] * (len(edges) + 1)
        if len(sizes) != len(edges) + 1:
            raise InvalidArgument(f"{len(edges)} boundaries need {len(edges) + 1} batch_sizes, not {len(sizes)}")
        if collate is not None:
            arguments.function("collate", collate)
        rules.warn_of_short_splits(self._step, "each bucket")
        batches = self._then(
            BucketByLength,
            code=(length_fn, collate),
            name=checked_name("length_fn", length_fn),
            boundaries=edges,
            batch_sizes=[arguments.integer("a batch size", size, 1) for size in sizes],
            group=arguments.integer("group", group, 1),
        )
        return cast("Dataset[Collated]", batches)

    def batch_by_size(
        self,
        size_fn: Callable[[T], float],
        budget: float,
        *,
        window: int = LONG_SPLIT_SIZE,
        group: int = 1,
        collate: Callable[[list[T]], Collated] | None = None,
    ) -> "Dataset[Collated]":
        """Batches elements of similar size, and fills each batch up to a budget of tokens, seconds or the like.

        Each `window` consecutive elements are sorted by size and cut into batches. Batches leave in the order in which
        their largest elements came, so shuffle first to get the sizes in a random order. One executor holds a whole
        window. So batch light descriptions, and load the data in a `map` after this step, which runs on all executors.

        Examples:
            >>> words = Dataset.from_sequence(["a", "long", "b", "word"])
            >>> list(words.batch_by_size(len, 8, collate=list))
            [['a', 'b'], ['long', 'word']]

        Args:
            size_fn: Gets an element, and returns its size.
            budget: The most that a batch may hold once it is padded. That is its number of elements times its largest
                size.
            window: How many consecutive elements are sorted together. The window is the split of its stage, whatever
                `split_size` says, and is counted before a `filter` or `flat_map` in that stage.
            group: This many consecutive batches have neighbouring sizes, and their numbers of elements differ by at
                most one. Pass the number of ranks, so that the ranks have similar work in each step. A window's last
                group is incomplete only if each of its batches holds one element.
            collate: Gets the list of a batch's elements, and returns the batch. By default the elements are padded with
                0, as in `padded_batch`.

        Returns:
            A dataset of batches. It has no length and no index.

        Raises:
            InvalidArgument: `budget` is not a finite number above 0. During iteration, an element is larger than the
                budget.
        """
        if not 0 < arguments.real("budget", budget) < math.inf:
            raise InvalidArgument(f"budget must be a finite number above 0, not {budget}")
        window = arguments.integer("window", window, 1, MAX_SPLIT_ELEMENTS)
        step = BatchBySize(
            inputs=(self._step,),
            code=_checked_functions("size_fn", size_fn, collate),
            name=name_of(size_fn),
            budget=float(budget),
            sorted_together=window,
            group=arguments.integer("group", group, 1, window),
        )
        return Dataset(step, self._options)

    def group_by(
        self, key_fn: Callable[[T], Hashable], size: int, *, collate: Callable[[list[T]], Collated] | None = None
    ) -> "Dataset[Collated]":
        """Batches elements that have the same key, such as images of one aspect ratio.

        No element is dropped. Each key's last batch in a split may be smaller. A split has 4,096 elements by default,
        so use few keys or a larger `split_size`.

        Examples:
            >>> [batch.tolist() for batch in Dataset.range(5).group_by(lambda x: x % 2, 2)]
            [[0, 2], [1, 3], [4]]

        Args:
            key_fn: Gets an element, and returns its key. A key is a number, a string or a tuple of them.
            size: The number of elements in a batch.
            collate: Gets the list of a batch's elements, and returns the batch. By default the elements are stacked, as
                in `batch`.

        Returns:
            A dataset of batches. It has no length and no index.
        """
        rules.warn_of_short_splits(self._step, "each key's batch")
        step = GroupBy(
            inputs=(self._step,),
            code=_checked_functions("key_fn", key_fn, collate),
            name=name_of(key_fn),
            size=arguments.integer("size", size, 1),
        )
        return Dataset(step, self._options)

    # Steps that join

    def enumerate(self) -> "Dataset[tuple[int, T]]":
        """Pairs each element with its position.

        Examples:
            >>> list(Dataset.from_sequence("ab").enumerate())
            [(0, 'a'), (1, 'b')]

        Returns:
            A dataset of pairs `(position, element)`. Positions count from 0 in each epoch.
        """
        return cast("Dataset[tuple[int, T]]", self._index(Enumerate))

    @overload
    def zip(self, second: "Dataset[U]", /) -> "Dataset[tuple[T, U]]": ...
    @overload
    def zip(self, second: "Dataset[U]", third: "Dataset[V]", /) -> "Dataset[tuple[T, U, V]]": ...
    @overload
    def zip(self, *others: "Dataset[Any]") -> "Dataset[tuple[Any, ...]]": ...

    def zip(self, *others: "Dataset[Any]") -> "Dataset[tuple[Any, ...]]":
        """Joins the elements that have the same position in several datasets.

        Examples:
            >>> list(Dataset.from_sequence("ab").zip(Dataset.range(5)))
            [('a', 0), ('b', 1)]

        Args:
            *others: The other datasets. Each keeps its own seed.

        Returns:
            A dataset of tuples with one element of each dataset. It ends with the shortest dataset.

        Raises:
            InvalidArgument: The datasets differ in their `epoch` or `split_size` option. Set those after joining.
        """
        inputs, options = _joined([self, *others])
        return Dataset(Zip(inputs=inputs), options)

    def concatenate(self, *others: "Dataset[U]") -> "Dataset[T | U]":
        """Appends other datasets to this dataset.

        Examples:
            >>> list(Dataset.range(2).concatenate(Dataset.range(10, 12)))
            [0, 1, 10, 11]

        Args:
            *others: The datasets that follow, in order. Each keeps its own seed.

        Returns:
            A dataset of this dataset's elements, and then the elements of the others.

        Raises:
            InvalidArgument: A dataset follows an endless dataset, or the datasets differ in their `epoch` or
                `split_size` option.
        """
        datasets = [self, *map(_checked, others)]
        options = rules.merged_options([dataset._options for dataset in datasets])
        parts: list[Step | Chain] = []
        for dataset in datasets:
            keeps_seed = (dataset._options.seed or 0) == (options.seed or 0)
            if isinstance(dataset._last, Chain) and keeps_seed:
                parts.append(dataset._last)
            else:
                parts.append(rules.branch(dataset._step, dataset._options, options))
        return Dataset(Chain(parts), options)

    # Running it

    @overload
    def distribute(
        self,
        service: "str | LocalCluster | ClusterResolver | None" = None,
        *,
        processing_mode: "ModeName | ProcessingMode" = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | Literal["auto"] | None = None,
        consumer_index: int | None = None,
        remainder: Remainder = "auto",
        ordered: bool = True,
        compression: Compression | None = "auto",
        transport: Transport = "auto",
        target_workers: TargetWorkers = "any",
        prefetch_bytes: int | None = None,
        executors: int | None = None,
        framework: None = None,
        device: None = None,
        timeout: float | None = None,
    ) -> "Loader[T]": ...
    @overload
    def distribute(
        self,
        service: "str | LocalCluster | ClusterResolver | None" = None,
        *,
        processing_mode: "ModeName | ProcessingMode" = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | Literal["auto"] | None = None,
        consumer_index: int | None = None,
        remainder: Remainder = "auto",
        ordered: bool = True,
        compression: Compression | None = "auto",
        transport: Transport = "auto",
        target_workers: TargetWorkers = "any",
        prefetch_bytes: int | None = None,
        executors: int | None = None,
        framework: Framework | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> "Loader[Any]": ...

    def distribute(
        self,
        service: "str | LocalCluster | ClusterResolver | None" = None,
        *,
        processing_mode: "ModeName | ProcessingMode" = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | Literal["auto"] | None = None,
        consumer_index: int | None = None,
        remainder: Remainder = "auto",
        ordered: bool = True,
        compression: Compression | None = "auto",
        transport: Transport = "auto",
        target_workers: TargetWorkers = "any",
        prefetch_bytes: int | None = None,
        executors: int | None = None,
        framework: Framework | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> "Loader[Any]":
        """Runs the pipeline on worker processes, and returns a loader for the training loop.

        The loader yields what iterating the dataset yields, whatever the number of workers. Your functions, their data
        and the program's settings travel to the workers as they are at this call. What cannot be pickled raises here,
        with the step and the variable. Create such an object in the `setup` of its `map` instead. See
        docs/details/loaders.md, and docs/details/ranks.md for training on several ranks.

        Examples:
            >>> batches = Dataset.range(8).batch(2)
            >>> with batches.distribute(executors=1) as loader:
            ...     print([batch.tolist() for batch in loader])
            [[0, 1], [2, 3], [4, 5], [6, 7]]

            Each rank gets its share. Under `torchrun`, `num_consumers="auto"` finds both numbers:

            >>> with batches.distribute(executors=0, num_consumers=2, consumer_index=1) as loader:
            ...     print([batch.tolist() for batch in loader])
            [[2, 3], [6, 7]]

        Args:
            service: Whose workers run the pipeline.

                - None starts workers on this machine. The program's loaders share them, as do the ranks on one machine.
                    They are restarted if they die, and end with the program.
                - `"host:port"` is the address of a dispatcher, which need not be up yet.
                - A `LocalCluster` uses that cluster's workers.
                - A `ClusterResolver` uses task 0 of its job `dispatcher`. The resolver is asked again every 5 s while
                    no element can come.
            processing_mode: With `"distributed_epoch"`, the workers share one copy of each epoch. With
                `"parallel_epochs"`, each worker adds a copy of the epoch with a seed of its own, and a worker that
                replaces another takes over its copy. The copies come in no fixed order, so the loader has no `len()`
                and no state.
            job_name: A name of 1 to 256 printable characters, by which loaders on one service join one job. With
                `num_consumers`, the ranks find each other by this name. So when you pass a service's address, also pass
                the same `job_name` on every rank. Without `num_consumers`, the loaders claim splits first come, first
                served, and every element goes to one of them. Such a loader has no `len()` and no state.
            num_consumers: The number of ranks that divide each epoch. Rank `r` of `n` gets the elements `r`, `r + n`,
                `r + 2 * n` and so on. `"auto"` takes the rank and the number of ranks from `torch.distributed`, else
                from `jax.distributed`, else from `RANK` and `WORLD_SIZE`, else there is one rank. It looks at the start
                of each epoch, so the loader may be built before `init_process_group`. By default nothing is divided,
                and ranks that would all get the same data raise at their first batch. Pass 1 if every rank is to get
                all the data, or if only one rank reads.
            consumer_index: This rank's number, from 0 to `num_consumers - 1`. Give it together with a number as
                `num_consumers`. Several processes may read one index, as tensor-parallel replicas do.
            remainder: What to do with an epoch's last round, if it has fewer elements than there are ranks.

                - `"auto"` gives all ranks equal steps. It leaves the round out if the pipeline has a new shuffle in
                    each epoch, or `drop_remainder`. Otherwise it cuts the last batches anew, so that every sample comes
                    exactly once. That needs a final `batch` of 2 or more, which only `map` and `enumerate` may follow.
                    Any other pipeline that may leave a round incomplete raises `InvalidArgument` at its first batch.
                - `"drop"` leaves the round out. It warns if the data is not shuffled, since every epoch then loses the
                    same elements.
                - `"pad"` fills the round with the epoch's first elements.
                - `"uneven"` gives the round to the first ranks. Every element comes once, but the ranks' steps differ.
            ordered: False yields splits as they finish. The elements are the same, but their order is not fixed, so the
                loader has no state and `num_consumers` cannot divide it. False has no effect on the order if the last
                stage runs in the training process, which `explain` shows.
            compression: `"lz4"` compresses each array that shrinks, and None compresses nothing. `"auto"` compresses
                between hosts, where that saves time. Shared memory is never compressed.
            transport: How elements travel from a worker. `"shm"` is shared memory, which needs no copy. `"tcp"` and
                `"grpc"` also work between hosts. `"auto"` takes the first of these three that works, for each worker.
            target_workers: `"any"` uses all workers of the service. `"local"` uses only the workers on this machine,
                and waits if there are none. Each machine's ranks then have a job of their own, and ranks without a
                service do not join their workers across machines.
            prefetch_bytes: A budget for what is computed ahead, which the job's stages and workers divide evenly. By
                default each executor works a few splits ahead. The split that the loop waits for comes on top of the
                budget, and so does what a step needs at once, such as a shuffle's buffer. Batches that you hold do not
                count. With 1, nothing is computed before the loop asks for it, not even the start of the next epoch.
            executors: Without a `service`, the number of processes that run your code at once, up to 4,096. With 0 the
                pipeline runs in this process, for debugging. The default is one for each core that the program may use,
                within its container's CPU quota. On a machine with over 8 cores and at least 4 for each rank, each rank
                keeps one core for its loop. Under a memory limit, the default is at most one executor for each 512 MiB.
            framework: The kind of array in which numeric arrays and tensors arrive. `"torch"` gives tensors and
                `"numpy"` gives NumPy arrays, both without a copy. `"jax"` gives JAX arrays, and narrows 64-bit numbers
                to 32 bits unless `jax_enable_x64` is set. None leaves what the pipeline made. Strings and Python
                numbers never change.
            device: Where a thread moves the batches, up to two ahead of the loop. It may be a PyTorch device, name or
                index, a `jax.Device` or a `jax.sharding.Sharding`, and it implies its `framework`. With
                `framework="jax"`, it may also be a name such as `"gpu:0"`. See docs/details/frameworks.md.
            timeout: The seconds that one `next()` may wait before it raises `DeadlineExceeded`. By default the loader
                keeps trying, and logs what it waits for.

        Returns:
            A `Loader`. Its elements have the dataset's type, unless `framework` or `device` converts them.

        Raises:
            InvalidArgument: An option has an unknown value, or options contradict each other, as `service` and
                `executors` do. Or `job_name` is in use with another pipeline, processing mode, number of consumers or
                remainder. That error may come only at the first batch.
            ImportError: The package that `framework` or `device` needs is not installed.
        """
        from dataservice.client.distribute import distribute

        return distribute(
            self._plan,
            service,
            executors,
            processing_mode=processing_mode,
            job_name=job_name,
            num_consumers=num_consumers,
            consumer_index=consumer_index,
            remainder=remainder,
            ordered=ordered,
            compression=compression,
            transport=transport,
            target_workers=target_workers,
            prefetch_bytes=prefetch_bytes,
            framework=framework,
            device=device,
            timeout=timeout,
        )

    def reduce(
        self,
        fn: Callable[[U, T], U],
        initial: U,
        *,
        service: "str | LocalCluster | ClusterResolver | None" = None,
        executors: int | None = None,
    ) -> U:
        """Combines the elements of one epoch into one value.

        Workers compute the elements, and this process gives them to `fn` in order. So do the costly work in a `map`.

        Examples:
            >>> words = Dataset.from_sequence(["one", "two", "three"])
            >>> words.map(len).reduce(lambda total, length: total + length, 0, executors=1)
            11

        Args:
            fn: Gets the value so far and an element, and returns the new value.
            initial: The value before the first element.
            service: Whose workers compute the elements, as for `distribute`. By default workers start on this machine.
            executors: The number of processes that compute the elements, as for `distribute`.

        Returns:
            The value after the last element, or `initial` if the dataset is empty.

        Raises:
            InvalidArgument: The dataset is endless.
        """
        arguments.function("fn", fn)
        if self._step.length == ENDLESS:
            raise InvalidArgument("reduce() of an endless dataset would never return. Bound it with take(n)")
        with self.distribute(service, executors=executors, num_consumers=1) as loader:
            return functools.reduce(fn, loader, initial)

    def __iter__(self) -> Iterator[T]:
        """Runs one epoch in this process."""
        return inline.iterate(self._plan, self._options.epoch or 0)

    def __len__(self) -> int:
        """The number of elements in an epoch. Raises TypeError if the dataset is endless or its count is unknown."""
        if self._last.length is None:
            return self._length_by_index
        return known_length(self._last.length)

    @functools.cached_property
    def _length_by_index(self) -> int:
        return indexing.length_of(self._step)

    @functools.cached_property
    def _with_index(self) -> "Dataset[T] | None":
        step = indexing.with_index(self._step)
        return None if step is None else Dataset(step, self._options)

    def __bool__(self) -> bool:
        return self._last.length != 0

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset[T]": ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        """An element, computed in this process. A slice gives a Dataset, and computes nothing."""
        if isinstance(index, slice):
            return self._sliced(index)
        position = arguments.integer("a dataset's index", index, -ENDLESS, ENDLESS - 1)
        if not self._step.indexed and self._with_index is not None:
            return self._with_index[position]
        length = self._step.length
        if not self._step.indexed or length is None:
            raise TypeError(f"elements have no index by the time of {self._step.label}. Use skip(n), or iterate")
        if position < 0:
            position += known_length(length)
        if not 0 <= position < length:
            raise IndexError(f"index {index} is outside a dataset of {length} elements")
        return inline.element_at(self._plan, self._options.epoch or 0, position)

    def _sliced(self, part: slice) -> "Dataset[T]":
        stride = 1 if part.step is None else arguments.integer("a slice's step", part.step, 1)
        start = 0 if part.start is None else self._slice_edge(part.start)
        stop = None if part.stop is None else self._slice_edge(part.stop)
        sliced = self.skip(start) if start else self
        if stop is not None:
            sliced = sliced.take(max(0, stop - start))
        return sliced.shard(stride, 0) if stride > 1 else sliced

    def _slice_edge(self, edge: Any) -> int:
        position = arguments.integer("a slice's start or stop", edge, -sys.maxsize, sys.maxsize)
        return min(position, arguments.MAX_COUNT) if position >= 0 else max(0, len(self) + position)

    def __reduce__(self) -> Any:
        plan = Plan.of(self._step, self._options)
        return _restore, (plan.lasting_outline, [step.code for step in plan.steps])


def plan_of(dataset: Dataset) -> Plan:
    return _checked(dataset)._plan


def _checked(dataset: Dataset) -> Dataset:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"expected a Dataset, not {type(dataset).__name__}. Wrap it in Dataset.from_sequence")
    return dataset


def _restore(outline: str, code: list[Any]) -> Dataset:
    plan = Plan.from_outline(outline, code)
    return Dataset(plan.steps[-1], plan.options)


def _joined(datasets: list[Dataset]) -> tuple[tuple[Step, ...], Options]:
    options = rules.merged_options([_checked(dataset)._options for dataset in datasets])
    return tuple(rules.branch(dataset._step, dataset._options, options) for dataset in datasets), options


def _checked_threads(threads: int | str) -> int:
    if not isinstance(threads, str):
        return arguments.integer("threads", threads, 1, _MAX_THREADS)
    if threads != "auto":
        raise InvalidArgument(f'threads must be a number or "auto", not {threads!r:.100}')
    return AUTO_THREADS


def _checked_functions(argument: str, function: Any, collate: Any) -> tuple[Any, Any]:
    arguments.function(argument, function)
    if collate is not None:
        arguments.function("collate", collate)
    return function, collate
