"""The rules for building a step that reach beyond its own arguments."""

import math
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from dataservice import arguments
from dataservice._native.schedule import MAX_TOTAL
from dataservice.dataset.plan.plan import Options
from dataservice.dataset.plan.stage import LONG_SPLIT_SIZE
from dataservice.dataset.steps.boundary import own_steps, positional
from dataservice.dataset.steps.index import Reseed
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument

MIN_SHARE = 1e-6

_SHORT_SPLIT = 256


def warn_of_short_splits(step: Step, name: str) -> None:
    """A `resplit` that was meant to spread a `map` also sets how often a later `pack` or bucket is emptied."""
    sizes = [size for own in own_steps(step) if (size := getattr(own, "split_size", None)) and own is not step]
    if min(sizes, default=_SHORT_SPLIT) < _SHORT_SPLIT:
        warnings.warn(
            f"{name} is emptied after every split, and resplit({min(sizes)}) makes those short, so much of its "
            f"output will be padding. Write resplit({LONG_SPLIT_SIZE}) just before it",
            stacklevel=3,
        )


def merged_options(all_options: Sequence[Options]) -> Options:
    """The options of a step that reads several datasets."""
    merged = {}
    for name in ("seed", "epoch", "split_size"):
        values = [value for options in all_options if (value := getattr(options, name)) is not None]
        if name != "seed" and len(set(values)) > 1:
            raise InvalidArgument(f"the datasets differ in their {name} option: {values}. Set it after joining them")
        merged[name] = values[0] if values else None
    return Options(**merged)


def branch(step: Step, own: Options, merged: Options) -> Step:
    """One input of a step that reads several datasets. It keeps the seed that it had."""
    difference = (own.seed or 0) ^ (merged.seed or 0)
    return Reseed(inputs=(positional(step),), difference=difference) if difference else positional(step)


def integer_weights(names: list[str], weights: list[Any]) -> list[int]:
    """In the same ratios: exactly if they are simple ones, else to about one part in 10**9."""
    values = [arguments.real(f"the weight of {name}", weight) for name, weight in zip(names, weights, strict=True)]
    for name, value in zip(names, values, strict=True):
        if not 0 <= value < math.inf:
            raise InvalidArgument(f"the weight of {name} must be finite and not negative, not {value}")
    if not any(values):
        raise InvalidArgument("at least one weight must be positive")
    total = sum(map(Fraction, values))
    shares = [Fraction(value) / total for value in values]
    for name, share in zip(names, shares, strict=True):
        if 0 < share < MIN_SHARE * 0.999:
            raise InvalidArgument(f"the weight of {name} must be 0, or at least {MIN_SHARE} of their sum")
    simple = [share.limit_denominator(10**6) for share in shares]
    scale = math.lcm(*(share.denominator for share in simple))
    if scale <= MAX_TOTAL and all(abs(a - b) < 1e-14 for a, b in zip(simple, shares, strict=True)):
        return [int(share * scale) for share in simple]
    return [int(share * MAX_TOTAL) for share in shares]


def plain_pad_value(value: Any) -> Any:
    """The pad value in the form that an outline holds."""
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("the keys of pad_value must be strings")
        return {key: plain_pad_value(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain_pad_value(part) for part in value]
    value = value.item() if isinstance(value, np.generic) else value
    if value is not None and not isinstance(value, (int, float, str)):
        raise TypeError(f"pad_value must be a number, or a dict or tuple of numbers, not {type(value).__name__}")
    return value
