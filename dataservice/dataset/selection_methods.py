"""The methods of Dataset that choose which elements come, and in which order."""

from collections.abc import Callable
from typing import Generic

from numpy.typing import ArrayLike

from dataservice import arguments
from dataservice.dataset.base import MAX_SEED, DatasetBase, Same, checked_name
from dataservice.dataset.building import dividing, sampling, shuffling
from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.dataset.steps.index import Stride, Take
from dataservice.dataset.steps.mapping import Filter, IgnoreErrors
from dataservice.dataset.steps.merge import Repeat
from dataservice.dataset.steps.step import name_of
from dataservice.element_types import T
from dataservice.errors import InvalidArgument


class SelectionMethods(DatasetBase, Generic[T]):
    """No method here changes an element."""

    def filter(self: Same, fn: Callable[[T], object]) -> Same:
        """Keeps the elements for which `fn(element)` is true.

        The result has no length and no index, so put `shuffle()` before `filter`.

        Examples:
            >>> list(Dataset.range(6).filter(lambda x: x % 2 == 0))
            [0, 2, 4]

        Args:
            fn: Gets an element, and returns whether to keep it.

        Returns:
            A dataset of the kept elements, in their order.
        """
        return self._then(Filter, code=fn, name=checked_name("fn", fn))

    def ignore_errors(
        self: Same, on: type[BaseException] | tuple[type[BaseException], ...] = Exception, limit: int | None = None
    ) -> Same:
        """Skips each element for which an earlier step raised an error.

        Place this step before `batch`, or a bad sample takes its whole batch with it. If the `read` function of
        `from_shards` raises, the rest of that shard is skipped. These errors are never skipped: an error in `setup`,
        the death of an executor, a file that has changed since the dataset was built, and a store that stays out of
        reach.

        The training process logs each skip with the sample's index, on the logger `dataservice`. It logs the first 100
        skips of an epoch, and then whenever the count doubles. `Loader.stats` gives the count as `"skipped"`. If an
        epoch stops short of its data, as after `take`, both may include skips among elements that were computed ahead.

        Examples:
            >>> list(Dataset.from_sequence(["1", "x", "3"]).map(int).ignore_errors(ValueError, limit=5))
            [1, 3]

        Args:
            on: The exception class to skip, or a tuple of classes.
            limit: The most elements to skip. The next error is raised at its place. The count starts again in each
                epoch, and in each pass of a later `repeat`. By default there is no limit.

        Returns:
            A dataset of the other elements. It has no length and no index.

        Raises:
            TypeError: `on` is not an exception class or a tuple of them.
        """
        kinds = tuple(on) if isinstance(on, (tuple, list)) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"on must be an exception class or a tuple of them, not {on!r}")
        name = " | ".join(map(name_of, kinds))
        return self._then(IgnoreErrors, code=kinds, name=name, limit=arguments.optional_integer("limit", limit))

    def shuffle(
        self: Same,
        buffer_size: int | None = None,
        *,
        shards: int | None = None,
        seed: int | None = None,
        reshuffle: bool | None = None,
    ) -> Same:
        """Puts the elements in a random order, which is new in each epoch.

        | Call | Mixes | Choose it when |
        |---|---|---|
        | `shuffle()` | All elements | The dataset is indexed, and remote data fits the host cache |
        | `shuffle(shards=16)` | All records of 16 shards at a time | The files are compressed, or larger than the cache
        |
        | `shuffle(10_000)` | Each 10,000 consecutive elements | The dataset is a stream, or the job must start at once
        |

        `shuffle()` computes its permutation, so it needs no memory at any length. The first two forms index remote
        files first, which reads each file once. The order depends only on the pipeline, the seed and the epoch.

        Examples:
            >>> numbers = Dataset.range(6).shuffle()
            >>> list(numbers)
            [1, 5, 3, 0, 2, 4]
            >>> list(numbers.with_options(epoch=1))
            [3, 5, 0, 4, 1, 2]

            To divide data into parts, fix the order first:

            >>> fixed = Dataset.range(100).shuffle(seed=0, reshuffle=False)
            >>> validation, train = fixed.take(10), fixed.skip(10).shuffle()
            >>> set(validation) & set(train.with_options(epoch=7))
            set()

        Args:
            buffer_size: How many consecutive elements are permuted together. If the source has shards or files of
                records, those are permuted too, and 16 of them take turns, one record each. That mixing does not reach
                back through `take`, `skip`, `shard`, `batch`, `repeat`, `concatenate` or `mix`, so put `shuffle` before
                those steps.
            shards: Permutes the shards of a file source, and then all records within each group of this many shards. A
                shard is a file, a Parquet row group, or a chunk of an array. The host cache needs room for about three
                times this many shards. Only `map` steps may stand between the source and the shuffle.
            seed: Replaces the pipeline's seed for this step. It lies between 0 and 2**64 - 1. Give a seed to a shuffle
                that `take` and `skip` divide, because parts that run under different seeds are refused.
            reshuffle: False keeps one order in all epochs and all passes of `repeat`. By default each has a new order.
                It must be given if `take` and `skip` both follow the shuffle.

        Returns:
            A dataset of the same elements.

        Raises:
            InvalidArgument: `shuffle()` follows elements that cannot be read by index, as with compressed files,
                `from_shards`, a `filter` or an endless dataset. Or `shards` does not follow a file source that can be
                indexed. Or both `buffer_size` and `shards` are given.
        """
        window = arguments.optional_integer("buffer_size", buffer_size, 1)
        seed = arguments.optional_integer("seed", seed, 0, MAX_SEED)
        shards = arguments.optional_integer("shards", shards, 1, MAX_SHARDS)
        if shards is None:
            return self._ending_in(shuffling.shuffled(self._step, window, seed, reshuffle))
        if window is not None:
            raise InvalidArgument("shuffle() takes a buffer_size or shards, but not both")
        return self._ending_in(shuffling.shuffled_by_shards(self._step, shards, seed, reshuffle))

    def sample(self: Same, weights: ArrayLike, count: int | None = None, *, replace: bool = True) -> Same:
        """Draws elements at random, with chances in proportion to their weights.

        Each epoch and each pass of `repeat` has new draws. The steps before `sample` run only for the elements that are
        drawn. A `random_map` before `sample` gives an element the same result each time it is drawn in an epoch, so put
        augmentations after `sample`. Divide off a validation set before `sample`.

        Examples:
            >>> list(Dataset.from_sequence("abc").sample([0, 1, 0], 2))
            ['b', 'b']

            To balance classes, weigh each element by the inverse of its class's size:

            >>> labels = np.array([0] * 900 + [1] * 100)
            >>> balanced = Dataset.from_arrays(labels).sample(1 / np.bincount(labels)[labels])
            >>> round(float(np.mean(list(balanced))), 1)
            0.5

        Args:
            weights: One finite number for each element, none of them negative. An element of weight 0 is never drawn.
            count: How many elements to draw. The default is the dataset's length, or with `replace=False` the number of
                weights above 0.
            replace: Whether an element may be drawn again. With True, each draw costs a binary search. With False, each
                executor sorts all weights once in each epoch.

        Returns:
            A dataset of the drawn elements. It has a length and an index.

        Raises:
            InvalidArgument: The dataset is endless or has no index, the weights do not fit it, or too few elements have
                a weight for `count` draws without replacement.
        """
        count = arguments.optional_integer("count", count)
        return self._ending_in(sampling.sampled(self._step, weights, count, bool(replace)))

    def repeat(self: Same, count: int | None = None) -> Same:
        """Passes over the dataset several times, or without end.

        Each pass has a new shuffle and new random draws. If the first pass is empty, an endless repeat is empty too.
        `len()` still counts that dataset as endless, and an iteration that belies a length raises `FailedPrecondition`
        at its end.

        Examples:
            >>> list(Dataset.range(2).repeat(3))
            [0, 1, 0, 1, 0, 1]

        Args:
            count: The number of passes. By default the passes never end.

        Returns:
            A dataset in which all the passes make one epoch.
        """
        return self._index(Repeat, count=arguments.optional_integer("count", count))

    def take(self: Same, n: int) -> Same:
        """Keeps the first `n` elements, as `dataset[:n]` does.

        Examples:
            >>> list(Dataset.range(10).take(3))
            [0, 1, 2]

        Args:
            n: How many elements to keep. A shorter dataset is kept whole.

        Returns:
            A dataset of at most `n` elements.

        Raises:
            InvalidArgument: `take` and `skip` both follow a `shuffle` that was not given `reshuffle`. The two parts
                would trade samples in each epoch.
        """
        count = arguments.integer("n", n)
        taken = self._index(Take, count=count)
        dividing.check_cut(taken._step)
        return taken

    def skip(self: Same, n: int) -> Same:
        """Leaves out the first `n` elements, as `dataset[n:]` does.

        In an indexed dataset, an earlier `map` is never called for the skipped elements.

        Examples:
            >>> list(Dataset.range(5).skip(3))
            [3, 4]

        Args:
            n: How many elements to leave out.

        Returns:
            A dataset of the remaining elements.

        Raises:
            InvalidArgument: `take` and `skip` both follow a `shuffle` that was not given `reshuffle`. The two parts
                would trade samples in each epoch.
        """
        count = arguments.integer("n", n)
        rest = self._index(Stride, start=count)
        dividing.check_cut(rest._step)
        return rest

    def shard(self: Same, count: int, index: int) -> Same:
        """Keeps one of every `count` elements, as `dataset[index::count]` does.

        To divide data among ranks, prefer `distribute(num_consumers="auto")`, which gives all ranks equal steps. After
        a stream, `shard` reads and holds all records to keep a few, so divide the list of files or shards instead.

        Examples:
            >>> list(Dataset.range(10).shard(3, 1))
            [1, 4, 7]

        Args:
            count: The number of parts.
            index: The part to keep, from 0 to `count - 1`.

        Returns:
            A dataset of the elements at `index`, `index + count` and so on.

        Raises:
            InvalidArgument: `index` is outside that range.
        """
        count = arguments.integer("count", count, 1)
        return self._index(Stride, start=arguments.integer("index", index, 0, count - 1), stride=count)
