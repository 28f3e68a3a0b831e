"""The methods of Dataset that say how a pipeline runs: what is kept, how work is divided, and with which options."""

import dataclasses
import operator
import os

from dataservice import arguments
from dataservice.dataset.base import MAX_SEED, DatasetBase, Same
from dataservice.dataset.building import caching
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.snapshot.building import snapshot_after
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import DeclareLength
from dataservice.errors import InvalidArgument

_LEAST_CACHE_BYTES = 4096
_MAX_SPLIT = 1 << 24


class ExecutionMethods(DatasetBase):
    """docs/details/pipelines.md explains stages, splits and seeds."""

    def cache(self: Same, max_bytes: int | None = None) -> Same:
        """Keeps the results of the source and the maps in memory, so that later epochs need not compute them.

        The cache changes no element, random draw, saved state or snapshot key. Shuffles and random steps before it
        still run anew in each epoch, unlike with tf.data's `cache`. Errors, and elements that cannot be pickled, are
        not kept. docs/details/pipelines.md lists which steps are served from the cache.

        All executors and ranks of a job share one cache on each host, which is freed when they have ended. An inline
        run keeps the cache until the dataset is dropped. The cache cannot notice that a function's variables or files
        have changed. Call `cache()` anew then, since each call makes a new cache. For results that outlast the program,
        use `snapshot`.

        Examples:
            >>> def decode(index):
            ...     print("decoding", index)
            ...     return index * 10
            >>> decoded = Dataset.range(2).map(decode).cache()
            >>> list(decoded)
            decoding 0
            decoding 1
            [0, 10]
            >>> list(decoded)
            [0, 10]

        Args:
            max_bytes: The most memory to take on each host, at least 4,096. The default is a quarter of the host's or
                the container's memory. Nothing is evicted, so elements that no longer fit are computed each time.

        Returns:
            A dataset of the same elements. Later steps get copies of what the cache holds.

        Raises:
            InvalidArgument: Nothing before the cache can be kept, as straight after a stream. Or a map with `threads`
                follows a `filter`. Write `resplit(32)` before that map.
        """
        max_bytes = arguments.optional_integer("max_bytes", max_bytes, _LEAST_CACHE_BYTES)
        return self._ending_in(caching.cached(self._step, max_bytes))

    def snapshot(self: Same, path: str | os.PathLike[str], *, version: str | int | None = None) -> Same:
        """Stores the elements on disk when they are first computed, and reads them back in later epochs and runs.

        The steps before the snapshot run as epoch 0, with the `seed` and `split_size` that they have at this call.
        Shuffles and random steps after the snapshot still vary. Once everything is stored, neither the earlier
        functions nor their `setup` run.

        Each pipeline gets a folder of its own under `path`. A change to the steps, to your functions or to the files
        that they read starts a new folder, and the old folder stays until you delete it. docs/details/snapshots.md says
        which changes are noticed.

        Examples:
            >>> squares = Dataset.range(4).map(lambda x: x * x).snapshot("squares")
            >>> list(squares)  # computes the elements, and stores them
            [0, 1, 4, 9]
            >>> Dataset.from_snapshot("squares")[3]
            9

        Args:
            path: A folder on a local or mounted disk. Workers on other hosts must see it under the same name. Pickles
                in the folder are loaded, so only people whom you trust may write to it.
            version: A string or an integer that is part of the snapshot's key. Give another version after a change that
                cannot be noticed, such as in an installed package, an environment variable, or data that a function
                fetches over a network.

        Returns:
            A dataset of the elements of epoch 0. It is indexed if this dataset is. Otherwise a later `shuffle` needs a
                `buffer_size`.

        Raises:
            InvalidArgument: The dataset is endless.
            FailedPrecondition: During iteration, a file that the snapshot was made from has changed, or the folder is
                read-only and lacks a split.
            ResourceExhausted: During iteration, the disk is full. What is stored stays.
        """
        return self._ending_in(snapshot_after(caching.without_caches(self._step), self._options, path, version))

    def resplit(self: Same, size: int) -> Same:
        """Divides the work anew, so that the steps after this call spread over all executors.

        One executor computes a whole split. So follow a `flat_map` that turns a few elements into many costly ones with
        `resplit`. The call starts a new stage, and sets the split size of that whole stage. A small size before `pack`,
        `group_by` or buckets gives much padding or many short batches, and warns.

        Examples:
            >>> pages = Dataset.range(2).flat_map(lambda book: [(book, 0), (book, 1)])
            >>> list(pages.resplit(1).map(str))
            ['(0, 0)', '(0, 1)', '(1, 0)', '(1, 1)']

        Args:
            size: The number of elements in a split, from 1 to 16,777,216. It is rounded up to whole batches.

        Returns:
            A dataset of the same elements. It has no index, so put `shuffle()` before `resplit`.
        """
        return self._then(Boundary, split_size=arguments.integer("size", size, 1, _MAX_SPLIT))

    def with_options(
        self: Same,
        *,
        seed: int | None = None,
        epoch: int | None = None,
        split_size: int | None = None,
        length: int | None = None,
    ) -> Same:
        """Sets the pipeline's seed, epoch or split size, or declares its length.

        `seed`, `epoch` and `split_size` hold for the steps before and after this call, but do not reach back past a
        `snapshot`. When datasets are joined, each keeps its own seed. An option that is left out keeps its value.

        Examples:
            >>> numbers = Dataset.range(100).shuffle()
            >>> list(numbers.with_options(seed=1)) == list(numbers)
            False
            >>> len(numbers.filter(lambda x: x % 2).with_options(length=50))
            50

        Args:
            seed: The seed of all shuffles and random draws, from 0 to 2**64 - 1. A new pipeline has the seed 0. Two
                branches that are built alike also draw alike, so give one of them another seed.
            epoch: The epoch that iterating the dataset runs, and a loader's first epoch. A new pipeline has epoch 0.
            split_size: The number of samples that an executor computes at a time, from 1 to 16,777,216. It is rounded
                up to whole batches. By default a split is one batch or 32 samples, or 4,096 samples for `pack`,
                `group_by` and buckets. docs/details/pipelines.md has the rule.
            length: The answer of `len()`, where a step such as `filter` hides the count. It changes no element. A
                loader logs a warning if an epoch has another length.

        Returns:
            The same pipeline with these options.

        Raises:
            InvalidArgument: `length` differs from the length of an indexed dataset. To cut a dataset, use `take`.
        """
        given = {
            "seed": arguments.optional_integer("seed", seed, 0, MAX_SEED),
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
        return self._with(step, options)
