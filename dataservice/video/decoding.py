"""The public functions for one video, which is given as bytes or as a path."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.errors import InvalidArgument
from dataservice.sources import media_file, storage
from dataservice.sources.media_file import MediaFile, MediaInput
from dataservice.sources.paths import inode_of
from dataservice.sources.source_file import File
from dataservice.video import reader, scan, stored
from dataservice.video.index import NO_TIME, VideoIndex


@dataclass(frozen=True)
class VideoInfo:
    """The number, size and times of a video's frames, as `video.info` returns them.

    Examples:
        >>> video.info("walk.mp4")
        VideoInfo(frames=100, height=64, width=96, seconds=4.0)

    Attributes:
        frames: The number of frames that a player shows.
        height: The height of an upright frame, in pixels.
        width: The width of an upright frame, in pixels.
        seconds: The length in seconds.
        times: When each frame is shown, in seconds after the first frame.
    """

    frames: int
    height: int
    width: int
    seconds: float
    times: NDArray[np.float64] = field(repr=False, compare=False)

    @property
    def rate(self) -> float:
        """The average number of frames a second."""
        return self.frames / self.seconds


def info(data: MediaInput) -> VideoInfo:
    """Finds the exact number of frames of a video, their size and their times.

    The first use of a video reads it once, to build an index of its frames. The index of a path is cached on this
    machine until the file changes. The index of bytes is kept only until a call has other bytes.

    Examples:
        >>> about = video.info("walk.mp4")
        >>> about.frames, about.rate
        (100, 25.0)
        >>> moments = np.arange(0, about.seconds, 0.5)
        >>> (about.times.searchsorted(moments, "right") - 1).tolist()  # the frame on the screen at each moment
        [0, 12, 25, 37, 50, 62, 75, 87]

    Args:
        data: Encoded bytes or a path.

    Returns:
        The video's `frames`, `height`, `width`, `seconds`, `rate` and `times`.

    Raises:
        DataLoss: The file is truncated, damaged or in an unknown format.
        InvalidArgument: The file has no video.
        ResourceExhausted: The video has more than 2**24 frames.
    """
    with _opened(data) as (_, index):
        header = index.header
        ticks = np.sort(index.packets["time"][index.packet_of_frame])
    if ticks[0] == NO_TIME or (np.diff(ticks) == 0).any():
        ticks = np.arange(len(ticks)) * header.last_duration
    ticks = (ticks - ticks[0]).astype(np.float64)
    seconds = (float(ticks[-1]) + header.last_duration) * header.time_numerator / header.time_denominator
    height, width, _ = index.shape
    return VideoInfo(len(ticks), height, width, seconds, ticks * header.time_numerator / header.time_denominator)


def frames(
    data: MediaInput,
    indices: Iterable[int],
    *,
    transform: Callable[..., Any] | None = None,
    rng: np.random.Generator | None = None,
) -> NDArray[Any]:
    """Decodes chosen frames of a video, and only those other frames that they depend on.

    Examples:
        >>> video.frames("walk.mp4", [0, 50, -1]).shape
        (3, 64, 96, 3)
        >>> crop = image.Compose([image.RandomResizedCrop(32), image.RandomHorizontalFlip()])
        >>> video.frames("walk.mp4", range(20, 52, 4), transform=crop, rng=np.random.default_rng(0)).shape
        (8, 32, 32, 3)

    Args:
        data: Encoded bytes or a path.
        indices: Frames by their place in the order of showing, in any order and with any repeats. -1 is the last.
        transform: A transform of `dataservice.image`, whose random choices are made once for all the frames. Any
            other function is called on each frame.
        rng: The source of the transform's random choices, such as the generator that `random_map` passes.

    Returns:
        RGB frames as a uint8 array of (frames, height, width, 3), unless the transform gives something else.

    Raises:
        DataLoss: The file is truncated or in an unknown format, or the data of these frames is damaged.
        InvalidArgument: The video has no such frame, `indices` is empty, or the file has no video.
        ResourceExhausted: The video has more than 2**24 frames, or the result would take more than 8 GiB.
    """
    if not isinstance(indices, Iterable):
        raise TypeError(f"indices must be a list, range or array of integers. For one frame, write [{indices!r}]")
    wanted = [arguments.integer("each of indices", number, -arguments.MAX_COUNT) for number in indices]
    if not wanted:
        raise InvalidArgument("indices must name at least one frame")
    if transform is not None:
        arguments.function("transform", transform)
    with _opened(data) as (file, index):
        for number in wanted:
            if not -index.frames <= number < index.frames:
                raise InvalidArgument(f"{file.name} has {index.frames:,} frames, so it has no frame {number:,}")
        clip = reader.read_frames(file, index, [number % index.frames for number in wanted])
    if transform is None:
        return clip
    from dataservice.image.compose import Compose  # a program without transforms need not load them

    return (transform if isinstance(transform, Compose) else Compose([transform])).apply_to_clip(clip, rng)


@contextlib.contextmanager
def _opened(data: MediaInput) -> Iterator[tuple[MediaFile, VideoIndex]]:
    source = media_file.bytes_or_path(data)
    if isinstance(source, bytes):
        yield media_file.in_memory(source), _index_of_bytes(source)
        return
    status = os.stat(source)
    listed = File(os.path.abspath(source), status.st_size, status.st_mtime_ns, inode_of(status))
    files, _ = storage.probe([listed], None, lambda head: True)
    with storage.open_file(files[0], files) as file:
        yield stored.as_media(file), stored.index_of(file, files)


@functools.lru_cache(1)
def _index_of_bytes(data: bytes) -> VideoIndex:
    """Keeps the last video, since `frames` usually follows `info` on the same bytes."""
    return scan.scan(media_file.in_memory(data))
