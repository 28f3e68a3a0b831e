"""The methods of Dataset that read video."""

from typing import Generic, cast

from dataservice.dataset.base import DatasetBase, DatasetOfDicts
from dataservice.dataset.steps.files import Paths, StorageOptions


class MediaSources(DatasetBase, Generic[DatasetOfDicts]):
    """Each method imports its reader when it is called. docs/formats/video.md describes the formats."""

    @classmethod
    def from_video_clips(
        cls,
        paths: Paths,
        frames: int,
        *,
        stride: int = 1,
        step: int | None = None,
        storage_options: StorageOptions = None,
    ) -> DatasetOfDicts:
        """Cuts videos into clips, and reads each clip as one element.

        The dataset is indexed. The first use of a video reads it once, to index its frames. A rest that is shorter than
        a clip is left out. So a video that is shorter than a clip gives no element, and a warning counts such videos.
        This source needs PyAV, from the extra `video`.

        Examples:
            >>> clips = Dataset.from_video_clips("walk.mp4", 16, stride=3)
            >>> [(clip["start"], clip["frames"].shape) for clip in clips]
            [(0, (16, 64, 96, 3)), (48, (16, 64, 96, 3))]

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL, or a list of those. The class `Dataset`
                describes each form.
            frames: The number of frames in a clip.
            stride: The distance between the frames of a clip. With 2, a clip takes every second frame of the video.
            step: The number of the video's frames from one clip's start to the next. The default is `frames * stride`,
                which gives clips that do not overlap.
            storage_options: Options for the fsspec driver of a URL, such as credentials. They travel to the workers,
                and are never stored or shown. For a plain `http` or `https` URL they may hold `headers`.

        Returns:
            A dataset of dicts. `"frames"` holds RGB pixels, as a uint8 array of shape (frames, height, width, 3).
                `"path"` is the video's path or URL. `"start"` is the index of the clip's first frame in the video.

        Raises:
            NotFound: A path or a glob matches no file.
            DataLoss: During iteration, a clip's frames are damaged. A video that cannot be indexed is one element,
                which raises its error in its turn. `ignore_errors` skips both.
        """
        from dataservice.video import clips

        return cast(DatasetOfDicts, cls._from_source(clips.source(paths, frames, stride, step, storage_options)))
