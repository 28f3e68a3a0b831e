"""Names a stream, and the positions in it."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Positions: TypeAlias = NDArray[np.int64]

Passes: TypeAlias = tuple[int, ...]
"""The number and the pass of each `repeat` that follows within the stage, the last one first."""

ENDLESS = 1 << 62
"""The length of a dataset without an end, and the position past every element."""


class Address(NamedTuple):
    """Names a stream: the splits of one stage, in one pass over it."""

    stage: int = 0
    shard: int = 0
    epoch: int = 0
    seed: int = 0
    copy: int = 0  # above 0 only in parallel_epochs
    pass_key: int = 0  # a hash of the passes of the `repeat` steps that follow


class Reach(NamedTuple):
    """How many of the positions asked for can be read now, and whether they are all that there will be."""

    ready: int
    ended: bool


def static_reach(length: int, upto: int) -> Reach:
    return Reach(length, True) if length <= upto and length != ENDLESS else Reach(upto, False)
