"""Gives what PyTorch's `default_collate` gives, natively for the samples that are plain enough."""

import functools
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from dataservice import nest, tensors
from dataservice._native.collate import Collator
from dataservice._native.memory import Arena

_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_}


class _NotPlain(Exception):
    pass


@functools.lru_cache(maxsize=1)
def _is_stock(*functions: Any) -> bool:
    """Programs may register their own."""
    return all(getattr(function, "__module__", "").startswith("torch.") for function in functions)


def collate(samples: Any, arena: Arena | None = None) -> Any:
    if type(samples) is list and samples and _is_stock(*default_collate_fn_map.values()):
        try:
            _check_plain(samples[0])
            return _as_torch_would(samples[0], Collator(len(samples), arena).fill(iter(samples)), list)
        except (_NotPlain, TypeError, ValueError):
            pass  # PyTorch has its own answer, or its own error
    return default_collate(samples)


def _check_plain(sample: Any, depth: int = 0) -> None:
    kind: type = type(sample)
    if kind in (dict, list, tuple) or nest.is_named_tuple(kind):
        nest.check_depth(depth)
        for part in sample.values() if kind is dict else sample:
            _check_plain(part, depth + 1)
    elif kind is np.ndarray or isinstance(sample, np.generic):
        if sample.dtype.kind not in "biufc" or not sample.dtype.isnative:
            raise _NotPlain
    elif not (kind in _NUMBERS or kind in (str, bytes) or tensors.is_plain_tensor(sample)):
        raise _NotPlain


def _as_torch_would(sample: Any, stacked: Any, texts: type) -> Any:
    """Strings stay in whatever PyTorch has gathered them in: a list from dicts, and a tuple from sequences."""
    kind: type = type(sample)
    if kind is dict:
        return {key: _as_torch_would(part, stacked[key], list) for key, part in sample.items()}
    if isinstance(sample, (list, tuple)):
        parts = [_as_torch_would(part, column, tuple) for part, column in zip(sample, stacked, strict=True)]
        return kind(*parts) if nest.is_named_tuple(kind) else parts
    if kind in (str, bytes):
        return texts(stacked)
    if stacked.dtype != (_NUMBERS.get(kind) or sample.dtype):  # NumPy promotes in other ways
        raise _NotPlain
    return stacked if isinstance(stacked, torch.Tensor) else torch.from_numpy(stacked)
