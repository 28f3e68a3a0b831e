"""Times ImageNet's training recipe on real photographs, through dataservice and its peers.

    python benchmarks/photographs.py FOLDER [--loaders dataservice,dali] [--rounds 3] [--seconds 3]

FOLDER has a folder of JPEG files for each class. Every loader reads the files in a shuffled order, takes a random
resized crop to 224 x 224, flips half of the crops, and gives uint8 batches of 64. Each gets one worker for each core.
Each measurement runs in a new process, and the loaders take turns. The peers need torch, opencv-python-headless,
nvidia-dali-cuda130 and ffcv, but no GPU. FFCV builds against Debian's libopencv-dev and libturbojpeg0-dev.

FFCV reads only its own format, so the photographs are first written into it, at full size and as JPEG of its default
quality. That is not timed.
"""

import argparse
import io
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dataservice as ds
from dataservice import image

CORES = len(os.sched_getaffinity(0))
BATCH_SIZE = 64
SIDE = 224
PASSES = 200  # more than any loader gets through, so that none starts a new epoch while it is timed
WARM_UP_SECONDS = 1.0

CROP = image.RandomResizedCrop(SIDE)
"""The peers that decode in Python draw their boxes from this too."""


def crop_with_pillow(data, rng):
    """What torchvision's transforms do with a Pillow image."""
    from PIL import Image

    photo = Image.open(io.BytesIO(data)).convert("RGB")
    top, left, height, width = CROP.draw(rng, photo.height, photo.width)
    photo = photo.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.array(photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else photo)


def crop_with_opencv(data, rng):
    """OpenCV's resize does not antialias, so it does less work than the others."""
    import cv2

    cv2.setNumThreads(0)
    photo = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    top, left, height, width = CROP.draw(rng, *photo.shape[:2])
    photo = cv2.resize(photo[top : top + height, left : left + width], (SIDE, SIDE))
    return cv2.flip(photo, 1) if rng.random() < 0.5 else photo


class Photographs:
    def __init__(self, paths, crop):
        self.paths = paths
        self.crop = crop
        self.rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng()  # in each worker
        return self.crop(Path(self.paths[index]).read_bytes(), self.rng)


def paths_in(folder):
    return sorted(str(path) for path in Path(folder).glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))


def data_loader(folder, crop):
    import torch

    paths = paths_in(folder)
    order = itertools.chain.from_iterable(random.sample(range(len(paths)), len(paths)) for _ in range(PASSES))
    return torch.utils.data.DataLoader(Photographs(paths, crop), BATCH_SIZE, sampler=order, num_workers=CORES)


def dali(folder):
    from nvidia.dali import Pipeline, fn, types

    with Pipeline(BATCH_SIZE, num_threads=CORES, device_id=None) as pipeline:
        files, _ = fn.readers.file(files=paths_in(folder), shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(files, random_area=CROP.scale, random_aspect_ratio=CROP.ratio)
        resized = fn.resize(crops, size=(SIDE, SIDE), interp_type=types.INTERP_LINEAR, antialias=True)
        pipeline.set_outputs(fn.flip(resized, horizontal=fn.random.coin_flip()))
    pipeline.build()
    while True:
        yield pipeline.run()[0].as_tensor()


def write_ffcv_file(paths, target):
    from ffcv.fields import RGBImageField
    from ffcv.writer import DatasetWriter

    writer = DatasetWriter(target, {"image": RGBImageField(write_mode="jpg")}, num_workers=CORES)
    writer.from_indexed_dataset(DecodedPhotographs(paths))


class DecodedPhotographs(list):
    """Holds paths, and gives samples."""

    def __getitem__(self, index):
        return (image.decode(super().__getitem__(index)),)


def ffcv(path):
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.reader import Reader
    from ffcv.transforms import RandomHorizontalFlip

    pipelines = {"image": [RandomResizedCropRGBImageDecoder((SIDE, SIDE)), RandomHorizontalFlip()]}
    indices = np.tile(np.arange(int(Reader(path).num_samples)), PASSES)
    loader = Loader(path, BATCH_SIZE, CORES, order=OrderOption.RANDOM, indices=indices, pipelines=pipelines)
    return (pixels for (pixels,) in loader)


def dataservice(folder, crop):
    photos = ds.Dataset.from_image_folder(folder, decode=False).shuffle().repeat(PASSES)
    return photos.random_map(lambda photo, rng: crop(photo[0], rng)).batch(BATCH_SIZE).distribute()


RECIPE = image.Compose([CROP, image.RandomHorizontalFlip()])

LOADERS = {
    "dataservice": lambda folder: dataservice(folder, RECIPE),
    "dataloader-image": lambda folder: data_loader(folder, RECIPE),
    "dali": dali,
    "ffcv": ffcv,
    "dataloader-opencv": lambda folder: data_loader(folder, crop_with_opencv),
    "dataloader-pillow": lambda folder: data_loader(folder, crop_with_pillow),
}


def read_for(batches, seconds):
    """Returns the images a second. Workers finish their batches together, so it reads one from each at a time."""
    began = time.perf_counter()
    images = 0
    while time.perf_counter() - began < seconds:
        for _ in range(CORES):
            pixels = np.asarray(next(batches))
            assert pixels.shape == (BATCH_SIZE, SIDE, SIDE, 3)
            assert pixels.dtype == np.uint8
            assert pixels[:, ::64, ::64].any()
            images += BATCH_SIZE
    return images / (time.perf_counter() - began)


def measure_here(loader, folder, seconds):
    batches = iter(LOADERS[loader](folder))
    next(batches)
    read_for(batches, WARM_UP_SECONDS)
    return read_for(batches, seconds)


def measure_in_new_process(loader, source, seconds):
    command = [sys.executable, __file__, source, "--only", loader, "--seconds", str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 90)
    if done.returncode:
        sys.exit(f"{loader} failed. Leave it out with --loaders, or see:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--loaders", default=",".join(LOADERS), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0, help="of each measurement")
    parser.add_argument("--only", choices=LOADERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(measure_here(options.only, options.folder, options.seconds))
        return
    paths = paths_in(options.folder)
    if not paths:
        parser.error(f"{options.folder} has no folders with JPEG files")
    kilobytes = statistics.mean(len(Path(path).read_bytes()) for path in paths) / 1000  # also fills the page cache
    print(f"{len(paths):,} photographs of {kilobytes:,.0f} KB on average, on {CORES} cores", flush=True)
    rates = {loader: [] for loader in options.loaders.split(",")}
    with tempfile.TemporaryDirectory() as scratch:
        ffcv_file = os.path.join(scratch, "photographs.beton")
        if "ffcv" in rates:
            write_ffcv_file(paths, ffcv_file)
        for _ in range(options.rounds):
            for loader, measured in rates.items():
                source = ffcv_file if loader == "ffcv" else options.folder
                measured.append(measure_in_new_process(loader, source, options.seconds))
    for loader, measured in rates.items():
        print(
            f"{loader:18}{statistics.median(measured):7,.0f} images/s  ({min(measured):,.0f} to {max(measured):,.0f})"
        )


if __name__ == "__main__":
    main()
