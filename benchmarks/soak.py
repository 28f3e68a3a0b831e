"""Runs every kind of reader for a long time, with faults, and watches memory, descriptors and threads.

    python benchmarks/soak.py [--minutes 30]

The dispatcher, two workers and this client live throughout. A third worker is killed or drained
every few seconds, connections are cut and damaged, and jobs come and go. Needs psutil and glibc.

Each figure is the 10th percentile of a sixth of the run. Short-lived connections and jobs move a low percentile less
than they move the median. The script exits with status 1 if anything has grown from the second sixth to the last.

A loader's history for `replay` grows up to a limit. The script lowers that limit, so that the history is
full before the second sixth.
"""

import argparse
import array
import collections
import contextlib
import ctypes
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
from dataservice.client import history

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.faults import FaultyCluster
from support.processes import shared_bytes

STEP_SECONDS = 0.04
FAULT_SECONDS = 6
SAMPLE_SECONDS = 2
MEASURES = {"private MB": 4, "shared MB": 8, "descriptors": 4, "threads": 4}
"""With the growth that still counts as flat."""
CHILDREN_MEASURES = MEASURES | {"private MB": 12}
"""The allowed growth of all child processes of one worker. A new executor grows by up to 11 MB as it uses gRPC."""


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
        for process in victim.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if not process.children():
                    process.kill()
    else:
        cluster.on_wire(fault, rng, rng.choice(["control", "tcp", "grpc"]))


def usage(processes):
    """The sum of each measure over the processes."""
    total = np.zeros(len(MEASURES))
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            memory = process.memory_info()
            private_megabytes = (memory.rss - memory.shared) / 1e6
            total += private_megabytes, shared_bytes(process.pid) / 1e6, process.num_fds(), process.num_threads()
    return total


def measure(cluster):
    ctypes.CDLL(None).malloc_trim(0)  # malloc keeps several megabytes that this process has freed
    yield "client", usage([psutil.Process()])
    yield "dispatcher", usage([cluster.dispatcher.process])
    for number, worker in enumerate(cluster.workers[:2], 1):
        yield f"worker {number}", usage([worker.process])
        yield f"child processes of worker {number}", usage(worker.process.children(recursive=True))


def soak(seconds):
    history._MAX_CURSOR_BYTES = 128 << 10
    history._MAX_LEGS = 16
    rng = random.Random(0)
    samples = collections.defaultdict(lambda: array.array("f"))
    steps = faults = 0
    with FaultyCluster(journal=True, timeout=10, log=subprocess.DEVNULL) as cluster, contextlib.ExitStack() as stack:
        running, began = readers(stack, cluster.address, rng), time.monotonic()
        while (now := time.monotonic() - began) < seconds:
            steps += len(list(map(next, running)))
            if now > faults * FAULT_SECONDS:
                do_a_fault(cluster, rng)
                faults += 1
            if now > len(samples["client"]) / (1 + len(MEASURES)) * SAMPLE_SECONDS:
                for name, values in measure(cluster):
                    samples[name].extend((now, *values))
            time.sleep(STEP_SECONDS)  # the training step
    print(f"{seconds / 60:g} minutes, {steps:,} batches, {faults} faults")
    print(f"| Process | {' | '.join(MEASURES)} |\n|---|{'--:|' * len(MEASURES)}")
    grown = False
    for name, series in samples.items():
        rows = np.array(series).reshape(-1, 1 + len(MEASURES))
        sixths = 6 * rows[:, 0] // seconds
        percentiles = np.array([np.percentile(rows[sixths == n, 1:], 10, axis=0) for n in (1, 3, 5)])
        allowed = CHILDREN_MEASURES if name.startswith("child processes") else MEASURES
        grown |= any(percentiles[-1] - percentiles[0] > list(allowed.values()))
        cells = (" → ".join(f"{value:.0f}" for value in column) for column in percentiles.T)
        print(f"| {name} | {' | '.join(cells)} |")
    return grown


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    logging.basicConfig(level=logging.ERROR)
    sys.exit("something has grown" if soak(60 * parser.parse_args().minutes) else 0)
