"""Datasets of Hugging Face's `datasets` library, which is the caller's to import."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.files import FromHuggingFace, StreamHuggingFace
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step
from dataservice.sources.files import digest

_NAME = "from_huggingface"
_READING_STEPS = ("ExamplesIterable", "ArrowExamplesIterable")
_STEPS_FOR_EACH_EXAMPLE = (
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
)
_CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"
_MAX_CONCATENATED_SHARDS = 1024  # to open one shard of a concatenation, the library takes time that grows as the square


def source(dataset: Any) -> Step:
    library = sys.modules.get("datasets")

    def is_a(*names: str) -> bool:
        return any(isinstance(dataset, getattr(library, name, ())) for name in names)

    if is_a("Dataset"):
        return FromHuggingFace(code=dataset, size=len(dataset), name=_NAME, in_bulk=True, listing=_listing(dataset))
    if is_a("IterableDataset"):
        return _stream(dataset)
    if is_a("DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"{_NAME} takes one split, and this has {list(dataset)}. Choose one, as in dataset['train']")
    raise TypeError(f"{_NAME} takes what datasets.load_dataset(..., split=...) returns, not a {type(dataset).__name__}")


def _stream(dataset: Any) -> Step:
    count = dataset.num_shards
    listing = digest(repr(dataset.features), count, dataset.info.dataset_name, str(dataset.split))
    if 1 < count <= MAX_SHARDS and _shards_add_up(dataset):
        stream = StreamHuggingFace(code=(range(count), ShardReader(dataset)), name=_NAME, shards=count, listing=listing)
    else:
        stream = StreamHuggingFace(code=([dataset], iter), name=_NAME, shards=1, listing=listing)
    return Interleave(inputs=(Boundary(inputs=(stream,)),), shards=stream.shards, lanes=None)


def _shards_add_up(dataset: Any) -> bool:
    """Whether reading the shards one after another gives the stream's own sequence.

    The library does not tell, so this looks at its private steps. Whatever is unknown here counts as a no.
    """
    is_divided_or_resumed = any(getattr(dataset, name, True) for name in ("_distributed", "_starting_state_dict"))
    return not is_divided_or_resumed and _keeps_shards_apart(getattr(dataset, "_ex_iterable", None))


def _keeps_shards_apart(step: Any) -> bool:
    kind = type(step).__name__
    if kind in _READING_STEPS:
        return True
    if kind == _CONCATENATION:
        return step.num_shards <= _MAX_CONCATENATED_SHARDS and all(map(_keeps_shards_apart, step.ex_iterables))
    if kind not in _STEPS_FOR_EACH_EXAMPLE:
        return False
    # A batch may hold examples of two shards, and an index counts through all of them.
    spans_shards = any(getattr(step, name, False) for name in ("batched", "with_indices", "drop_last_batch"))
    return not spans_shards and _keeps_shards_apart(getattr(step, "ex_iterable", None))


class ShardReader:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __call__(self, number: int) -> Iterator[Any]:
        dataset = self.dataset
        if dataset.epoch:  # after set_epoch the library reorders its shards, and shard() forgets that
            generator = np.random.default_rng(dataset.epoch)
            dataset = dataset.shard(1, 0)
            dataset._ex_iterable = self.dataset._ex_iterable.shuffle_data_sources(generator)
        yield from dataset.shard(dataset.num_shards, number)


def _listing(dataset: Any) -> str:
    """The library's own fingerprint depends on paths and times, so a few stored rows stand for the data."""
    count = len(dataset)
    rows = dataset.with_format("arrow")[sorted({0, count // 2, count - 1})].to_pylist() if count else []
    return digest(dataset.column_names, dataset.format["type"], dataset.format["columns"], repr(rows))
