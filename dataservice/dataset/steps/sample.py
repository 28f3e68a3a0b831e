"""The step that draws elements by their weights. Each draw is arithmetic on a position."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.index import Shuffle, order_key

_KEPT_ORDERS = 2
_LOG_OF_2 = 0.6931471805599453
_SERIES_TERMS = 16


def _uniform(positions: Positions, key: int) -> NDArray[np.float64]:
    """A number strictly between 0 and 1 for each position, from the SplitMix64 generator."""
    bits = (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52


def _log(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The natural logarithm, by the series of atanh. The last bits of `np.log` differ between CPUs."""
    fractions, exponents = np.frexp(values)
    ratios = (fractions - 1) / (fractions + 1)
    squares = ratios * ratios
    series = np.zeros_like(values)
    for term in reversed(range(_SERIES_TERMS)):
        series *= squares
        series += 1 / (2 * term + 1)
    logarithms: NDArray[np.float64] = 2 * ratios * series + exponents * _LOG_OF_2
    return logarithms


def _order_without_replacement(weights: NDArray[np.float64], count: int, key: int) -> Positions:
    """Each element waits for an exponential time whose rate is its weight. The earliest ones are drawn."""
    candidates = np.flatnonzero(weights)
    with np.errstate(over="ignore"):
        times = -_log(_uniform(candidates, key)) / weights[candidates]
    return candidates[np.argsort(times, kind="stable")[:count]]


@dataclass(eq=False, kw_only=True, repr=False)
class Sample(Shuffle):
    """Like a shuffle without a window, it reads any position of its input, in an order that is new in each epoch.

    `code` is the weights, or with `replace` their running sums.
    """

    count: int
    replace: bool
    weights: str
    """A digest, by which a saved state knows them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        order = functools.partial(_order_without_replacement, self.code, self.count)
        self._orders = functools.lru_cache(_KEPT_ORDERS)(order)

    @property
    def label(self) -> str:
        return f"sample({self.count}{'' if self.replace else ', replace=False'})"

    @property
    def has_code(self) -> bool:
        return True

    @property
    def may_draw(self) -> bool:
        return False

    def _measure(self) -> int:
        return self.count

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        key = order_key(seeding.SHUFFLE, self.rank, self.seed, self.reshuffle, scope.address)
        if not self.replace:
            return self._orders(key)[positions]
        sums: NDArray[np.float64] = self.code
        # A product may be rounded up to the total, which belongs to no element.
        targets = np.minimum(_uniform(positions, key) * sums[-1], np.nextafter(sums[-1], 0))
        drawn: Positions = sums.searchsorted(targets, side="right")
        return drawn

    def span(self, low: int, high: int) -> tuple[int, int]:
        return 0, (self.input.length or 0) if high else 0
