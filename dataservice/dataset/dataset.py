"""The public Dataset: an immutable description of a pipeline."""

import dataclasses
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from dataservice import arguments
from dataservice.dataset.building import dividing, indexing, rules, shuffling, spreading, stray_rows
from dataservice.dataset.file_sources import FileSources, classes_of
from dataservice.dataset.format_sources import FormatSources
from dataservice.dataset.media_sources import MediaSources
from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.dataset.run import inline
from dataservice.dataset.snapshot import finished
from dataservice.dataset.snapshot.building import snapshot_after, without_snapshots
from dataservice.dataset.steps.batching import Batch, PaddedBatch, Unbatch
from dataservice.dataset.steps.boundary import Boundary, positional
from dataservice.dataset.steps.chain import Chain
from dataservice.dataset.steps.gpu import MAX_GPUS, gpu_stage
from dataservice.dataset.steps.index import DeclareLength, Enumerate, Stride, Take, Zip
from dataservice.dataset.steps.indexed_sources import FromArrays, FromSequence, Range
from dataservice.dataset.steps.mapping import AUTO_THREADS, Filter, FlatMap, IgnoreErrors, Map
from dataservice.dataset.steps.merge import Repeat
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.packing import Pack
from dataservice.dataset.steps.regroup import BucketByLength, MapSplit
from dataservice.dataset.steps.shards import Interleave, ReadShards, listing_of
from dataservice.dataset.steps.step import Step, known_length, name_of
from dataservice.dataset.table_sources import TableSources, table_of
from dataservice.errors import InvalidArgument

if TYPE_CHECKING:
    from dataservice.client.loader import Loader
    from dataservice.cluster.local import LocalCluster
    from dataservice.cluster.resolver import ClusterResolver
    from dataservice.rpc.modes import ProcessingMode

_MAX_SEED = 2**64 - 1
_MAX_SPLIT = 1 << 24
_MAX_THREADS = 1024
_MAX_LANES = 1024
_range = range
_Threads = int | Literal["auto"]


