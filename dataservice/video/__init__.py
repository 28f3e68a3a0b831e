"""Decodes chosen frames of a video, exactly by their index.

The functions take encoded bytes or a path, need no torch, and work in any loader. Install the extra `video`, which
brings PyAV and its FFmpeg. docs/formats/video.md says which frames and pixels they give.
"""

from dataservice.video.decoding import VideoInfo, frames, info

__all__ = ["VideoInfo", "frames", "info"]
