"""Feeds a GPU, beside PyTorch's DataLoader with `pin_memory`: python benchmarks/gpu.py [--seconds 8]

Two loops read batches of 224 by 224 pixels. One trains a ResNet-50 on decoded JPEGs. The other only copies ready
float32 batches to the GPU. The GPU's idle share comes from CUDA events around each step: it is the part of the time
that lies between the end of one step and the start of the next. Needs torch and Pillow. `--device cpu` only shows that
the program runs.
"""

import argparse
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

import dataservice as ds

SIDE = 224
LENGTH = 1 << 20
WARM_UP_STEPS = 8


class Photos:
    """JPEGs of 500 by 375 pixels, each decoded, cropped at random and resized."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self._files = []
        for _ in range(64):
            coarse = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
            self._files.append(file.getvalue())

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        left, top = np.random.randint(200), np.random.randint(75)
        image = Image.open(io.BytesIO(self._files[index % len(self._files)]))
        crop = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + 300, top + 300))
        return np.array(crop), index % 1000


class Ready:
    def __init__(self) -> None:
        self._pixels = np.ones((3, SIDE, SIDE), np.float32)

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self._pixels, index % 1000


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        parts = [convolution(inputs, width, 1), nn.ReLU(True), convolution(width, width, 3, stride), nn.ReLU(True)]
        self.branch = nn.Sequential(*parts, convolution(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


def resnet_50() -> nn.Module:
    layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def training_step(device: str) -> Callable[[torch.Tensor, torch.Tensor], None]:
    model = resnet_50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def moved(loader: Iterable[Any], device: str) -> Iterator[Any]:
    return ([part.to(device, non_blocking=True) for part in batch] for batch in loader)


def contenders(dataset: Any, options: argparse.Namespace) -> dict[str, Callable[[], Iterable[Any]]]:
    common = {"batch_size": options.batch_size, "shuffle": True, "num_workers": options.workers}
    device = options.device
    return {
        "PyTorch, pin_memory": lambda: moved(torch.utils.data.DataLoader(dataset, pin_memory=True, **common), device),
        "ds.DataLoader, pin_memory": lambda: moved(ds.DataLoader(dataset, pin_memory=True, **common), device),
        "ds.DataLoader, device": lambda: ds.DataLoader(dataset, device=device, **common),
    }


def measure(loader: Iterable[Any], step: Callable[..., object], options: argparse.Namespace) -> tuple[float, ...]:
    """Returns the samples a second, the GB a second and the GPU's idle share."""
    on_gpu = options.device == "cuda"
    batches = iter(loader)
    for batch in itertools.islice(batches, WARM_UP_STEPS + 2 * options.workers):
        step(*batch)
    events, samples, size = [], 0, 0

    def mark() -> None:
        if on_gpu:
            events.append(torch.cuda.Event(enable_timing=True))
            events[-1].record()

    torch.get_device_module(options.device).synchronize()
    began = time.perf_counter()
    for images, labels in batches:
        mark()
        step(images, labels)
        mark()
        samples += len(images)
        size += images.nbytes
        if time.perf_counter() - began > options.seconds:
            break
    torch.get_device_module(options.device).synchronize()
    seconds = time.perf_counter() - began
    busy = sum(start.elapsed_time(end) for start, end in zip(events[::2], events[1::2], strict=True)) / 1000
    return samples / seconds, size / seconds / 1e9, 1 - busy / seconds if on_gpu else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=8, help="for each loader, loop and round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=int(ds.DataLoader([0]).num_workers))
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    name = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU"
    print(f"{name}, torch {torch.__version__}, {options.workers} workers, batches of {options.batch_size}")
    print("| Loop | Loader | Samples a second | GB/s | GPU idle |\n|---|---|--:|--:|--:|")
    loops = {"ResNet-50": (Photos(), training_step(options.device)), "Copy only": (Ready(), lambda *_: None)}
    for loop, (dataset, step) in loops.items():
        makers = contenders(dataset, options)
        rounds = [[measure(make(), step, options) for make in makers.values()] for _ in range(options.rounds)]
        for loader, results in zip(makers, zip(*rounds, strict=True), strict=True):
            samples, rate, idle = map(statistics.median, zip(*results, strict=True))
            shown = f"{idle:.1%}" if loop == "ResNet-50" and options.device == "cuda" else ""
            print(f"| {loop} | {loader} | {samples:,.0f} | {rate:.2f} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
