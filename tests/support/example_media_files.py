"""Writers of the images, videos and sounds that examples read, by file name. Each takes the path."""

import numpy as np
import pytest


def write_photo(path):
    """A gradient of 500 by 375 pixels."""
    pillow = pytest.importorskip("PIL.Image")
    pillow.linear_gradient("L").resize((500, 375)).convert("RGB").save(path)


def write_image_folder(path):
    """Two classes of two photos each."""
    for label in ("cat", "dog"):
        (path / label).mkdir(parents=True)
        for number in range(2):
            write_photo(path / label / f"{number}.jpg")


def write_sound(path):
    """Three seconds of a tone, in stereo at 44.1 kHz."""
    pytest.importorskip("soxr")
    soundfile = pytest.importorskip("soundfile")
    tone = 0.1 * np.sin(np.arange(3 * 44_100) / 16)
    soundfile.write(path, np.stack([tone, tone], axis=1), 44_100)


def write_video(path):
    """Four seconds of 96 by 64 pixels, at 25 frames a second."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, width=96, height=64)
        for number in range(100):
            frame = av.VideoFrame.from_ndarray(np.full((64, 96, 3), 2 * number, np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


WRITERS = {"cat.jpg": write_photo, "pets": write_image_folder, "talk.flac": write_sound, "walk.mp4": write_video}
