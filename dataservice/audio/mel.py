"""Whisper's log-mel spectrogram.

The sums and the logarithm are in `_native/mel.h`, because a matrix product and NumPy's `log10` give other last bits on
other CPUs. Frames that hold only padding are not computed.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from dataservice import arguments
from dataservice._native import mel as kernel
from dataservice.audio.decoding import MAX_RATE, MIN_RATE
from dataservice.audio.track import MAX_SAMPLES, Samples
from dataservice.errors import InvalidArgument

_LOG_OF_SILENCE = -10.0
_KEPT_DECADES = 8.0
_FRAMES_AT_ONCE = 64
"""Few enough to stay in the CPU's cache."""

# Slaney's mel scale is linear up to 1 kHz, and logarithmic above.
_LINEAR_HERTZ = 1000.0
_LINEAR_MELS = 15.0
_MELS_PER_LOG = 27.0 / math.log(6.4)


class _Filters(NamedTuple):
    weights: NDArray[np.float64]
    """Of (mels, frequencies)."""
    spans: NDArray[np.int64]
    """For each mel, the start and stop of the weights that are not 0."""


def log_mel(
    samples: ArrayLike,
    *,
    mels: int = 80,
    seconds: float | None = 30.0,
    rate: int = 16_000,
    window: int = 400,
    hop: int = 160,
) -> Samples:
    """Computes the log-mel spectrogram that a Whisper model takes as its input.

    The result matches the "input_features" of Hugging Face's `WhisperFeatureExtractor` to within 1e-4. That extractor
    cuts a longer recording at 30 seconds, so its transcript has words that the model never hears. This function raises
    instead. Filter such recordings out, or cut them with `audio.decode(data, seconds=30)`.

    Examples:
        >>> samples = audio.decode("talk.flac", rate=16_000)  # 3 seconds
        >>> audio.log_mel(samples).shape
        (80, 3000)
        >>> audio.log_mel(samples, mels=128, seconds=None).shape
        (128, 300)

    Args:
        samples: One channel of floats, at `rate`.
        mels: The number of bands. Whisper large-v3 has 128.
        seconds: The length to pad to with silence. With None there is no padding, and any length is allowed.
        rate: The sample rate of `samples`, which are not resampled. The bands reach up to half of it.
        window: The number of samples in a frame.
        hop: The number of samples from one frame to the next.

    Returns:
        A float32 array of (mels, frames), with one frame for each `hop` samples.

    Raises:
        InvalidArgument: The samples last longer than `seconds`, are not finite, or have several channels.
        TypeError: The samples are not floats.
    """
    mels = arguments.integer("mels", mels, 1, 1024)
    rate = arguments.integer("rate", rate, MIN_RATE, MAX_RATE)
    window = arguments.integer("window", window, 2, 1 << 14)
    hop = arguments.integer("hop", hop, 1, 1 << 14)
    sound = _checked_samples(samples)
    length = _padded_length(len(sound), arguments.seconds("seconds", seconds), rate)
    if length < max(hop, window // 2 + 1):
        raise InvalidArgument(f"{length} samples are too few for one frame. Pad them, as with seconds=1")
    if mels * (length // hop) > MAX_SAMPLES:
        raise InvalidArgument(f"the result would have more than {MAX_SAMPLES:,} values. Pass the samples in parts")

    frames = _frames_with_sound(sound, length, window, hop)
    taper = _hann_window(window)
    filters = _filters(mels, rate, window)
    features = np.empty((mels, length // hop), np.float32)
    peak = _LOG_OF_SILENCE
    for first in range(0, len(frames), _FRAMES_AT_ONCE):
        spectra = np.fft.rfft(frames[first : first + _FRAMES_AT_ONCE] * taper)
        parts = np.ascontiguousarray(spectra).view(np.float64)
        peak = max(peak, kernel.log_bands(parts, filters.weights, filters.spans, features, first))

    floor = np.float32(max(peak - _KEPT_DECADES, _LOG_OF_SILENCE))
    computed = features[:, : len(frames)]
    np.maximum(computed, floor, out=computed)
    computed += np.float32(4)
    computed /= np.float32(4)
    features[:, len(frames) :] = (floor + np.float32(4)) / np.float32(4)
    return features


def _checked_samples(samples: ArrayLike) -> Samples:
    sound = np.asarray(samples)
    if sound.dtype.kind != "f":
        raise TypeError(f"samples must be floats from -1 to 1, as audio.decode gives them, not {sound.dtype}")
    if sound.ndim != 1:
        raise InvalidArgument(f"samples must be one channel of one recording, but their shape is {sound.shape}")
    sound = sound.astype(np.float32, copy=False)
    if not np.isfinite(sound).all():
        raise InvalidArgument("samples must be finite, but some are NaN or infinite")
    return sound


def _padded_length(count: int, seconds: float | None, rate: int) -> int:
    if seconds is None:
        return count
    length = round(seconds * rate)
    if count > length:
        raise InvalidArgument(
            f"the samples last {count / rate:.2f} s at {rate:,} Hz, which is more than seconds={seconds:g}. To cut "
            f"them, write audio.decode(data, rate={rate}, seconds={seconds:g}). To keep them all, pass seconds=None"
        )
    return length


def _frames_with_sound(sound: Samples, length: int, window: int, hop: int) -> NDArray[np.float64]:
    """The frames up to the last that holds any of `sound`. Each is centred on its time, with the ends mirrored."""
    half = window // 2
    kept = min(length, len(sound) + window + half)
    padded = np.zeros(half + kept + half)
    padded[half : half + len(sound)] = sound
    padded[:half] = padded[2 * half : half : -1]
    end = half + kept
    padded[end:] = padded[end - 1 - half : end - 1][::-1]
    return sliding_window_view(padded, window)[::hop][: length // hop]


def _rounded(values: ArrayLike) -> NDArray[np.float64]:
    """Drops the last bits, in which the `cos`, `exp` and `log` of two machines may differ."""
    return np.asarray(values, np.float32).astype(np.float64)


@functools.lru_cache(8)
def _hann_window(window: int) -> NDArray[np.float64]:
    return _rounded([math.sin(math.pi * sample / window) ** 2 for sample in range(window)])


def _to_mels(hertz: float) -> float:
    if hertz < _LINEAR_HERTZ:
        return hertz * _LINEAR_MELS / _LINEAR_HERTZ
    return _LINEAR_MELS + math.log(hertz / _LINEAR_HERTZ) * _MELS_PER_LOG


def _to_hertz(mels: float) -> float:
    if mels < _LINEAR_MELS:
        return mels * _LINEAR_HERTZ / _LINEAR_MELS
    return _LINEAR_HERTZ * math.exp((mels - _LINEAR_MELS) / _MELS_PER_LOG)


@functools.lru_cache(8)
def _filters(mels: int, rate: int, window: int) -> _Filters:
    """Triangles of equal area, evenly spaced on the mel scale."""
    top = _to_mels(rate / 2)
    corners = _rounded([_to_hertz(top * corner / (mels + 1)) for corner in range(mels + 2)])[:, None]
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    frequencies = np.arange(window // 2 + 1) * rate / window
    rising = (frequencies - low) / (middle - low)
    falling = (high - frequencies) / (high - middle)
    weights = np.maximum(0, np.minimum(rising, falling)) * 2 / (high - low)
    is_used = weights > 0
    starts = is_used.argmax(axis=1)
    return _Filters(weights, np.stack([starts, starts + is_used.sum(axis=1)], axis=1).astype(np.int64))
