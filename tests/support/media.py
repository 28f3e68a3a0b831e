"""Writes audio and video files with FFmpeg's encoders. Each video frame shows its own number."""

from fractions import Fraction

import av
import numpy as np

HEIGHT = 48
WIDTH = 64
_BITS = 8


def picture(number, height=HEIGHT, width=WIDTH):
    """The top third has a black or white block for each bit of the number. Below it, colours move."""
    rows, columns = np.mgrid[:height, :width]
    waves = [np.sin((columns + 2 * number) / 9 + rows / (7 + 4 * channel) + channel) for channel in range(3)]
    pixels = (128 + 90 * np.stack(waves, axis=-1)).astype(np.uint8)
    pixels[: height // 3] = 255 * (number >> (columns[0] * _BITS // width) & 1)[:, None]
    return pixels


def numbers_of(frames):
    _, height, width, _ = frames.shape
    middles = (2 * np.arange(_BITS) + 1) * width // (2 * _BITS)
    return ((frames[:, height // 6, middles, 1] > 128) @ (1 << np.arange(_BITS))).tolist()


def write_video(
    path, codec="libx264", count=40, *, options=None, times=None, muxer=None, size=(HEIGHT, WIDTH), **fields
):
    """`times` are in 25ths of a second. `fields` are set on the encoder."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, 25, options={"g": "10", **(options or {})})
        stream.height, stream.width = size
        stream.codec_context.thread_count = 1
        for name, value in {"pix_fmt": "yuv420p", **fields}.items():
            setattr(stream.codec_context, name, value)
        for number, time in enumerate(times or range(count)):
            frame = av.VideoFrame.from_ndarray(picture(number, *size))
            frame.pts = time
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def copy_video(source, path, change=lambda packets: packets, prepare=lambda stream: None):
    """Copies packets without encoding them again, as `ffmpeg -c copy` does."""
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        prepare(stream)
        for packet in change([packet for packet in reader.demux(video=0) if packet.size]):
            packet.stream = stream
            writer.mux(packet)
    return path


def sweep(seconds, rate, channels=1):
    """Rising tones, in which a shift of one sample shows. An array of (channels, samples)."""
    times = np.arange(round(seconds * rate)) / rate
    tones = [0.4 * np.sin(2 * np.pi * (200 + 150 * channel + 100 * times) * times) for channel in range(channels)]
    return np.array(tones, np.float32)


def write_audio(path, codec, samples, rate, *, options=None, muxer=None):
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate, layout=layout, options=options)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate = rate
        frame.pts = 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
