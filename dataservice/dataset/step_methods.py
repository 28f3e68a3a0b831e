"""Gives Dataset its methods for caching, sampling, windows, and batches by size or by key."""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from dataservice import arguments
from dataservice.dataset.building import caching, rules, sampling
from dataservice.dataset.plan.stage import LONG_SPLIT_SIZE, MAX_SPLIT_ELEMENTS
from dataservice.dataset.steps.boundary import positional
from dataservice.dataset.steps.grouping import BatchBySize, GroupBy
from dataservice.dataset.steps.step import Step, name_of
from dataservice.dataset.steps.window import Window
from dataservice.errors import InvalidArgument

Data = TypeVar("Data", bound="StepMethods")
Result = TypeVar("Result")
Collate = Callable[[list[Any]], Any]

_LEAST_CACHE_BYTES = 4096


class StepMethods:
    @property
    def _step(self) -> Step:
        raise NotImplementedError

    def _ending_in(self: Data, step: Step) -> Data:
        """A dataset with the same options."""
        raise NotImplementedError

    def cache(self: Data, max_bytes: int | None = None) -> Data:
        """The same elements. What the source and the maps before it give is kept in memory for later epochs.

        All processes of a host share that memory. Random steps run again in each epoch, so no output changes.

        Example:
            >>> list(Dataset.range(3).map(str).cache())
            ['0', '1', '2']

        Args:
            max_bytes: The most memory to take on each host. By default that is a quarter of the host's or the
                container's. Elements that no longer fit are computed each time.

        Raises:
            InvalidArgument: Nothing before it can be kept, as straight after a stream.
        """
        max_bytes = arguments.optional_integer("max_bytes", max_bytes, _LEAST_CACHE_BYTES)
        return self._ending_in(caching.cached(self._step, max_bytes))

    def sample(self: Data, weights: Any, count: int | None = None, *, replace: bool = True) -> Data:
        """Draws elements with chances in proportion to `weights`, anew in each epoch.

        Example:
            >>> list(Dataset.from_sequence("abc").sample([0, 1, 0], 2))
            ['b', 'b']

        Args:
            weights: One number for each element. An element of weight 0 is never drawn.
            count: How many to draw. By default that is the dataset's length, or without replacement all that have a
                weight above 0.
            replace: Whether an element may be drawn again.

        Raises:
            InvalidArgument: The elements cannot be read by index, or the weights do not fit them.
        """
        count = arguments.optional_integer("count", count)
        return self._ending_in(sampling.sampled(self._step, weights, count, bool(replace)))

    def window(self: Data, size: int, *, shift: int | None = None) -> Data:
        """Windows of `size` consecutive elements, stacked as `batch` does it. Only whole windows are given.

        Example:
            >>> [window.tolist() for window in Dataset.range(5).window(3, shift=1)]
            [[0, 1, 2], [1, 2, 3], [2, 3, 4]]

        Args:
            size: How many elements a window holds.
            shift: How far each window starts after the one before. By default that is `size`.
        """
        size = arguments.integer("size", size, 1, MAX_SPLIT_ELEMENTS)
        shift = size if shift is None else arguments.integer("shift", shift, 1)
        return self._ending_in(Window(inputs=(positional(self._step),), size=size, shift=shift))

    def batch_by_size(
        self: Data,
        size_fn: Callable[[Any], float],
        budget: float,
        *,
        window: int = LONG_SPLIT_SIZE,
        group: int = 1,
        collate: Collate | None = None,
    ) -> Data:
        """Batches of elements of like size, each with as many as fit a budget of seconds, tokens or the like.

        A `map` after it runs on all executors. So batch light descriptions, and load the data in that map.

        Example:
            >>> list(Dataset.from_sequence(["a", "long", "b", "word"]).batch_by_size(len, 8, collate=list))
            [['a', 'b'], ['long', 'word']]

        Args:
            size_fn: Gives an element's size. An element that is larger than the budget raises InvalidArgument.
            budget: The most that a batch may hold once it is padded: its length times its largest size.
            window: How many consecutive elements are sorted together. It is the length of the stage's splits.
            group: This many batches in a row have like sizes and lengths. Pass the number of ranks.
            collate: Gets a batch's list of elements. By default they are padded with 0, as in `padded_batch`.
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
        return self._ending_in(step)

    def group_by(self: Data, key_fn: Callable[[Any], Hashable], size: int, *, collate: Collate | None = None) -> Data:
        """Batches of elements that have the same key, such as images of one aspect ratio.

        At the end of each split (4,096 elements), each key's last batch may be smaller. No element is dropped.

        Example:
            >>> [batch.tolist() for batch in Dataset.range(5).group_by(lambda x: x % 2, 2)]
            [[0, 2], [1, 3], [4]]

        Args:
            key_fn: Gives an element's key: a number, a string or a tuple of them.
            size: How many elements make a batch.
            collate: Gets a batch's list of elements. By default they are stacked, as in `batch`.
        """
        rules.warn_of_short_splits(self._step, "each key's batch")
        step = GroupBy(
            inputs=(self._step,),
            code=_checked_functions("key_fn", key_fn, collate),
            name=name_of(key_fn),
            size=arguments.integer("size", size, 1),
        )
        return self._ending_in(step)

    def apply(self: Data, fn: Callable[[Data], Result]) -> Result:
        """Gives `fn(self)`, so that a function which adds steps can stand in a chain of calls.

        Example:
            >>> list(Dataset.range(5).apply(lambda data: data.skip(1).take(2)))
            [1, 2]

        Args:
            fn: Gets the whole dataset, at once and in this process. For a function of each element, use `map`.
        """
        arguments.function("fn", fn)
        return fn(self)


def _checked_functions(argument: str, function: Any, collate: Collate | None) -> tuple[Any, Collate | None]:
    arguments.function(argument, function)
    if collate is not None:
        arguments.function("collate", collate)
    return function, collate
