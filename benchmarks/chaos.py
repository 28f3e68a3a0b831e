"""Does seeded faults to real processes and their connections, and compares every batch with the inline run.

    python benchmarks/chaos.py [--faults 1000] [--seed 0]

A fault's stall is the longest wait for one batch, from the fault until well past what had been prefetched. Exits with
status 1 on any difference or error. Needs psutil.
"""

import argparse
import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import dataservice as ds

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.faults import FaultyCluster

EPOCHS = 2
BUDGET = 400_000
BATCHES_AFTER = 80  # over twice what the budget holds
STRIKE_SECONDS = 25
PROCESS_FAULTS = {
    "kill_executor": 3,
    "kill_worker": 4,
    "kill_every_worker": 1,
    "kill_dispatcher": 2,
    "freeze_worker": 1,
    "freeze_dispatcher": 0.5,
    "drain_worker": 2,
}
WIRE_FAULTS = {"cut": 4, "stall": 1, "flip": 5}


def sample(index, rng):
    return rng.random(200) + index + random.random()


def records(shard):
    return (1000 * shard + int(n) for n in np.random.permutation(40 + 97 * shard % 500))


def indexed():
    return ds.Dataset.range(6000).shuffle().random_map(sample).batch(8)


def filtered():
    return ds.Dataset.range(8000).shuffle().random_map(sample).filter(lambda _: random.random() < 0.8).batch(8)


def streamed():
    stream = ds.Dataset.from_shards(range(24), records).filter(lambda x: x % 7).shuffle(100)
    other = ds.Dataset.range(500).shuffle().filter(lambda x: x % 3).repeat(3)
    return ds.Dataset.mix({"stream": stream, "other": other}, [3, 1], stop="all").random_map(sample).batch(8)


def digest(batch):
    return hashlib.sha256(batch).digest()


@functools.cache
def inline(build, epoch):
    return [digest(batch) for batch in build().with_options(epoch=epoch)]


def compared(loaders, build):
    """Whether each batch equals the inline run's, without end. Several loaders are ranks, which take turns."""
    for epoch in itertools.cycle(range(EPOCHS)):
        for loader in loaders:
            loader.set_epoch(epoch)
        rounds = itertools.zip_longest(*loaders)
        found = (digest(batch) for batches in rounds for batch in batches if batch is not None)
        yield from itertools.starmap(bytes.__eq__, itertools.zip_longest(found, inline(build, epoch), fillvalue=b""))


def suffer(cluster, batches, rng, transport):
    """One fault. Returns its name, the stall and the number of differences, or no name if it never struck."""
    (name,) = rng.choices(*zip(*(PROCESS_FAULTS | WIRE_FAULTS).items(), strict=True))
    if name in WIRE_FAULTS:
        port = "control" if transport == "shm" or rng.random() < 0.3 else transport
        struck = cluster.on_wire(name, rng, port)
        name = f"{name} ({'control' if port == 'control' else 'elements'})"
    else:
        struck = getattr(cluster, name)(rng) or (lambda: True)
    stall, differences, left, began = 0.0, 0, BATCHES_AFTER, time.perf_counter()
    while left:
        asked = time.perf_counter()
        differences += not next(batches)
        stall = max(stall, time.perf_counter() - asked)
        left -= struck()
        if left == BATCHES_AFTER and asked - began > STRIKE_SECONDS:
            return None, stall, differences
    return name, stall, differences


def campaign(rng, faults, build, transport, ranks, journal, stalls, log):
    differences = 0
    options = {"transport": transport, "prefetch_bytes": BUDGET, "timeout": 60}
    with FaultyCluster(journal=journal, log=log) as cluster, contextlib.ExitStack() as stack:
        share = [
            {"job_name": "j", "num_consumers": ranks, "consumer_index": r, "remainder": "uneven"} for r in range(ranks)
        ]
        loaders = [
            stack.enter_context(build().distribute(cluster.address, **options, **own))
            for own in (share if ranks > 1 else [{}])
        ]
        batches = compared(loaders, build)
        while faults:
            differences += BATCHES_AFTER - sum(itertools.islice(batches, BATCHES_AFTER))
            name, stall, found = suffer(cluster, batches, rng, transport)
            logging.info("%s: %.2f s", name, stall)
            differences += found
            if name is not None:
                stalls[name][build.__name__].append(stall)
                faults -= 1
            cluster.mend()
    return differences


def run(faults, seed, campaigns=18, log=subprocess.DEVNULL):
    """Returns the number of differences, and the stalls by fault and pipeline."""
    rng, stalls = random.Random(seed), collections.defaultdict(lambda: collections.defaultdict(list))
    differences = 0
    for number in range(campaigns):
        build, transport = (indexed, filtered, streamed)[number % 3], ("tcp", "grpc", "shm")[(number + number // 3) % 3]
        ranks, journal = 1 + 2 * (number // 3 % 3 == 2 or number == 1), number % 2 == 1
        count = faults // campaigns + (number < faults % campaigns)
        print(f"{count} faults: {build.__name__}, {transport}, {ranks} ranks, journal={journal}", file=sys.stderr)
        differences += campaign(rng, count, build, transport, ranks, journal, stalls, log)
    return differences, stalls


def table(stalls):
    names = [build.__name__ for build in (indexed, filtered, streamed)]
    yield f"| Fault | Count | {' | '.join(names)} | Longest |\n|---|--:|--:|--:|--:|--:|"
    for fault, by_pipeline in sorted(stalls.items()):
        every = list(itertools.chain.from_iterable(by_pipeline.values()))
        medians = (f"{statistics.median(by_pipeline[name]):.2f}" if name in by_pipeline else "" for name in names)
        yield f"| {fault.replace('_', ' ')} | {len(every)} | {' | '.join(medians)} | {max(every):.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--campaigns", type=int, default=18, help="each has its own cluster, pipeline and transport")
    parser.add_argument("--verbose", action="store_true", help="show each fault, and the servers' logs")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO if arguments.verbose else logging.ERROR, format="%(asctime)s %(message)s")
    different, measured = run(
        arguments.faults, arguments.seed, arguments.campaigns, None if arguments.verbose else subprocess.DEVNULL
    )
    print("The median stall for each pipeline, in seconds", *table(measured), sep="\n")
    print(f"{arguments.faults:,} faults, {different} differences")
    sys.exit(bool(different))
