"""Checks the arguments of public calls, with errors that name the argument."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

from dataservice.errors import InvalidArgument

MAX_COUNT = 1 << 61


def integer(name: str, value: Any, low: int = 0, high: int = MAX_COUNT) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if not low <= number <= high:
        raise InvalidArgument(f"{name} must be at {f'least {low}' if number < low else f'most {high}'}, not {number}")
    return number


def optional_integer(name: str, value: Any, low: int = 0, high: int = MAX_COUNT) -> int | None:
    return None if value is None else integer(name, value, low, high)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def seconds(name: str, value: Any) -> float | None:
    if value is None or real(name, value) == float("inf"):
        return None
    if not value > 0:
        raise InvalidArgument(f"{name} must be a positive number of seconds, or None for no limit, not {value}")
    return float(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise InvalidArgument(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
