"""Decodes and resamples audio, and computes Whisper's input features.

The functions take encoded bytes or a path, need no torch, and work in any loader. Install the extra `audio`, which
brings soundfile, soxr and PyAV. docs/formats/audio.md lists the formats.
"""

from dataservice.audio.decoding import AudioInfo, decode, info
from dataservice.audio.mel import log_mel

__all__ = ["AudioInfo", "decode", "info", "log_mel"]