class Dataset(FileSources, TableSources, FormatSources, MediaSources):
    """A sequence of elements. Start from a source such as `Dataset.range`; each method returns a new Dataset."""

    def __init__(self, last: Step | Chain, options: Options) -> None:
        self._last = last
        self._options = options

    @property
    def _step(self) -> Step:
        if isinstance(self._last, Chain):
            self._last = self._last.build()
        return self._last

    # Sources

    @classmethod
    def _from_source(cls, step: Step) -> "Dataset":
        return Dataset(step, Options())

    @staticmethod
    def range(start: int, stop: int | None = None, step: int = 1, /) -> "Dataset":
        """The Python ints of the built-in `range`."""
        if stop is None:
            start, stop = 0, arguments.integer("n", start)
        numbers = _range(start, stop, step)
        size = max(0, -((numbers.start - numbers.stop) // numbers.step))
        return Dataset(Range(size=size, start=numbers.start, stride=numbers.step), Options())

    @staticmethod
    def from_sequence(obj: Any) -> "Dataset":
        """`obj[0]`, `obj[1]` and so on. If it has `__getitems__`, that gets a split's indices at once."""
        if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
            raise TypeError(
                f"from_sequence needs __len__ and __getitem__, and {type(obj).__name__} lacks one. "
                "For a generator, use Dataset.from_shards"
            )
        in_bulk = callable(getattr(obj, "__getitems__", None))
        return Dataset(FromSequence(code=obj, size=len(obj), name=type(obj).__name__, in_bulk=in_bulk), Options())

    @staticmethod
    def from_arrays(nest: Any, *, fill_null: Any = None) -> "Dataset":
        """The rows of a nest of arrays, tensors or lists, or of a table. Each row is a copy, and has the nest's shape.

        Example:
            >>> Dataset.from_arrays({"x": [1, 2], "name": ["a", "b"]})[1]
            {'x': 2, 'name': 'b'}

        Args:
            nest: Its leaves have one length. Or a pandas, Arrow or Polars table, whose rows are dicts.
            fill_null: For a table: the value that replaces nulls, or a dict of values by column.
        """
        table = table_of(nest, fill_null)
        return Dataset(FromArrays(code=table, size=table.rows), Options())

    @staticmethod
    def from_shards(
        shards: Iterable[Any], read: Callable[[Any], Iterable[Any]], *, interleave: int | None = None
    ) -> "Dataset":
        """The records that `read(shard)` yields for each shard, from `interleave` shards in turn.

        By default that is one shard after another, or 16 at a time once the stream is shuffled.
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
    def from_snapshot(
        path: str | os.PathLike[str], *, version: str | int | None = None, allow_pickle: bool = False
    ) -> "Dataset":
        """The elements of a finished snapshot, by index. `version` picks one of several in `path`.

        Pickled leaves can run any code when they are loaded, so they need `allow_pickle`.
        """
        return Dataset(finished.source(path, version, allow_pickle), Options())

    @staticmethod
    def mix(
        datasets: "Sequence[Dataset] | Mapping[str, Dataset]",
        weights: Sequence[float] | Mapping[str, float] | None = None,
        *,
        stop: str = "first",
    ) -> "Dataset":
        """Takes elements from the datasets in proportion to `weights`, evenly and without chance.

        It ends when the first dataset runs out. With `stop="all"`, the others go on until all have.
        """
        arguments.one_of("stop", stop, ("first", "all"))
        if isinstance(datasets, Dataset):
            raise TypeError("mix takes a list or a dict of datasets, as in Dataset.mix([a, b])")
        named: dict[Any, Dataset] = dict(datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets))
        if isinstance(weights, Mapping):
            if weights.keys() != named.keys():
                raise InvalidArgument(f"the weights name {list(weights)}, but the datasets are {list(named)}")
            weights = [weights[name] for name in named]
        shares = [1.0] * len(named) if weights is None else list(weights)
        if not named or len(shares) != len(named):
            raise InvalidArgument(f"mix needs a weight for each dataset, and has {len(shares)} for {len(named)}")
        names = [str(name) for name in named]
        whole = rules.integer_weights([f"dataset {name}" for name in names], shares)
        inputs, options = _joined(list(itertools.compress(named.values(), whole)))
        names = list(itertools.compress(names, whole))
        whole = list(filter(None, whole))
        by_name = isinstance(datasets, Mapping) and len(set(names)) == len(names)
        return Dataset(Mix(inputs=inputs, names=names, weights=whole, until_last=stop == "all", named=by_name), options)

    # Steps that call user code

    def map(
        self, fn: Callable[..., Any], *, threads: _Threads = 1, setup: Callable[[], Any] | None = None, gpus: int = 0
    ) -> "Dataset":
        """Gives `fn(element)` for each element.

        Example:
            >>> list(Dataset.range(3).map(str, threads="auto"))
            ['0', '1', '2']

        Args:
            fn: Gets the element, and the result of `setup` if that is given.
            threads: How many calls run at once in each executor, for a function that waits. "auto" finds the best
                number while it runs.
            setup: Is called once in each process, without arguments.
            gpus: Makes the step a stage of its own, in an executor that has been granted that many GPUs.
        """
        return self._map(fn, threads, setup, gpus, random=False)

    def random_map(
        self, fn: Callable[..., Any], *, threads: _Threads = 1, setup: Callable[[], Any] | None = None, gpus: int = 0
    ) -> "Dataset":
        """Like `map`, with a `numpy.random.Generator` of the element's own as the second argument."""
        return self._map(fn, threads, setup, gpus, random=True)

    def _map(
        self, fn: Callable[..., Any], threads: _Threads, setup: Callable[[], Any] | None, gpus: int, random: bool
    ) -> "Dataset":
        if setup is not None:
            arguments.function("setup", setup)
        fields = {
            "code": (fn, setup),
            "name": _checked_name("fn", fn),
            "threads": _checked_threads(threads),
            "random": random,
            "has_setup": setup is not None,
        }
        if gpus := arguments.integer("gpus", gpus, 0, MAX_GPUS):
            return Dataset(gpu_stage(self._step, gpus, **fields), self._options)
        return self._then(Map, **fields)

    def filter(self, fn: Callable[[Any], object]) -> "Dataset":
        """The elements for which `fn(element)` is true."""
        return self._then(Filter, code=fn, name=_checked_name("fn", fn))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> "Dataset":
        """Everything that `fn(element)` yields, in order."""
        return self._then(FlatMap, code=fn, name=_checked_name("fn", fn))

    def map_split(self, fn: Callable[[Iterator[Any]], Iterable[Any]]) -> "Dataset":
        """Everything that `fn` yields when it is given an iterator over one split's elements."""
        return self._then(MapSplit, code=fn, name=_checked_name("fn", fn))

    def ignore_errors(
        self, on: type[BaseException] | tuple[type[BaseException], ...] = Exception, limit: int | None = None
    ) -> "Dataset":
        """Skips and logs elements for which an earlier step raised `on`. After `limit` in an epoch, it raises."""
        kinds = tuple(on) if isinstance(on, (tuple, list)) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"on must be an exception class or a tuple of them, not {on!r}")
        name = " | ".join(map(name_of, kinds))
        return self._then(IgnoreErrors, code=kinds, name=name, limit=arguments.optional_integer("limit", limit))

    # Steps that group

    def batch(
        self, size: int, *, drop_remainder: bool = False, collate: Callable[[list[Any]], Any] | None = None
    ) -> "Dataset":
        """Stacks each `size` consecutive elements, leaf by leaf, or gives their list to `collate`."""
        name = "" if collate is None else _checked_name("collate", collate)
        size = arguments.integer("size", size, 1)
        return self._index(Batch, size=size, drop_remainder=bool(drop_remainder), code=collate, name=name)

    def padded_batch(
        self, size: int, *, pad_value: Any = 0, multiple: int = 1, drop_remainder: bool = False
    ) -> "Dataset":
        """Like `batch`, with arrays padded to the longest. A dict gains "lengths"; others come as a pair."""
        return self._index(
            PaddedBatch,
            size=arguments.integer("size", size, 1),
            drop_remainder=bool(drop_remainder),
            pad_value=rules.plain_pad_value(pad_value),
            multiple=arguments.integer("multiple", multiple, 1),
        )

    def unbatch(self) -> "Dataset":
        """The rows of each element."""
        return self._then(Unbatch, name="")

    def bucket_by_length(
        self,
        length_fn: Callable[[Any], float],
        boundaries: Sequence[float],
        batch_sizes: Sequence[int] | int,
        *,
        group: int = 1,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> "Dataset":
        """Padded batches of elements of like length, `group` in a row from one bucket.

        Bucket i holds the lengths from `boundaries[i - 1]` up to, but without, `boundaries[i]`.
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
        return self._then(
            BucketByLength,
            code=(length_fn, collate),
            name=_checked_name("length_fn", length_fn),
            boundaries=edges,
            batch_sizes=[arguments.integer("a batch size", size, 1) for size in sizes],
            group=arguments.integer("group", group, 1),
        )

    def pack(self, length: int, *, mode: str = "concat", pad_value: Any = 0, too_long: str = "raise") -> "Dataset":
        """Rows of `length` tokens, as dicts that also have "segment_ids" and "positions".

        "concat" cuts examples where a row ends. "fit" keeps them whole, and for one that is longer than a row
        does what `too_long` says: "raise", "truncate" or "split".
        """
        arguments.one_of("mode", mode, ("concat", "fit"))
        arguments.one_of("too_long", too_long, ("raise", "truncate", "split"))
        rules.warn_of_short_splits(self._step, "pack()")
        return self._then(
            Pack,
            row_length=arguments.integer("length", length, 1),
            whole_examples=mode == "fit",
            too_long=too_long,
            pad_value=rules.plain_pad_value(pad_value),
        )

    # Steps on positions

    def shuffle(
        self,
        buffer_size: int | None = None,
        *,
        shards: int | None = None,
        seed: int | None = None,
        reshuffle: bool | None = None,
    ) -> "Dataset":
        """Permutes all elements, or each `buffer_size` consecutive ones, or those of each few shards.

        Example:
            >>> sorted(Dataset.range(5).shuffle())
            [0, 1, 2, 3, 4]

        Args:
            buffer_size: How many consecutive elements are permuted together. If the source is a stream or files of
                records, their order is shuffled too, and 16 are read in turn. None permutes all elements.
            shards: Permutes the shards of a file source, and then all elements within each `shards` of them. The host
                cache then needs room for only about three times that many shards.
            seed: Replaces the pipeline's seed for this step.
            reshuffle: False keeps one order in all epochs and passes of `repeat`. By default each has a new one.
                It must be given if `take` and `skip` both divide the result.

        Raises:
            InvalidArgument: There is no `buffer_size`, and the elements cannot be read by index.
        """
        window = arguments.optional_integer("buffer_size", buffer_size, 1)
        seed = arguments.optional_integer("seed", seed, 0, _MAX_SEED)
        shards = arguments.optional_integer("shards", shards, 1, MAX_SHARDS)
        if shards is None:
            return Dataset(shuffling.shuffled(self._step, window, seed, reshuffle), self._options)
        if window is not None:
            raise InvalidArgument("shuffle() takes a buffer_size or shards, but not both")
        return Dataset(shuffling.shuffled_by_shards(self._step, shards, seed, reshuffle), self._options)

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` passes over the dataset, or passes without end."""
        return self._index(Repeat, count=arguments.optional_integer("count", count))

    def take(self, n: int) -> "Dataset":
        """The first `n` elements."""
        count = arguments.integer("n", n)
        taken = self._index(Take, count=count)
        dividing.check_cut(taken._step)
        return taken

    def skip(self, n: int) -> "Dataset":
        """All but the first `n` elements."""
        count = arguments.integer("n", n)
        rest = self._index(Stride, start=count)
        dividing.check_cut(rest._step)
        return rest

    def shard(self, count: int, index: int) -> "Dataset":
        """Every `count`-th element, starting at `index`."""
        count = arguments.integer("count", count, 1)
        return self._index(Stride, start=arguments.integer("index", index, 0, count - 1), stride=count)

    def enumerate(self) -> "Dataset":
        """Pairs (position, element)."""
        return self._index(Enumerate)

    def zip(self, *others: "Dataset") -> "Dataset":
        """Tuples of one element of each dataset, until the shortest ends."""
        inputs, options = _joined([self, *others])
        return Dataset(Zip(inputs=inputs), options)

    def concatenate(self, *others: "Dataset") -> "Dataset":
        """This dataset's elements, and then the others'."""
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

    def resplit(self, size: int) -> "Dataset":
        """Starts a new stage, whose splits hold `size` elements each, to spread the steps that follow."""
        return self._then(Boundary, split_size=arguments.integer("size", size, 1, _MAX_SPLIT))

    def snapshot(self, path: str | os.PathLike[str], *, version: str | int | None = None) -> "Dataset":
        """This dataset's epoch 0, stored under `path` as it is computed and read back from then on.

        A changed pipeline gets a new snapshot. docs/snapshots.md lists the changes that need another `version`.
        """
        return Dataset(snapshot_after(self._step, self._options, path, version), self._options)

    def with_options(
        self,
        *,
        seed: int | None = None,
        epoch: int | None = None,
        split_size: int | None = None,
        length: int | None = None,
    ) -> "Dataset":
        """Sets the seed, the epoch or the split size for the whole pipeline, before and after this call.

        `length` gives `len()` an answer where the number of elements is not known in advance.
        """
        given = {
            "seed": arguments.optional_integer("seed", seed, 0, _MAX_SEED),
            "epoch": arguments.optional_integer("epoch", epoch),
            "split_size": arguments.optional_integer("split_size", split_size, 1, _MAX_SPLIT),
        }
        options = dataclasses.replace(self._options, **{k: v for k, v in given.items() if v is not None})
        step = self._step
        if length is not None and arguments.integer("length", length) != step.length:
            if step.indexed:
                actual = "no end" if step.length == ENDLESS else f"{step.length} elements"
                raise InvalidArgument(f"length={length}, but this dataset has {actual}. To cut it, use take(n)")
            step = DeclareLength(inputs=(step,), declared=operator.index(length))
        return Dataset(step, options)

    def _then(self, kind: type[Step], /, **fields: Any) -> "Dataset":
        return Dataset(kind(inputs=(self._step,), **fields), self._options)

    def _index(self, kind: type[Step], /, **fields: Any) -> "Dataset":
        return Dataset(kind(inputs=(positional(self._step),), **fields), self._options)

    # Running it

    @functools.cached_property
    def _plan(self) -> Plan:
        stray_rows.check(self._step)
        plan = Plan.of(spreading.with_spread_maps(self._step), self._options)
        dividing.check_seeds(self._step, plan)
        return plan

    def distribute(
        self,
        service: "str | LocalCluster | ClusterResolver | None" = None,
        *,
        processing_mode: "str | ProcessingMode" = "distributed_epoch",
        job_name: str | None = None,
        num_consumers: int | Literal["auto"] | None = None,
        consumer_index: int | None = None,
        remainder: str = "auto",
        ordered: bool = True,
        compression: str | None = "auto",
        transport: str = "auto",
        target_workers: str = "any",
        prefetch_bytes: int | None = None,
        executors: int | None = None,
        framework: str | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> "Loader":
        """A loader that yields what `iter(self)` yields, computed by workers.

        `service` is a dispatcher's "host:port", a LocalCluster, a ClusterResolver, or None to start workers on this
        machine, with `executors` processes (0 runs in this one). `prefetch_bytes` bounds what is computed ahead,
        and `timeout` the seconds that one `next()` may wait. With `num_consumers`, it yields only this rank's share.
        docs/loader.md describes every option.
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

    @property
    def classes(self) -> list[str]:
        """The class of each label, for a dataset that is made from one image folder."""
        return classes_of(without_snapshots(self._step))

    def explain(self) -> str:
        """The stages, with where each runs and how it is cut into splits."""
        return self._plan.explain()

    def __iter__(self) -> Iterator[Any]:
        return inline.iterate(self._plan, self._options.epoch or 0)

    def __len__(self) -> int:
        if self._last.length is None:
            return self._length_by_index
        return known_length(self._last.length)

    @functools.cached_property
    def _length_by_index(self) -> int:
        return indexing.length_of(self._step)

    @functools.cached_property
    def _with_index(self) -> "Dataset | None":
        step = indexing.with_index(self._step)
        return None if step is None else Dataset(step, self._options)

    def __bool__(self) -> bool:
        return self._last.length != 0

    def __getitem__(self, index: int) -> Any:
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

    def __reduce__(self) -> Any:
        plan = Plan.of(self._step, self._options)
        return _restore, (plan.lasting_outline, [step.code for step in plan.steps])

    def __repr__(self) -> str:
        return f"<Dataset ending in {self._step.label}>"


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


def _checked_threads(threads: _Threads) -> int:
    if not isinstance(threads, str):
        return arguments.integer("threads", threads, 1, _MAX_THREADS)
    if threads != "auto":
        raise InvalidArgument(f'threads must be a number or "auto", not {threads!r:.100}')
    return AUTO_THREADS


def _checked_name(argument: str, function: Any) -> str:
    arguments.function(argument, function)
    return name_of(function)
