"""Gives each element a key for `cache()`. Two elements of a step with one key are equal, unless user code has drawn.

A key follows the element down through the steps that only reorder or map it. It ends in the element's position in a
step whose order is fixed, or else in a digest of what an earlier stage gave.
"""

import hashlib
import io
from typing import Any

import numpy as np

from dataservice import pickling, tensors
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.cache_memory import KEY_BYTES
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import own_steps
from dataservice.dataset.steps.index import IndexStep
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.merge import Merge, Repeat
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step


class _ElementPickler(pickling._ValuePickler):
    """Keeps the order of an array's axes in memory, on which the last bits of a later sum depend."""

    def reducer_override(self, value: Any) -> Any:
        if tensors.is_plain_tensor(value):  # torch would pickle all the storage behind a view
            return tensors.from_array, tensors.as_array(value)
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            axes = np.argsort([-abs(stride) for stride in value.strides], kind="stable")
            return np.transpose, (value.transpose(axes).copy(), np.argsort(axes).tolist())
        return super().reducer_override(value)


def pickled(element: Any) -> bytes | None:
    """None for a failure, and for an element that cannot be pickled."""
    if type(element) is Failure:
        return None
    file = io.BytesIO()
    try:
        _ElementPickler(file, protocol=5).dump(element)
    except Exception:
        return None
    return file.getvalue()


def _hash(prefix: str, data: bytes) -> bytes:
    digest = hashlib.sha256(prefix.encode() + b"\0")
    digest.update(data)
    return digest.digest()[:KEY_BYTES]


def key_of_content(element: Any, prefix: str) -> bytes | None:
    data = pickled(element)
    return None if data is None else _hash(f"{prefix} content", data)


def is_random(step: Step) -> bool:
    return isinstance(step, Map) and step.random


def reshuffles(step: Step) -> bool:
    return bool(getattr(step, "reshuffle", False) and getattr(step, "shuffled", True))


def only_reorders(step: Step) -> bool:
    return isinstance(step, IndexStep) and not step.wraps_elements


def _is_followed(step: Step) -> bool:
    """Whether each of its elements is made from one element of an input, and from nothing else."""
    if isinstance(step, Map):
        return not step.random
    return only_reorders(step) and not isinstance(step, Interleave)


def _is_fixed(step: Step) -> bool:
    """Whether a position holds the same in every epoch. A step with `carried` is that of a resume with a change."""
    return step.indexed and not any(is_random(one) or reshuffles(one) or one.carried for one in own_steps(step))


def has_keys(step: Step) -> bool:
    """For a counted step."""
    if _is_followed(step):
        return all(map(has_keys, step.inputs))
    return _is_fixed(step) or not any(one.has_code for one in own_steps(step))


def keys_of(step: Step, positions: Positions, scope: Scope, prefix: str) -> list[bytes | None]:
    """For a step that `has_keys`. It runs no user code. An element whose key is None cannot be cached."""
    if _is_followed(step) and isinstance(step, Merge):
        keys: list[bytes | None] = [None] * len(positions)
        for lane, places, need in step._by_lane(positions, scope)[1]:
            lane_prefix = prefix if isinstance(step, Repeat) else f"{prefix} {lane}"
            for place, key in zip(places.tolist(), keys_of(*need, lane_prefix), strict=True):
                keys[place] = key
        return keys
    if _is_followed(step):
        return keys_of(*step.needs(positions, scope)[0], prefix)
    if _is_fixed(step):
        depends_on_seed = any(hasattr(one, "reshuffle") for one in own_steps(step))
        prefix = f"{prefix} position {scope.address.seed if depends_on_seed else ''}"
        return [_hash(prefix, b"%d" % position) for position in positions.tolist()]
    return [key_of_content(element, prefix) for element in step.read(positions, scope)]
