"""The methods of Dataset that read video."""

from dataservice.dataset.source_methods import Source, SourceMethods
from dataservice.dataset.steps.files import Paths, StorageOptions


class MediaSources(SourceMethods):
    """Each method imports its reader when it is called. See docs/video.md."""

    @classmethod
    def from_video_clips(
        cls: type[Source],
        paths: Paths,
        frames: int,
        *,
        stride: int = 1,
        step: int | None = None,
        storage_options: StorageOptions = None,
    ) -> Source:
        """The clips of videos. Each is a dict of its "frames", its video's "path" and its first frame, "start".

        "frames" is a uint8 array of (frames, height, width, 3). The first use of a video reads it once to index it.
        A rest that is shorter than a clip is left out. Needs av.

        Example:
            crop = image.Compose([image.RandomResizedCrop(224), image.RandomHorizontalFlip()])
            clips = Dataset.from_video_clips("train/*/*.mp4", 16, stride=4).shuffle()
            batches = clips.random_map(lambda clip, rng: crop.apply_to_clip(clip["frames"], rng)).batch(8)

        Args:
            paths: A file, a directory, a glob, a brace pattern, a URL or a list of those.
            frames: The number of frames in a clip.
            stride: A clip takes every `stride`th frame of the video.
            step: The number of the video's frames from one clip's start to the next. By default `frames * stride`,
                so that clips do not overlap.
            storage_options: Passed to the fsspec driver of a URL.
        """
        from dataservice.video import clips

        return cls._from_source(clips.source(paths, frames, stride, step, storage_options))
