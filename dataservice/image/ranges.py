"""Checks the arguments that random transforms share: probabilities, and ranges to draw from."""

import math
import numbers
from typing import Any

from dataservice import arguments
from dataservice.errors import InvalidArgument

Range = tuple[float, float]


def number_within(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    number = arguments.real(name, value)
    if not math.isfinite(number):
        raise InvalidArgument(f"{name} must be finite, not {value}")
    if not low <= number <= high:
        raise InvalidArgument(f"{name} must be at {f'least {low}' if number < low else f'most {high}'}, not {value}")
    return number


def probability(value: Any) -> float:
    return number_within("p", value, 0, 1)


def pair_within(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2:
        raise TypeError(f"{name} must be a pair of numbers, not {value!r}")
    return number_within(name, value[0], low, high), number_within(name, value[1], low, high)


def range_within(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Range:
    first, last = pair_within(name, value, low, high)
    if first > last:
        raise InvalidArgument(f"{name} must be (min, max), not {value!r}")
    return first, last


def positive_range(name: str, value: Any) -> Range:
    first, last = range_within(name, value)
    if first <= 0:
        raise InvalidArgument(f"{name} must be positive, not {value!r}")
    return first, last


def range_around(name: str, value: Any, center: float, low: float = -math.inf, high: float = math.inf) -> Range:
    """A single number is the greatest distance from `center`. A pair is the range itself."""
    if not isinstance(value, numbers.Real):
        return range_within(name, value, low, high)
    distance = number_within(name, value, 0, high - center)
    return max(center - distance, low), center + distance
