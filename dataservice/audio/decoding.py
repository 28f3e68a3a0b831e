"""Turns a span of an audio file into float32 samples at the rate that the caller wants."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dataservice import arguments
from dataservice.audio import ffmpeg_track, sndfile_track
from dataservice.audio.track import END, Samples, Track, check_size
from dataservice.errors import InvalidArgument
from dataservice.sources import extras, media_file
from dataservice.sources.media_file import MediaInput

MIN_RATE = 1000
MAX_RATE = 768_000

_MAX_SECONDS = 1e9
_FILTER_REACH = 256
"""How far the resampler looks to each side, in samples of the lower rate."""


@dataclass(frozen=True)
class AudioInfo:
    """The sample rate, channels and length of a recording, as `audio.info` returns them.

    Examples:
        >>> audio.info("talk.flac")
        AudioInfo(rate=44100, channels=2, samples=132300)

    Attributes:
        rate: The number of samples in a second.
        channels: The number of channels.
        samples: The number of samples in each channel.
    """

    rate: int
    channels: int
    samples: int

    @property
    def seconds(self) -> float:
        """The length in seconds."""
        return self.samples / self.rate


def info(data: MediaInput) -> AudioInfo:
    """Finds the sample rate, channels and exact length of an audio file, or of a video's sound.

    This costs as much as decoding a short span at the end of the file.

    Examples:
        >>> about = audio.info("talk.flac")
        >>> about.rate, about.channels, about.seconds
        (44100, 2, 3.0)

    Args:
        data: Encoded bytes or a path.

    Returns:
        The `rate`, `channels`, `samples` and `seconds` of what `audio.decode` would return.

    Raises:
        DataLoss: The file is truncated or damaged, has an unknown format, or has a rate outside 1 kHz to 768 kHz.
        InvalidArgument: The file has no sound, or is a playlist, a URL or a pipe.
    """
    with _opened(data) as (track, _):
        return AudioInfo(track.rate, track.channels, track.length())


def decode(
    data: MediaInput, *, rate: int | None = None, mono: bool = True, start: float = 0.0, seconds: float | None = None
) -> Samples:
    """Decodes an audio file, or a video's sound, to float32 samples whose full scale is -1 to 1.

    A span has the same samples as that slice of the whole file, to within rounding, also when it is resampled. AAC and
    AC-3 are an exception, since their decoders add noise that depends on where decoding began.

    Examples:
        >>> audio.decode("talk.flac", rate=16_000).shape
        (48000,)
        >>> audio.decode("talk.flac", mono=False, start=1.0, seconds=0.5).shape
        (2, 22050)

    Args:
        data: Encoded bytes or a path. Read remote files with `Dataset.from_files`.
        rate: The sample rate of the result, from 1,000 to 768,000. By default it is the file's. Resampling uses
            soxr's quality "HQ".
        mono: Whether to average the channels.
        start: Where to begin, in seconds after the first sample. It is rounded to a sample of the result.
        seconds: How much to decode. The result is shorter if the file ends sooner. By default, all the rest.

    Returns:
        An array of (samples,), or of (channels, samples) with `mono=False`.

    Raises:
        DataLoss: The file is truncated or damaged, has an unknown format, or has a rate outside 1 kHz to 768 kHz.
        InvalidArgument: `start` is at or after the end. Or the file has no sound, or is a playlist, a URL or a pipe.
        ResourceExhausted: The call would decode more than 2**29 samples, over all channels.
    """
    rate = arguments.optional_integer("rate", rate, MIN_RATE, MAX_RATE)
    start = _checked_seconds("start", start)
    seconds = None if seconds is None else _checked_seconds("seconds", seconds)
    with _opened(data) as (track, name):
        rate = rate or track.rate
        first = round(start * rate)
        stop = END if seconds is None else first + round(seconds * rate)
        if rate == track.rate:
            samples = _read(track, first, stop, mono)
        else:
            samples = _read_resampled(track, first, stop, mono, rate, name)
    if 0 < first < stop and not samples.size:
        raise InvalidArgument(f"start={start} is not before the end of {name}. audio.info(data).seconds is its length")
    return np.ascontiguousarray(samples[0] if mono else samples)


def _checked_seconds(name: str, value: float) -> float:
    seconds = arguments.real(name, value)
    if not 0 <= seconds <= _MAX_SECONDS:
        raise InvalidArgument(f"{name} must be from 0 to {_MAX_SECONDS:,.0f} seconds, not {value}")
    return seconds


@contextlib.contextmanager
def _opened(data: MediaInput) -> Iterator[tuple[Track, str]]:
    """Gives the track, and the file's name for messages."""
    source = media_file.bytes_or_path(data)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(media_file.opened(source))
        track: Track | None = stack.enter_context(sndfile_track.opened(source, file))
        if track is None:
            track = stack.enter_context(ffmpeg_track.opened(file))
        if not MIN_RATE <= track.rate <= MAX_RATE:
            raise file.damaged(f"its sample rate is {track.rate:,}, and not from {MIN_RATE:,} to {MAX_RATE:,}")
        yield track, file.name


def _read(track: Track, start: int, stop: int, mono: bool) -> Samples:
    channels = track.read(start, stop)
    if not mono or len(channels) == 1:
        return channels
    total = channels[:1] + channels[1:2]
    for channel in channels[2:]:
        total += channel
    total /= np.float32(len(channels))
    return total


def _read_resampled(track: Track, first: int, stop: int, mono: bool, rate: int, name: str) -> Samples:
    """Gives samples `first` to `stop` of the whole resampled track, to within the rounding of float32.

    For that it reads a margin on both sides, and begins at a moment where both rates have a sample.
    """
    soxr = extras.require("soxr", "resampling audio")
    periods_a_second = math.gcd(rate, track.rate)
    source_period = track.rate // periods_a_second
    result_period = rate // periods_a_second
    margin = _FILTER_REACH * rate // min(rate, track.rate)
    first_period = max(0, first - margin) // result_period
    stop_period = (stop + margin) // result_period + 1
    source = _read(track, first_period * source_period, min(END, stop_period * source_period), mono)
    check_size(name, source.size * rate // track.rate)
    resampled: Samples = soxr.resample(source.T, track.rate, rate, quality="HQ").T
    offset = first_period * result_period
    return resampled[:, first - offset : stop - offset]
