"""What the two decoders of audio have in common."""

from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import ResourceExhausted

Samples: TypeAlias = NDArray[np.float32]

MAX_SAMPLES = 1 << 29
"""In one call, over all channels. They take 2 GiB."""
END = 1 << 62
"""A position after the end of every track."""


class Track(Protocol):
    """An open audio stream. It serves one call of `length` or `read`."""

    rate: int
    channels: int

    def length(self) -> int:
        """The number of samples in each channel."""

    def read(self, start: int, stop: int) -> Samples:
        """An array of (channels, samples), which is shorter if the track ends before `stop`."""


def check_size(name: str, samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ResourceExhausted(
            f"{name} would give more than {MAX_SAMPLES:,} samples, which is the limit for one call. "
            "Decode it in parts, with start= and seconds="
        )
