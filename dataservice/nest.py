"""Takes nests (dicts, tuples, lists, named tuples, dataclasses) apart and puts them together again."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from dataservice.errors import InvalidArgument

MAX_DEPTH = 64

Path = tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


@functools.lru_cache(maxsize=1024)
def is_record(kind: type) -> bool:
    """Whether instances are dataclasses that consist of their attributes and nothing else."""
    return dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__


def attributes(record: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record))
    found = {name: getattr(record, name) for name in names if hasattr(record, name)}
    found.update(getattr(record, "__dict__", ()))
    return found


def build_record(kind: type, values: dict[str, Any]) -> Any:
    """Skips `__init__`, whose checks and conversions were written for one sample and have already run."""
    record: Any = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a nest by key, index or field name. None for a leaf."""
    kind: type = type(value)
    if isinstance(value, dict):
        return value
    if kind is tuple or kind is list:
        return dict(enumerate(value))
    if is_named_tuple(kind):
        return dict(zip(value._fields, value, strict=True))
    return attributes(value) if is_record(kind) else None


def rebuild(template: Any, parts: dict[Any, Any]) -> Any:
    """A nest of the template's type that holds `parts`."""
    kind = type(template)
    if kind is dict:
        return parts
    if kind is list:
        return list(parts.values())
    if isinstance(template, tuple):
        return tuple.__new__(kind, parts.values())
    if isinstance(template, dict):
        rebuilt = copy.copy(template)
        for key, part in parts.items():
            rebuilt[key] = part
        return rebuilt
    return build_record(kind, parts)


def map_leaves(convert: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    parts = children(value)
    if parts is None:
        return convert(value)
    check_depth(depth)
    return rebuild(value, {key: map_leaves(convert, part, depth + 1) for key, part in parts.items()})


def check_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise InvalidArgument(f"an element is nested more than {MAX_DEPTH} levels deep, or contains itself")


def field_name(path: Iterable[Any]) -> str:
    keys = "".join(f"[{key!r}]" for key in path)
    return f"field {keys}" if keys else "the element"
