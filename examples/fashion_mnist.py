"""Trains a PyTorch model on Fashion-MNIST (Zalando Research), from batches that worker processes make.

apt-get install dataset-fashion-mnist && pip install torch
python examples/fashion_mnist.py                            # starts workers on this machine

python -m dataservice.dispatcher &
python -m dataservice.worker &
python examples/fashion_mnist.py --service localhost:5050   # the same batches, so the same model
"""

import argparse
import gzip
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dataservice as ds


def load(folder: Path, part: str) -> ds.Dataset:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8).astype(np.int64)
    return ds.Dataset.from_arrays((images, labels))


def flip(sample: tuple, rng: np.random.Generator) -> tuple:
    image, label = sample
    return (image[:, ::-1] if rng.random() < 0.1 else image), label


def scale(sample: tuple) -> tuple:
    image, label = sample
    return image[None].astype(np.float32) / 127.5 - 1, label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--service", metavar="HOST:PORT", help="a dispatcher; by default workers start here")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    if not (options.data / "train-images-idx3-ubyte.gz").exists():
        sys.exit(f"Fashion-MNIST is not in {options.data}. Install it: apt-get install dataset-fashion-mnist")

    train = load(options.data, "train").shuffle().random_map(flip).map(scale).batch(128)
    train = train.distribute(options.service, framework="torch")
    test = load(options.data, "t10k").map(scale).batch(1000).distribute(options.service, framework="torch")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Conv2d(1, 16, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(2304, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=options.epochs * len(train))
    for epoch in range(options.epochs):
        began = time.perf_counter()
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            right = torch.cat([model(images.to(device)).argmax(1).cpu() == labels for images, labels in test])
        print(
            f"epoch {epoch + 1} on {device}, {time.perf_counter() - began:.1f} s: accuracy {right.float().mean():.2%}"
        )


if __name__ == "__main__":
    main()
