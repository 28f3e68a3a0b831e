"""Decodes and resamples audio, and computes Whisper's features. See docs/audio.md."""

from dataservice.audio.decoding import AudioInfo, decode, info
from dataservice.audio.mel import log_mel

__all__ = ["AudioInfo", "decode", "info", "log_mel"]
