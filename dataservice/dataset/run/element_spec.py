"""Describes elements by the shapes and types of their leaves."""

import contextlib
import itertools
from collections import UserDict
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

from dataservice import nest
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.run import inline
from dataservice.errors import FailedPrecondition

_EXAMINED = 4
_LONGEST_NEST = 8
_DEEPEST_NEST = 8


@dataclass(frozen=True, repr=False)
class LeafSpec:
    """One leaf of `Dataset.element_spec`. It prints as `float32[8, None]`, `list[8]` or `str`."""

    type: type
    """Such as `numpy.ndarray` or `str`. It is `object` if the elements differ in it."""
    shape: tuple[int | None, ...] | None = None
    """Of an array, a tensor or a list of plain values. An axis is None if the elements differ in it."""
    dtype: Any = None
    """Of an array or a tensor."""

    def __repr__(self) -> str:
        name = self.type.__name__ if self.dtype is None else str(self.dtype)
        return name if self.shape is None else f"{name}[{', '.join(map(str, self.shape))}]"


def _parts(value: Any) -> dict[Any, Any] | None:
    """None for a leaf. A long list is one leaf, and so is a list of strings or numbers."""
    if type(value) is list and not (0 < len(value) <= _LONGEST_NEST and _is_structured(value[0])):
        return None
    if isinstance(value, UserDict):  # such as a tokenizer's output
        return value.data
    return nest.children(value)


def _is_structured(value: Any) -> bool:
    return _is_array(value) or isinstance(value, (dict, tuple, list)) or is_dataclass(value)


def _is_array(value: Any) -> bool:
    """Of any library. It asks the class, so that no `__getattr__` of the user's runs."""
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def _shape(leaf: Any) -> tuple[int, ...] | None:
    if isinstance(leaf, list):
        return (len(leaf),)
    with contextlib.suppress(Exception):  # a nested tensor has none
        return tuple(leaf.shape) if _is_array(leaf) else None
    return None


def _leaf_spec(leaves: list[Any]) -> LeafSpec:
    if len(set(map(type, leaves))) > 1:
        return LeafSpec(object)
    first = leaves[0]
    has_dtype = _is_array(first) and all(leaf.dtype == first.dtype for leaf in leaves)
    shapes = [shape for leaf in leaves if (shape := _shape(leaf)) is not None]
    common: tuple[int | None, ...] | None = None
    if len(shapes) == len(leaves) and len(set(map(len, shapes))) == 1:
        common = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
    return LeafSpec(type(first), common, first.dtype if has_dtype else None)


def spec_of(elements: list[Any], depth: int = 0) -> Any:
    """The nest that these elements have in common, with a `LeafSpec` for each leaf."""
    parts = [own for element in elements if depth < _DEEPEST_NEST and (own := _parts(element)) is not None]
    if len(parts) < len(elements) or any(own.keys() != parts[0].keys() for own in parts):
        return _leaf_spec(elements)
    specs = {key: spec_of([own[key] for own in parts], depth + 1) for key in parts[0]}
    return specs if isinstance(elements[0], (dict, UserDict)) else nest.rebuild(elements[0], specs)


def spec_of_batch(batch: Any) -> Any:
    """For a loader's printed form, which must not end a loop whatever the batch holds."""
    try:
        return spec_of([batch])
    except Exception:
        return LeafSpec(type(batch))


def examine(plan: Plan) -> Any:
    """Computes the first few elements in this process, and the last one if it has an index."""
    epoch = plan.options.epoch or 0
    if plan.indexed and plan.length is not None:
        plan.check_fresh()
        positions = list(range(min(_EXAMINED, plan.length)))
        if _EXAMINED < plan.length < ENDLESS:
            positions.append(plan.length - 1)
        elements = [inline.element_at(plan, epoch, position) for position in positions]
    else:
        with contextlib.closing(inline.iterate(plan, epoch)) as all_elements:
            elements = list(itertools.islice(all_elements, _EXAMINED))
    if not elements:
        raise FailedPrecondition("an empty dataset has no element_spec")
    return spec_of(elements)


def fields_of(spec: Any, path: str = "") -> Iterator[tuple[str, LeafSpec]]:
    """Each leaf with its path, such as `meta.id` or `[0]`. That of a bare leaf is empty."""
    if isinstance(spec, LeafSpec):
        yield path, spec
        return
    for key, part in (nest.children(spec) or {}).items():
        inner = f"{path}.{key}" if path else str(key)
        yield from fields_of(part, inner if isinstance(key, str) else f"{path}[{key!r}]")
