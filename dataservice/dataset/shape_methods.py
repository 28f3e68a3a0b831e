"""The methods of Dataset that pad, pack, stack and unstack arrays. They call no user code."""

from typing import Any, Generic, Literal, cast

from dataservice import arguments
from dataservice.dataset.base import DatasetBase, DatasetOfAny, DatasetOfDicts
from dataservice.dataset.building import rules
from dataservice.dataset.plan.stage import MAX_SPLIT_ELEMENTS
from dataservice.dataset.steps.batching import PaddedBatch, Unbatch
from dataservice.dataset.steps.packing import Pack
from dataservice.dataset.steps.window import Window


class ShapeMethods(DatasetBase, Generic[DatasetOfAny, DatasetOfDicts]):
    """docs/details/streams.md shows how these steps work together."""

    def padded_batch(
        self, size: int, *, pad_value: Any = 0, multiple: int = 1, drop_remainder: bool = False
    ) -> DatasetOfAny:
        """Batches elements of different lengths, and pads them to the largest shape in the batch.

        Arrays, tensors and lists of numbers are padded. A list of strings stays one list for each element.

        Examples:
            >>> examples = Dataset.from_sequence([{"tokens": [1, 2, 3]}, {"tokens": [4]}])
            >>> (batch,) = examples.padded_batch(2, pad_value=-1)
            >>> batch["tokens"].tolist()
            [[1, 2, 3], [4, -1, -1]]
            >>> batch["lengths"]["tokens"].tolist()
            [3, 1]

        Args:
            size: The number of elements in a batch.
            pad_value: One number, or a dict or tuple with a number for each field. A field that it does not name is
                padded with 0. None marks a field that must not be padded, and a list in such a field stays one list for
                each element.
            multiple: Pads the first axis of the elements up to a multiple of this number.
            drop_remainder: Whether to leave out a last batch that has fewer than `size` elements.

        Returns:
            A dataset of batches. A batch of dicts gains the key `"lengths"`, with the true lengths of each padded
                field. Any other batch comes as a pair `(batch, lengths)`.

        Raises:
            TypeError: `pad_value` is not a number, or a dict or tuple of numbers.
        """
        batches = self._index(
            PaddedBatch,
            size=arguments.integer("size", size, 1),
            drop_remainder=bool(drop_remainder),
            pad_value=rules.plain_pad_value(pad_value),
            multiple=arguments.integer("multiple", multiple, 1),
        )
        return cast(DatasetOfAny, batches)

    def unbatch(self) -> DatasetOfAny:
        """Divides each element into its rows, which undoes `batch`.

        A list is a nest if it holds only arrays, lists or nests of them. Any other list, such as a list of strings or
        numbers, is a column of rows.

        Examples:
            >>> batches = Dataset.from_sequence([{"id": [1, 2], "name": ["a", "b"]}])
            >>> list(batches.unbatch())
            [{'id': 1, 'name': 'a'}, {'id': 2, 'name': 'b'}]

        Returns:
            A dataset of the rows. It has no length and no index.
        """
        return cast(DatasetOfAny, self._then(Unbatch, name=""))

    def window(self, size: int, *, shift: int | None = None) -> DatasetOfAny:
        """Stacks consecutive elements into windows, which may overlap.

        A window is stacked as `batch` stacks a batch. Only whole windows are given. A `map` before `window` runs again
        for each split that needs the element, so follow a costly map with `cache()`.

        Examples:
            >>> [window.tolist() for window in Dataset.range(5).window(3, shift=1)]
            [[0, 1, 2], [1, 2, 3], [2, 3, 4]]

        Args:
            size: The number of elements in a window.
            shift: How many elements each window starts after the previous window. The default is `size`.

        Returns:
            A dataset of windows. An indexed dataset keeps its index, so `shuffle()` can permute all the windows.
        """
        size = arguments.integer("size", size, 1, MAX_SPLIT_ELEMENTS)
        shift = size if shift is None else arguments.integer("shift", shift, 1)
        return cast(DatasetOfAny, self._index(Window, size=size, shift=shift))

    def pack(
        self,
        length: int,
        *,
        mode: Literal["concat", "fit"] = "concat",
        pad_value: Any = 0,
        too_long: Literal["raise", "truncate", "split"] = "raise",
    ) -> DatasetOfDicts:
        """Packs sequences of tokens into rows of one length.

        An example is an array, a tensor or a list of numbers, or a dict of such fields with one length. Empty examples
        are dropped. Examples are packed within each split, which by default has 4,096 of them. A split is held in
        memory whole, so lower `split_size` for very large examples. If a slow `map` before `pack` leaves executors
        idle, write `map(tokenize).resplit(4096).pack(length)`.

        Examples:
            >>> examples = Dataset.from_sequence([[1, 2, 3], [4, 5], [6]])
            >>> for row in examples.pack(4):
            ...     print(row["tokens"], row["segment_ids"], row["positions"])
            [1 2 3 4] [1 1 1 2] [0 1 2 0]
            [5 6 0 0] [1 2 0 0] [0 0 0 0]
            >>> [row["tokens"].tolist() for row in examples.pack(4, mode="fit")]
            [[1, 2, 3, 6], [4, 5, 0, 0]]

        Args:
            length: The number of tokens in a row.
            mode: `"concat"` joins the examples and cuts them into full rows, so only the last row of each split is
                padded. `"fit"` keeps examples whole. It places the longest example first, each in the fullest row that
                has room.
            pad_value: One number, or a dict with a number for each field, such as `{"labels": -100}`. A field that the
                dict does not name is padded with 0.
            too_long: What `mode="fit"` does with an example that is longer than a row. `"raise"` raises an error that
                names the example. `"truncate"` cuts its end off. `"split"` continues it in further rows.

        Returns:
            A dataset of dicts, with no length and no index. A bare sequence becomes the field `"tokens"`. Two int32
                fields are added. `"segment_ids"` numbers the row's examples from 1, and is 0 for padding. `"positions"`
                is each token's place in its segment, and starts at 0 again where an example continues in a new row.

        Raises:
            InvalidArgument: During iteration, an example is too long under `too_long="raise"`, or its fields differ in
                length.
        """
        arguments.one_of("mode", mode, ("concat", "fit"))
        arguments.one_of("too_long", too_long, ("raise", "truncate", "split"))
        rules.warn_of_short_splits(self._step, "pack()")
        rows = self._then(
            Pack,
            row_length=arguments.integer("length", length, 1),
            whole_examples=mode == "fit",
            too_long=too_long,
            pad_value=rules.plain_pad_value(pad_value),
        )
        return cast(DatasetOfDicts, rows)
