"""The CPU that several trainers cost on a JPEG pipeline, beside one: python benchmarks/sharing.py [--trainers 4]

Each trainer is a process that reads every batch of the same epochs, with no coordination among them. The CPU time is
that of the servers, the executors and the trainers, from the first batch asked for to the last. Needs Pillow,
scikit-image for its photographs, and psutil.
"""

import argparse
import io
import multiprocessing
import statistics
import time

import numpy as np
import psutil
from PIL import Image

import dataservice as ds

LENGTH, BATCH, FILES = 2048, 64, 256


def photographs():
    from skimage import data

    photos, files = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()], []
    for number in range(FILES):
        file = io.BytesIO()
        photo = Image.fromarray(photos[number % 4][number // 4 :, number // 4 :])
        photo.resize((500, 375), Image.BICUBIC).save(file, "JPEG", quality=92)
        files.append(file.getvalue())
    return files


def pipeline(files):
    def decode(index):
        left, top = index % 150, index % 50
        image = Image.open(io.BytesIO(files[index % FILES]))
        image = image.resize((224, 224), Image.BILINEAR, (left, top, left + 320, top + 320))
        return {"id": index, "x": np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(255)}

    return ds.Dataset.range(LENGTH).shuffle().map(decode).batch(BATCH)


def train(address, dataset_id, options, epochs, barrier):
    with ds.from_dataset_id(address, dataset_id, **options) as loader:
        for count in (1, epochs):  # one epoch to warm up
            barrier.wait()
            for _ in range(count):
                for batch in loader:
                    batch["x"].reshape(-1)[::1024].sum()  # a value from each page
            barrier.wait()
        barrier.wait()


def cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def cost(address, dataset_id, shares, epochs):
    """CPU seconds and wall seconds."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(len(shares) + 1, timeout=600)
    trainers = [context.Process(target=train, args=(address, dataset_id, own, epochs, barrier)) for own in shares]
    for trainer in trainers:
        trainer.start()
    barrier.wait()
    barrier.wait()
    before, began = cpu_seconds(), time.perf_counter()
    barrier.wait()
    barrier.wait()
    used = cpu_seconds() - before, time.perf_counter() - began
    barrier.wait()
    for trainer in trainers:
        trainer.join()
    return used


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainers", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    count = options.trainers
    setups = {
        "1 trainer": [{}],
        f"{count} trainers, each reading everything": [{}] * count,
        f"{count} ranks in round robin": [
            {"job_name": "ranks", "num_consumers": count, "consumer_index": rank} for rank in range(count)
        ],
    }
    costs = {name: [] for name in setups}
    with ds.LocalCluster() as cluster:
        dataset_id = ds.register_dataset(cluster, pipeline(photographs()))
        for _ in range(options.rounds):
            for name, shares in setups.items():
                costs[name].append(cost(cluster.address, dataset_id, shares, options.epochs))
    for name, rounds in costs.items():
        cpu, wall = map(statistics.median, zip(*rounds, strict=True))
        ratios = [own[0] / one[0] for own, one in zip(rounds, costs["1 trainer"], strict=True)]
        listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{name}: {cpu:.1f} CPU s, {wall:.1f} s, {statistics.median(ratios):.2f} times one's CPU ({listed})")


if __name__ == "__main__":
    main()
