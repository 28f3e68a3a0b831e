"""The source of `Dataset.from_video_clips`: each clip of each video is one element."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dataservice import arguments
from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, FailedPrecondition, InvalidArgument, ResourceExhausted
from dataservice.sources import media_container, storage
from dataservice.sources.cache.planner import ByteRanges, Planned
from dataservice.sources.files import Files, listing
from dataservice.sources.media_file import MediaFile
from dataservice.sources.paths import list_files
from dataservice.sources.progress import Progress
from dataservice.sources.source_file import in_threads
from dataservice.video import reader, stored
from dataservice.video.index import VideoIndex

logger = logging.getLogger("dataservice")

_NAME = "from_video_clips"
_USUAL_NAME = r"\.(3gp|asf|avi|dv|flv|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|mxf|ogv|ts|vob|webm|wmv)$"
_UNREADABLE = -1
"""In place of a file's number of frames."""
_FILE_ERRORS = (DataLoss, InvalidArgument, ResourceExhausted)
_SHARED_BYTES = 64 << 20
"""Neighbouring clips of a video are decoded together, up to about this much."""
_END_BYTES = 64 << 10
"""FFmpeg reads the ends of a file to open it."""
_SMALL_FILE_BYTES = 4 << 20


class ClipShape(NamedTuple):
    frames: int
    stride: int
    step: int

    @property
    def span(self) -> int:
        return (self.frames - 1) * self.stride + 1

    def indices(self, clip: int) -> range:
        return range(clip * self.step, clip * self.step + self.span, self.stride)

    def count(self, video_frames: int) -> int:
        """An unreadable file is one element, which raises."""
        return 1 if video_frames == _UNREADABLE else len(range(0, video_frames - self.span + 1, self.step))


def source(paths: Paths, frames: int, stride: int, step: int | None, storage_options: StorageOptions) -> Step:
    frames = arguments.integer("frames", frames, 1, 1 << 24)
    stride = arguments.integer("stride", stride, 1, 1 << 24)
    shape = ClipShape(frames, stride, arguments.optional_integer("step", step, 1) or frames * stride)
    media_container.library()
    files, _ = storage.probe(list_files(paths, _USUAL_NAME, storage_options), storage_options, lambda head: True)
    lengths = _count_frames(files)
    _report_unusable(files, lengths, shape)
    digest = listing(list(files), shape, lengths)
    return steps.indexed(_NAME, VideoClips(files, lengths, shape), len(files), digest)


def _count_frames(files: Files) -> list[int]:
    def count(number: int) -> int:
        try:
            with storage.open_file(files[number], files) as file:
                return stored.index_of(file, files).frames
        except _FILE_ERRORS:
            return _UNREADABLE

    with Progress("indexing", "videos", len(files)) as progress:
        return in_threads(count, range(len(files)), progress)


def _report_unusable(files: Files, lengths: list[int], shape: ClipShape) -> None:
    unreadable = [number for number, length in enumerate(lengths) if length == _UNREADABLE]
    short = [number for number, length in enumerate(lengths) if 0 <= length < shape.span]
    if len(unreadable) == len(files):
        with storage.open_file(files[0], files) as file:
            stored.index_of(file, files)  # raises what is wrong with it
    if short and len(unreadable) + len(short) == len(files):
        raise InvalidArgument(
            f"a clip of frames={shape.frames} and stride={shape.stride} spans {shape.span:,} frames, but the longest "
            f"video has {max(lengths):,}. Lower frames or stride"
        )
    if short:
        message = "%s of %s videos have fewer than the %s frames that a clip spans, and give no clip. The first is %s"
        logger.warning(message, len(short), len(files), shape.span, files[short[0]].name)
    if unreadable:
        message = (
            "%s of %s videos cannot be read. Each raises in its turn, unless ignore_errors() follows. The first is %s"
        )
        logger.warning(message, len(unreadable), len(files), files[unreadable[0]].name)


