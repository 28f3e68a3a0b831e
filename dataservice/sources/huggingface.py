"""Datasets of Hugging Face's `datasets` library, which is the caller's to import."""

import sys
from typing import Any

from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.files import FromHuggingFace, StreamHuggingFace
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step
from dataservice.sources.files import digest

_NAME = "from_huggingface"


def source(dataset: Any) -> Step:
    library = sys.modules.get("datasets")

    def is_a(*names: str) -> bool:
        return any(isinstance(dataset, getattr(library, name, ())) for name in names)

    if is_a("Dataset"):
        return FromHuggingFace(code=dataset, size=len(dataset), name=_NAME, in_bulk=True, listing=_listing(dataset))
    if is_a("IterableDataset"):
        # One shard: after the library's own shuffle, take or skip, its shards do not add up to its sequence.
        listing = digest(repr(dataset.features), dataset.num_shards, dataset.info.dataset_name, str(dataset.split))
        stream = StreamHuggingFace(code=([dataset], iter), name=_NAME, shards=1, listing=listing)
        return Interleave(inputs=(Boundary(inputs=(stream,)),), shards=1, lanes=None)
    if is_a("DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"{_NAME} takes one split, and this has {list(dataset)}. Choose one, as in dataset['train']")
    raise TypeError(f"{_NAME} takes what datasets.load_dataset(..., split=...) returns, not a {type(dataset).__name__}")


def _listing(dataset: Any) -> str:
    """The library's own fingerprint depends on paths and times, so a few stored rows stand for the data."""
    count = len(dataset)
    rows = dataset.with_format("arrow")[sorted({0, count // 2, count - 1})].to_pylist() if count else []
    return digest(dataset.column_names, dataset.format["type"], dataset.format["columns"], repr(rows))
