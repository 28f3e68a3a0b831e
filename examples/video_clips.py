"""Trains a small 3D convolutional network to tell the class of a video clip.

    python examples/video_clips.py [FOLDER]

FOLDER has a folder of videos for each class, as UCF101 and Kinetics have. Without it, the program first writes videos
in which a pattern moves up, down, left or right. No single frame tells those apart.
Needs torch and the extra `video`.
"""

import argparse
import tempfile
from pathlib import Path

import av
import numpy as np
import torch
from torch import nn

import dataservice as ds
from dataservice import image

FRAMES = 4
STRIDE = 2
SIDE = 32
DIRECTIONS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def write_videos(folder):
    rng = np.random.default_rng(0)
    for name, direction in DIRECTIONS.items():
        (folder / name).mkdir()
        for number in range(10):
            pattern = rng.integers(256, size=(6, 8, 3), dtype=np.uint8).repeat(8, axis=0).repeat(8, axis=1)
            with av.open(folder / name / f"{number}.mp4", "w") as container:
                stream = container.add_stream("libx264", 25, width=64, height=48, options={"g": "16"})
                for time in range(48):
                    moved = np.roll(pattern, np.multiply(direction, time), axis=(0, 1))
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(moved)))
                container.mux(stream.encode())


def batches_of(videos, classes, transform):
    def prepare(clip, rng):
        frames = transform.apply_to_clip(clip["frames"], rng)  # one crop for all of the clip's frames
        return frames, classes.index(Path(clip["path"]).parent.name)

    clips = ds.Dataset.from_video_clips(videos, FRAMES, stride=STRIDE).shuffle()
    return clips.random_map(prepare).batch(16).distribute(framework="torch")


def as_input(frames):
    """From uint8 (batch, frames, height, width, 3) to floats of (batch, 3, frames, height, width)."""
    return frames.permute(0, 4, 1, 2, 3) / 127.5 - 1


def train(folder, epochs):
    videos = sorted(folder.glob("*/*"))
    classes = sorted({path.parent.name for path in videos})
    # The clips of one video resemble each other, so whole videos are held out.
    held_out = videos[::5]
    kept = sorted(set(videos) - set(held_out))
    training = batches_of(kept, classes, image.Compose([image.RandomResizedCrop(SIDE, scale=(0.5, 1))]))
    testing = batches_of(held_out, classes, image.Compose([image.Resize(SIDE), image.CenterCrop(SIDE)]))

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(3, 16, (2, 5, 5), stride=(1, 2, 2)),
        nn.BatchNorm3d(16),
        nn.ReLU(),
        nn.Conv3d(16, 32, (2, 3, 3), stride=(1, 2, 2)),
        nn.BatchNorm3d(32),
        nn.ReLU(),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(32, len(classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with training, testing:
        for epoch in range(epochs):
            model.train()
            for frames, labels in training:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(as_input(frames)), labels).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                right = torch.cat([model(as_input(frames)).argmax(1) == labels for frames, labels in testing])
            print(f"epoch {epoch + 1}: test accuracy {right.float().mean():.1%} on {len(right)} clips")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder is None:
            write_videos(Path(scratch))
        train(options.folder or Path(scratch), options.epochs)
