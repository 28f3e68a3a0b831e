"""The CPU time of each augmentation beside torchvision's, on one thread: python benchmarks/augmentations.py FOLDER

FOLDER holds photographs as CLASS/NAME.jpg. It needs torchvision. A single transform gets crops of 224 by 224 pixels:
torchvision's as Pillow images and as tensors, and ours as arrays. A recipe starts from each file's bytes. The three
take turns, and a figure is the median over the rounds.
"""

import argparse
import io
import statistics
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

from dataservice import image

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
BATCH = 32

ON_BYTES = {
    "ColorJitter(0.4, 0.4, 0.4)": lambda T: T.ColorJitter(0.4, 0.4, 0.4),
    "ColorJitter(0.4, 0.4, 0.4, 0.1)": lambda T: T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "RandomGrayscale(1)": lambda T: T.RandomGrayscale(1),
    "GaussianBlur(23)": lambda T: T.GaussianBlur(23),
    "RandAugment()": lambda T: T.RandAugment(),
    "TrivialAugmentWide(bilinear)": lambda T: T.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
    "RandomRotation(30)": lambda T: T.RandomRotation(30),
    "RandomRotation(30, bilinear)": lambda T: T.RandomRotation(30, v2.InterpolationMode.BILINEAR),
    "RandomEqualize(1)": lambda T: T.RandomEqualize(1),
    "RandomSolarize(128, 1)": lambda T: T.RandomSolarize(128, 1),
}
ON_FLOATS = {
    "RandomErasing(1)": lambda T: T.RandomErasing(1),
    "RandomErasing(1, random)": lambda T: T.RandomErasing(1, value="random"),
}
ON_BATCHES = {"MixUp": lambda T: T.MixUp(num_classes=1000), "CutMix": lambda T: T.CutMix(num_classes=1000)}


def to_floats(T):
    if T is image:
        return [T.ToTensor(), T.Normalize(MEAN, STD)]
    return [T.ToImage(), T.ToDtype(torch.float32, scale=True), T.Normalize(MEAN, STD)]


def imagenet(T):
    crop = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    trivial = T.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    return T.Compose([*crop, trivial, *to_floats(T), T.RandomErasing(0.1)])


def simclr(T):
    crop = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    colors = [T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), T.RandomGrayscale(0.2)]
    return T.Compose([*crop, *colors, T.RandomApply([T.GaussianBlur(23)], 0.5), *to_floats(T)])


def open_with_pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def open_as_tensor(data):
    return torchvision.io.decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB")


def report(name, contestants, rounds, images_per_input=1):
    """`contestants` are pairs of a function and its inputs: ours, on Pillow images or None, and on tensors."""
    times = [[] for _ in contestants]
    for _ in range(rounds):
        for contestant, own_times in zip(contestants, times, strict=True):
            if contestant is not None:
                function, inputs = contestant
                started = time.process_time()
                for one in inputs:
                    function(one)
                own_times.append((time.process_time() - started) / len(inputs) / images_per_input)
    cells = [f"{statistics.median(own_times) * 1e6:,.0f}" if own_times else "" for own_times in times]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    files = [path.read_bytes() for path in sorted(arguments.folder.glob("*/*.jpg"))[: arguments.images]]
    arrays = list(map(image.RandomResizedCrop(224), files))
    pillow_images = list(map(Image.fromarray, arrays))
    tensors = [torch.from_numpy(array).permute(2, 0, 1).contiguous() for array in arrays]
    float_arrays = [array / np.float32(255) for array in arrays]
    float_tensors = [tensor / 255 for tensor in tensors]
    batch = (torch.stack(float_tensors[:BATCH]), torch.arange(BATCH))

    print("| Microseconds an image | dataservice | torchvision on Pillow | torchvision on tensors |\n|---|--:|--:|--:|")
    for name, make in ON_BYTES.items():
        report(name, [(make(image), arrays), (make(v2), pillow_images), (make(v2), tensors)], arguments.rounds)
    for name, make in ON_FLOATS.items():
        report(name, [(make(image), float_arrays), None, (make(v2), float_tensors)], arguments.rounds)
    for name, make in ON_BATCHES.items():
        ours = (make(image), [tuple(tensor.numpy() for tensor in batch)] * 4)
        report(name, [ours, None, (make(v2), [batch] * 4)], arguments.rounds, BATCH)
    for name, make in {"ImageNet with TrivialAugmentWide": imagenet, "One view of SimCLR": simclr}.items():
        theirs = [(v2.Compose([opener, make(v2)]), files) for opener in (open_with_pillow, open_as_tensor)]
        report(name, [(make(image), files), *theirs], arguments.rounds)


if __name__ == "__main__":
    main()
