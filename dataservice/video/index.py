"""The index of a video: its packets in the order of decoding, and the frame that each one gives.

Frame `i` is the `i`th picture that a player shows. With B-frames that is not the order of the packets. A packet may
also give no frame, as when an edit list hides it.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice.sources.index_cache import Spans

VERSION = 1
NO_FRAME = -1
NO_TIME = -(1 << 63)
KEY_BIT = 1 << 31

PACKET = np.dtype([("time", "<i8"), ("offset", "<i8"), ("size_and_key", "<u4"), ("frame", "<i4")])
"""As large as a row of the index cache. `offset` is -1 where FFmpeg tells none."""


class Header(NamedTuple):
    """Stored as the first rows of the index."""

    stored_width: int
    stored_height: int
    is_transposed: int
    """To show a stored picture, first transpose it, and then reverse its rows and columns as the next two say."""
    reverses_rows: int
    reverses_columns: int
    reorder_depth: int
    """How many frames the decoder must hold back to give them in order."""
    time_numerator: int
    time_denominator: int
    last_duration: int
    x264_build: int
    """The encoder's version, or -1. Only the first packet tells it, and the decoder needs it to match old faults."""


_HEADER_ROWS = 4


class Run(NamedTuple):
    """Packets to decode in order, from a keyframe to the last that is wanted."""

    first: int
    last: int
    frames: list[int]


@dataclass(frozen=True, eq=False)
class VideoIndex:
    header: Header
    packets: NDArray[np.void]

    @classmethod
    def from_spans(cls, spans: Spans) -> "VideoIndex":
        header = Header(*spans[:_HEADER_ROWS].ravel().tolist()[: len(Header._fields)])
        return cls(header, spans[_HEADER_ROWS:].view(PACKET).ravel())

    def to_spans(self) -> Spans:
        header = np.zeros(_HEADER_ROWS * 3, np.int64)
        header[: len(self.header)] = self.header
        return np.concatenate([header, self.packets.view(np.int64)]).reshape(-1, 3)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a frame as it is shown."""
        header = self.header
        if header.is_transposed:
            return header.stored_width, header.stored_height, 3
        return header.stored_height, header.stored_width, 3

    @property
    def frames(self) -> int:
        return len(self.packet_of_frame)

    @functools.cached_property
    def packet_of_frame(self) -> NDArray[np.int64]:
        shown = np.flatnonzero(self.packets["frame"] != NO_FRAME)
        packets = np.empty_like(shown)
        packets[self.packets["frame"][shown]] = shown
        return packets

    @functools.cached_property
    def sizes(self) -> NDArray[np.int64]:
        return self.packets["size_and_key"].astype(np.int64) & (KEY_BIT - 1)

    @functools.cached_property
    def keys(self) -> NDArray[np.int64]:
        """The packets at which decoding can begin."""
        return np.flatnonzero(self.packets["size_and_key"] >= KEY_BIT)

    def runs(self, frames: list[int]) -> list[Run]:
        """Plans the decoding of these frames, so that no packet is decoded twice."""
        needs = []
        for frame in frames:
            packet = int(self.packet_of_frame[frame])
            needs.append((self._key_for(frame, packet), packet, frame))
        runs: list[Run] = []
        for key, packet, frame in sorted(needs):
            if runs and key <= runs[-1].last + 1:
                runs[-1].frames.append(frame)
                runs[-1] = runs[-1]._replace(last=max(runs[-1].last, packet))
            else:
                runs.append(Run(key, packet, [frame]))
        return runs

    def key_before(self, packet: int, further: int = 0) -> int:
        """The last keyframe that is not after the packet, or the one that is `further` keyframes before that."""
        return int(self.keys[max(0, int(self.keys.searchsorted(packet, "right")) - 1 - further)])

    def _key_for(self, frame: int, packet: int) -> int:
        key = self.key_before(packet)
        # In an open group of pictures, the frames that are shown before its keyframe also need the previous group.
        if self.packets["frame"][key] == NO_FRAME:
            is_leading = self.packets["time"][packet] < self.packets["time"][key]
        else:
            is_leading = frame < self.packets["frame"][key]
        return self.key_before(packet, 1) if is_leading else key
