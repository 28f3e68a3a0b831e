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
    """What `video.info` returns. The height and width are those of an upright frame."""

    frames: int
    height: int
    width: int
    seconds: float
    times: NDArray[np.float64] = field(repr=False, compare=False)
    """When each frame is shown, in seconds after the first."""

    @property
    def rate(self) -> float:
        """The average number of frames a second."""
        return self.frames / self.seconds


def info(data: MediaInput) -> VideoInfo:
    """The exact number of frames of a video, their size and their times.

    Example:
        about = video.info("walk.mp4")
        each_second = about.times.searchsorted(np.arange(int(about.seconds)), "right") - 1

    Args:
        data: Encoded bytes or a path.

    Raises:
        DataLoss: The file is truncated, damaged or in an unknown format.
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
    """Decodes these frames of a video, and no more of the others than they depend on.

    Example:
        crop = image.Compose([image.RandomResizedCrop(224), image.RandomHorizontalFlip()])
        clip = video.frames("walk.mp4", range(100, 164, 4), transform=crop, rng=rng)  # (16, 224, 224, 3)

    Args:
        data: Encoded bytes or a path.
        indices: Frames by their place in the order of showing, in any order and with any repeats. -1 is the last.
        transform: A transform of `dataservice.image`, whose random choices are made once for all the frames. Any
            other function is called on each frame.
        rng: The source of the transform's random choices, such as the generator that `random_map` passes.

    Returns:
        RGB frames as a uint8 array of (frames, height, width, 3), unless the transform gives something else.

    Raises:
        DataLoss: The file is truncated, or the data of these frames is damaged.
        InvalidArgument: The video has no such frame.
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