class VideoClips(Planned):
    """Holds each video's number of frames. The indexes stay in the index cache, where every machine builds its own."""

    def __init__(self, files: Files, lengths: list[int], shape: ClipShape) -> None:
        self.files = files
        self.edges = np.cumsum([0, *map(shape.count, lengths)], dtype=np.int64)
        self.size = int(self.edges[-1])
        self._lengths = np.array(lengths, np.int64)
        self._shape = shape

    def path_of(self, position: int) -> str:
        return self.files[int(self.edges.searchsorted(position, "right")) - 1].name

    def shard_ranges(self, shard: int) -> Iterable[ByteRanges]:
        return [ByteRanges(shard, np.zeros(1, np.int64), self.files.sizes[shard : shard + 1])]

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        numbers, clips, _ = routing.find(self.edges, positions)
        for number, places in routing.groups(numbers):
            file = self.files[number]
            if file.size <= _SMALL_FILE_BYTES:
                yield from self.shard_ranges(number)
            elif self._lengths[number] != _UNREADABLE:
                with storage.open_file(file, self.files) as opened:
                    index = self._index_of(number, opened)
                yield ByteRanges(number, *_stored_ranges(index, self._frames_of(clips[places].tolist()), file.size))

    def read(self, positions: Positions) -> Iterator[Any]:
        numbers, clips, _ = routing.find(self.edges, positions)
        pairs = zip(numbers.tolist(), clips.tolist(), strict=True)
        for number, neighbours in itertools.groupby(pairs, key=lambda pair: pair[0]):
            yield from self._read_video(number, [clip for _, clip in neighbours])

    def _read_video(self, number: int, clips: list[int]) -> Iterator[Any]:
        with storage.open_file(self.files[number], self.files) as opened:
            try:
                index = self._index_of(number, opened)
            except _FILE_ERRORS as error:
                yield from (Failure(error, "") for _ in clips)
                return
            height, width, channels = index.shape
            together = max(1, _SHARED_BYTES // (self._shape.frames * height * width * channels))
            for first in range(0, len(clips), together):
                yield from self._read_clips(stored.as_media(opened), index, clips[first : first + together])

    def _index_of(self, number: int, opened: storage.StoredFile) -> VideoIndex:
        index = stored.index_of(opened, self.files)
        if index.frames != self._lengths[number]:
            raise FailedPrecondition(
                f"{opened.file.name} has {index.frames:,} frames here, but had another number when the dataset was "
                "built. Install the same version of av on every machine, and build the dataset again"
            )
        return index

    def _frames_of(self, clips: list[int]) -> list[int]:
        return [frame for clip in clips for frame in self._shape.indices(clip)]

    def _read_clips(self, file: MediaFile, index: VideoIndex, clips: list[int]) -> list[Any]:
        try:
            pixels = reader.read_frames(file, index, self._frames_of(clips))
        except _FILE_ERRORS as error:
            if len(clips) == 1:
                return [Failure(error, "")]
            # Which clips fail must not depend on which were read together.
            return [element for clip in clips for element in self._read_clips(file, index, [clip])]
        by_clip = pixels.reshape(len(clips), self._shape.frames, *index.shape)
        return [
            {"frames": frames, "path": file.name, "start": clip * self._shape.step}
            for clip, frames in zip(clips, by_clip, strict=True)
        ]


def _stored_ranges(index: VideoIndex, frames: list[int], size: int) -> tuple[Positions, Positions]:
    """The starts and stops of the bytes that decoding these frames will probably read."""
    offsets = index.packets["offset"]
    ends = offsets + index.sizes
    ranges = [(0, max(0, int(offsets[0])) + _END_BYTES), (int(ends.max()) - _END_BYTES, size)]
    for run in index.runs(frames):
        ranges.append((int(offsets[run.first]), int(ends[run.first : run.last + 1].max()) + _END_BYTES))
    starts, stops = np.array(sorted(ranges), np.int64).clip(0, size).T
    return starts, stops
