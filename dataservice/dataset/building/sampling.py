"""Builds a `sample`, and checks its weights."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.dataset.building import indexing
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.steps.sample import Sample
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument


def sampled(step: Step, weights: Any, count: int | None, replace: bool) -> Step:
    source = None if step.length == ENDLESS else indexing.with_index(step)
    if source is None or source.length is None:
        raise InvalidArgument(
            f"sample() needs a finite dataset with every element by its index, which is not so by the time of "
            f"{step.label}. Write sample() straight after an indexed source, or weigh whole datasets with Dataset.mix"
        )
    shares = _checked_weights(weights, source.length)
    candidates = int(np.count_nonzero(shares))
    if count is None:
        count = source.length if replace else candidates
    if not replace and count > candidates:
        raise InvalidArgument(
            f"sample() cannot draw {count:,} elements without replacement, since only {candidates:,} have a weight "
            "above 0. Lower the count, or pass replace=True"
        )
    return Sample(
        inputs=(source,),
        code=np.cumsum(shares) if replace else shares,
        count=count,
        replace=replace,
        weights=hashlib.sha256(shares.tobytes()).hexdigest()[:10],
        window=None,
        seed=None,
        reshuffle=True,
    )


def _checked_weights(weights: Any, length: int) -> NDArray[np.float64]:
    """A copy, scaled so that the largest is 1 and no sum overflows."""
    try:
        values = np.asarray(weights, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"weights must be a list or an array of numbers, not this {type(weights).__name__}") from None
    if values.shape != (length,):
        raise InvalidArgument(
            f"sample() needs one weight for each of the {length:,} elements, and the weights have the shape "
            f"{values.shape}. For weights by class, pass class_weights[labels]"
        )
    wrong = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
    if len(wrong):
        raise InvalidArgument(f"weight {wrong[0]} must be finite and not negative, not {values[wrong[0]]}")
    if not values.any():
        raise InvalidArgument("at least one weight must be positive")
    shares: NDArray[np.float64] = values / values.max()
    return shares
