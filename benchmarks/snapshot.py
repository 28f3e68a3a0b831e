"""Decodes JPEGs, and compares that with reading their pixels back from a snapshot.

    python benchmarks/snapshot.py [--images 2048] [--executors N] [--folder DIR]

The files are read from the page cache. It needs Pillow, and scikit-learn for its two photographs.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from alternating import from_a_standstill
from PIL import Image

import dataservice as ds

TARGET = 3
FILES, BATCH, REPEATS = 256, 64, 3


def jpegs():
    from sklearn.datasets import load_sample_images

    photos, files = load_sample_images().images, []
    for number in range(FILES):
        corner, file = number // len(photos), io.BytesIO()
        photo = Image.fromarray(photos[number % len(photos)][corner:, corner:])
        photo.resize((500, 375), Image.BICUBIC).save(file, "JPEG", quality=92)
        files.append(file.getvalue())
    return files


class Photos:
    """Decodes a 500x375 photograph, and resizes a crop of it to 224x224."""

    def __init__(self, files, length):
        self.files, self.length = files, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        left, top = index % 150, index % 50
        image = Image.open(io.BytesIO(self.files[index % FILES]))
        image = image.resize((224, 224), Image.BILINEAR, (left, top, left + 320, top + 320))
        return {"id": index, "x": np.asarray(image)}


def normalised(sample):
    pixels = sample["x"].transpose(2, 0, 1).astype(np.float32, order="C")
    pixels *= 1 / 255
    return {"id": sample["id"], "x": pixels}


def rate(dataset, executors, epochs):
    """Images a second, in the best epoch."""
    rates = []
    with dataset.batch(BATCH).distribute(executors=executors) as loader:
        for _ in range(epochs):
            started = time.perf_counter()
            ids = np.concatenate([batch["id"] for batch in from_a_standstill(loader)])
            rates.append(len(ids) / (time.perf_counter() - started))
            assert sorted(ids) == list(range(len(dataset)))
    return max(rates)


def compare(name, pixels, folder, executors):
    computed = rate(pixels, executors, REPEATS)
    stored = pixels.snapshot(folder / "in order")
    filling = {"filling, in order": stored, "filling, shuffled": pixels.snapshot(folder / "shuffled").shuffle()}
    reading = {"stored, in order": stored, "stored, shuffled": stored.shuffle()}
    rates = {"computed": computed} | {case: rate(data, executors, 1) for case, data in filling.items()}
    rates |= {case: rate(data, executors, REPEATS) for case, data in reading.items()}
    size = sum(path.stat().st_size for path in (folder / "in order").rglob("*.split"))
    print(f"{name}: {size / len(pixels) / 1e3:.0f} kB an image on disk, of {pixels[0]['x'].nbytes / 1e3:.0f} kB")
    for case, value in rates.items():
        print(f"  {case:18} {value:8,.0f} images/s  {value / computed:5.2f} x")
    return min(rates[case] for case in reading) / computed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=2048)
    parser.add_argument("--executors", type=int, help="by default one for each core; 0 runs in this process")
    parser.add_argument("--folder", help="where to make the temporary snapshots")
    options = parser.parse_args()
    decoded, gains = ds.Dataset.from_sequence(Photos(jpegs(), options.images)), []
    for name, pixels in {"uint8": decoded, "float32": decoded.map(normalised)}.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            gains.append(compare(name, pixels, Path(folder), options.executors))
    if min(gains) < TARGET:
        raise SystemExit(f"a snapshot read only {min(gains):.2f} times as fast as it was computed, short of {TARGET}")


if __name__ == "__main__":
    main()
