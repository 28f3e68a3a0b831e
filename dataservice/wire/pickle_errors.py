"""Finds, inside a function or object, the part that makes its pickle fail or swell."""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

_MAX_DEPTH = 12
_MAX_PARTS = 200


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield f"the variable {name!r}", cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        for name in _global_names(value.__code__):
            if name in value.__globals__:
                yield f"the global {name!r}", value.__globals__[name]
        for default in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()):
            yield "a default argument", default
    elif isinstance(value, types.MethodType):
        yield "its object", value.__self__
    elif isinstance(value, functools.partial):
        yield "its function", value.func
        yield from (("an argument", argument) for argument in value.args)
        yield from ((f"the argument {name!r}", argument) for name, argument in value.keywords.items())
    elif isinstance(value, dict):
        yield from ((f"the item {key!r:.50}", item) for key, item in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"item {number}", item) for number, item in enumerate(value))
    elif not isinstance(value, types.ModuleType):
        yield from ((f"the attribute {name!r}", part) for name, part in getattr(value, "__dict__", {}).items())
        if not isinstance(value, type):
            yield "its class", type(value)


def describe(code: Any, is_guilty: Callable[[Any], bool]) -> str:
    """Such as "the global 'db' > the attribute 'lock', a lock". `code` is a step's object, or a tuple of them."""
    value = next(filter(is_guilty, code), code) if type(code) is tuple else code
    trail = []
    seen = {id(value)}
    for _ in range(_MAX_DEPTH):
        parts = itertools.islice(_parts(value), _MAX_PARTS)
        found = next((part for part in parts if id(part[1]) not in seen and is_guilty(part[1])), None)
        if found is None:
            break
        name, value = found
        trail.append(name)
        seen.add(id(value))
    kind = f"an object of type {type(value).__qualname__}"
    return f"{' > '.join(trail)}, {kind}" if trail else kind
