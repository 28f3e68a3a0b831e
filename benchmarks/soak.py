"""Runs every kind of reader for a long time, with faults, and watches memory, descriptors and threads.

    python benchmarks/soak.py [--minutes 30]

The dispatcher, two workers and this client live throughout. A third worker is killed or drained
every few seconds, connections are cut and damaged, and jobs come and go. It compares the medians of the second
and the last sixth of the run, and exits with status 1 if anything has grown. Needs psutil.
"""

import argparse
import array
import collections
import contextlib
import itertools
import logging
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import dataservice as ds

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.faults import FaultyCluster
from support.processes import shared_bytes

STEP_SECONDS = 0.04
FAULT_SECONDS = 6
SAMPLE_SECONDS = 2
MEASURES = {"private MB": 4, "shared MB": 8, "descriptors": 4, "threads": 4}
"""With the growth that still counts as flat."""


def sample(index, rng):
    return rng.random(100) + index


def endless():
    stream = ds.Dataset.from_shards(range(500), lambda n: range(n % 90)).filter(lambda x: x % 7).shuffle(200)
    other = ds.Dataset.range(300).shuffle().filter(lambda x: x % 3)
    return ds.Dataset.mix({"a": stream.repeat(), "b": other.repeat()}, [3, 1]).random_map(sample).batch(16)


def epochs(size):
    return ds.Dataset.range(size).shuffle().filter(lambda x: x % 5).random_map(sample).batch(16)


def for_ever(loader):
    while True:
        yield from loader


def short_jobs(address, options, rng):
    """Each is resumed from the one before, and left in mid-epoch."""
    state = None
    while True:
        with epochs(100_000).distribute(address, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            yield from itertools.islice(loader, rng.randrange(20, 60))
            state = loader.state_dict()


def readers(stack, address, rng):
    options = {"prefetch_bytes": 1_000_000, "timeout": 120}

    def reader(dataset, **own):
        return stack.enter_context(dataset.distribute(address, **options, **own))

    dataset_id, saving = ds.register_dataset(address, epochs(4000)), reader(endless(), transport="tcp")
    loaders = [
        *(reader(endless(), job_name="ranks", num_consumers=2, consumer_index=r) for r in range(2)),
        *(reader(epochs(2000), job_name="claims", transport="grpc") for _ in range(2)),
        *(stack.enter_context(ds.from_dataset_id(address, dataset_id, **options)) for _ in range(2)),
        reader(ds.Dataset.range(800).shuffle().random_map(sample).batch(16)),
    ]
    jobs = stack.enter_context(contextlib.closing(short_jobs(address, options, rng)))
    return [(saving.state_dict() for _ in saving), jobs, *map(for_ever, loaders)]


def do_a_fault(cluster, rng):
    cluster.mend()
    victim, fault = cluster.workers[2], rng.choice(["kill", "drain", "executor", "cut", "flip"])
    if fault == "kill":
        victim.stop()
    elif fault == "drain":
        victim.process.terminate()
    elif fault == "executor":
        for executor in victim.process.children():
            executor.kill()
    else:
        cluster.on_wire(fault, rng, rng.choice(["control", "tcp", "grpc"]))


def measure(cluster):
    processes = {"client": psutil.Process(), "dispatcher": cluster.dispatcher.process}
    for number, worker in enumerate(cluster.workers[:2], 1):
        processes[f"worker {number}"] = worker.process
        processes |= {f"executor {number}": child for child in worker.process.children()}
    for name, process in processes.items():
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            memory = process.memory_info()
            private, shared = (memory.rss - memory.shared) / 1e6, shared_bytes(process.pid) / 1e6
            yield name, process.pid, (private, shared, process.num_fds(), process.num_threads())


def soak(seconds):
    rng, samples, lives = (
        random.Random(0),
        collections.defaultdict(lambda: array.array("f")),
        collections.defaultdict(set),
    )
    steps = faults = 0
    with FaultyCluster(journal=True, timeout=10, log=subprocess.DEVNULL) as cluster, contextlib.ExitStack() as stack:
        running, began = readers(stack, cluster.address, rng), time.monotonic()
        while (now := time.monotonic() - began) < seconds:
            steps += len(list(map(next, running)))
            if now > faults * FAULT_SECONDS:
                do_a_fault(cluster, rng)
                faults += 1
            if now > len(samples["client"]) / (1 + len(MEASURES)) * SAMPLE_SECONDS:
                for name, pid, values in measure(cluster):
                    samples[name].extend((now, *values))
                    lives[name].add(pid)
            time.sleep(STEP_SECONDS)  # the training step
    print(f"{seconds / 60:g} minutes, {steps:,} batches, {faults} faults")
    print(f"| Process | Lives | {' | '.join(MEASURES)} |\n|---|--:|{'--:|' * len(MEASURES)}")
    grown = False
    for name, series in samples.items():
        rows = np.array(series).reshape(-1, 1 + len(MEASURES))
        early, late = (np.median(rows[6 * rows[:, 0] // seconds == sixth, 1:], axis=0) for sixth in (1, 5))
        pairs = list(zip(early, late, strict=True))
        grown |= any(last - first > slack for (first, last), slack in zip(pairs, MEASURES.values(), strict=True))
        print(f"| {name} | {len(lives[name])} | {' | '.join(f'{first:.0f} → {last:.0f}' for first, last in pairs)} |")
    return grown


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    logging.basicConfig(level=logging.ERROR)
    sys.exit("something has grown" if soak(60 * parser.parse_args().minutes) else 0)
