"""Decodes the frames of videos, exactly by index. See docs/video.md."""

from dataservice.video.decoding import VideoInfo, frames, info

__all__ = ["VideoInfo", "frames", "info"]
