"""Does seeded faults to real processes and their connections, and compares every batch with the inline run.

    python benchmarks/chaos.py [--faults 1000] [--seed 0]

The faults are divided among campaigns, each with its own cluster, pipeline and transport. In campaigns 18 to 23,
the ranks are processes that are also stopped and continued, and four of those have elements of 16 MB. The last four
cache, sample and group. A batch is compared by the SHA-256 of all its bytes.

`chaos_machines.py` does the same to a service that ranks on several machines have formed.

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
import multiprocessing
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import dataservice as ds

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.faults import FaultyCluster

EPOCHS = 2
BUDGET = 400_000
BATCHES_AFTER = 80  # over twice what the budget holds
LARGE_BYTES = 16 << 20
LARGE_BATCHES_AFTER = 36  # more than three workers compute ahead
STRIKE_SECONDS = 25
CLIENT_TIMEOUT = 2.0  # where ranks are stopped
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
RANK_FAULTS = {
    "stop_rank": 4,
    "stop_every_rank": 3,
    "stop_every_rank_past_the_timeout": 6,
    "stop_every_rank_and_kill_dispatcher": 4,
    "stop_every_rank_and_drain_worker": 4,
}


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


def slowly(index):
    return np.arange(20) * index


def numbers():
    yield from range(4000)


def sampled():
    """`cache`, `sample` and `window`, which all keep the index."""
    cached = ds.Dataset.range(3000).map(slowly).cache(max_bytes=300_000)  # room for about a third
    drawn = cached.sample(np.arange(3000) % 5, 6000).map(np.sum).random_map(sample)
    return drawn.window(8, shift=6)[10:]


def grouped():
    """`from_generator`, `group_by`, `batch_by_size`, and a `cache` by content."""
    stream = ds.Dataset.from_generator(numbers).map(abs).cache().shuffle(50)
    regrouped = stream.group_by(lambda x: x % 3, 4).unbatch().resplit(200)
    batches = regrouped.batch_by_size(lambda x: 1 + x % 9, 40, window=200, group=3, collate=np.array)
    return batches.random_map(lambda batch, rng: rng.random((len(batch), 200)) + batch[:, None])


def large_sample(index: int) -> np.ndarray:
    """No two samples have a word in common, and no word is zero."""
    words = LARGE_BYTES // 8
    return np.arange(index * words + 1, (index + 1) * words + 1, dtype=np.int64)


def large() -> ds.Dataset:
    """Each frame has an element for each of three ranks, so that they all copy from one slot."""
    return ds.Dataset.range(120).shuffle().map(large_sample).with_options(split_size=3)


PIPELINES = (indexed, filtered, streamed, large, sampled, grouped)


class Campaign(NamedTuple):
    build: Callable[[], ds.Dataset]
    transport: str
    ranks: int
    journal: bool
    in_processes: bool = False
    """Whether each rank is a process, which faults may stop."""
    workers: int = 3
    """With several, a fault of one makes a rank drop what the others are sending, which can hide damage to that."""

    def __str__(self) -> str:
        ranks = f"{self.ranks} ranks in processes" if self.in_processes else f"{self.ranks} ranks"
        return f"{self.build.__name__}, {self.transport}, {ranks}, {self.workers} workers, journal={self.journal}"


def all_campaigns() -> list[Campaign]:
    campaigns = []
    for number in range(18):
        transport = ("tcp", "grpc", "shm")[(number + number // 3) % 3]
        ranks = 3 if number // 3 % 3 == 2 or number == 1 else 1
        campaigns.append(Campaign(PIPELINES[number % 3], transport, ranks, journal=number % 2 == 1))
    return [
        *campaigns,
        Campaign(large, "shm", 3, journal=False, in_processes=True, workers=1),
        Campaign(large, "shm", 3, journal=True, in_processes=True),
        Campaign(large, "tcp", 3, journal=False, in_processes=True),
        Campaign(large, "grpc", 3, journal=True, in_processes=True),
        Campaign(filtered, "shm", 3, journal=True, in_processes=True),
        Campaign(streamed, "shm", 3, journal=False, in_processes=True),
        Campaign(sampled, "shm", 1, journal=False),
        Campaign(grouped, "tcp", 1, journal=True),
        Campaign(sampled, "grpc", 3, journal=True),
        Campaign(grouped, "shm", 3, journal=False),
    ]


def digest(batch):
    return hashlib.sha256(batch).digest()


class Rank:
    """A loader in this process."""

    def __init__(self, build: Callable[[], ds.Dataset], address: str, options: dict[str, Any]) -> None:
        self._loader = build().distribute(address, **options)

    def digests(self, epoch: int) -> Iterator[bytes]:
        self._loader.set_epoch(epoch)
        return map(digest, self._loader)

    def close(self) -> None:
        self._loader.close()


class RankProcess:
    """A loader in a process of its own, which takes a batch whenever it is asked to."""

    def __init__(self, build: Callable[[], ds.Dataset], address: str, options: dict[str, Any]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, __file__, "--serve-rank", str(theirs.fileno())]
            self.process = psutil.Popen(command, pass_fds=[theirs.fileno()])
        self._pipe.send((build, address, options, logging.getLogger().level))

    def digests(self, epoch: int) -> Iterator[bytes]:
        self._pipe.send(epoch)
        return iter(self._next_digest, None)

    def _next_digest(self) -> bytes | None:
        self._pipe.send("next")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"a rank ended with status {self.process.wait()}") from None

    def close(self) -> None:
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()
        self._pipe.close()


def serve_rank(pipe: Connection) -> None:
    """A number starts that epoch. "next" is answered with the next batch's digest, or with None at the epoch's end."""
    build, address, options, log_level = pipe.recv()
    logging.basicConfig(level=log_level, format="%(asctime)s rank: %(message)s")
    rank = Rank(build, address, options)
    digests: Iterator[bytes] = iter(())
    while True:
        request = pipe.recv()
        if request == "next":
            pipe.send(next(digests, None))
        else:
            digests = rank.digests(request)


@functools.cache
def inline(build, epoch):
    return [digest(batch) for batch in build().with_options(epoch=epoch)]


def compared(ranks, build):
    """Whether each batch equals the inline run's, without end. The ranks take turns."""
    for epoch in itertools.cycle(range(EPOCHS)):
        rounds = itertools.zip_longest(*[rank.digests(epoch) for rank in ranks])
        found = (one for digests in rounds for one in digests if one is not None)
        yield from itertools.starmap(bytes.__eq__, itertools.zip_longest(found, inline(build, epoch), fillvalue=b""))


def suffer(cluster, batches, rng, transport, batches_after):
    """One fault. Returns its name, the stall and the number of differences, or no name if it never struck."""
    weights = PROCESS_FAULTS | WIRE_FAULTS | (RANK_FAULTS if cluster.ranks else {})
    if len(cluster.workers) == 1:  # these leave no worker until the cluster is mended
        del weights["kill_worker"], weights["drain_worker"]
    (name,) = rng.choices(list(weights), list(weights.values()))
    if name in WIRE_FAULTS:
        port = "control" if transport == "shm" or rng.random() < 0.3 else transport
        struck = cluster.on_wire(name, rng, port)
        name = f"{name} ({'control' if port == 'control' else 'elements'})"
    else:
        struck = getattr(cluster, name)(rng) or (lambda: True)
    stall, differences, left, began = 0.0, 0, batches_after, time.perf_counter()
    while left:
        asked = time.perf_counter()
        differences += not next(batches)
        stall = max(stall, time.perf_counter() - asked)
        left -= struck()
        if left == batches_after and asked - began > STRIKE_SECONDS:
            return None, stall, differences
    return name, stall, differences


def start_ranks(campaign: Campaign, cluster: FaultyCluster, stack: contextlib.ExitStack) -> list[Rank | RankProcess]:
    ranks = []
    for index in range(campaign.ranks):
        options = {"transport": campaign.transport, "timeout": 60}
        if campaign.build is not large:
            options["prefetch_bytes"] = BUDGET
        if campaign.ranks > 1:
            options |= {
                "job_name": "j",
                "num_consumers": campaign.ranks,
                "consumer_index": index,
                "remainder": "uneven",
            }
        kind = RankProcess if campaign.in_processes else Rank
        ranks.append(stack.enter_context(contextlib.closing(kind(campaign.build, cluster.address, options))))
    if campaign.in_processes:
        cluster.ranks = [rank.process for rank in ranks]
    return ranks


def run_campaign(campaign, rng, faults, stalls, log):
    """Returns the number of differences."""
    differences = 0
    batches_after = LARGE_BATCHES_AFTER if campaign.build is large else BATCHES_AFTER
    client_timeout = CLIENT_TIMEOUT if campaign.in_processes else None
    with (
        FaultyCluster(campaign.workers, journal=campaign.journal, log=log, client_timeout=client_timeout) as cluster,
        contextlib.ExitStack() as stack,
    ):
        batches = compared(start_ranks(campaign, cluster, stack), campaign.build)
        while faults:
            differences += batches_after - sum(itertools.islice(batches, batches_after))
            name, stall, found = suffer(cluster, batches, rng, campaign.transport, batches_after)
            logging.info("%s: %.2f s, %d differences", name, stall, found)
            differences += found
            if name is not None:
                stalls[name][campaign.build.__name__].append(stall)
                faults -= 1
            cluster.mend()
    return differences


def run(faults, seed, campaigns, log=subprocess.DEVNULL):
    """Returns the number of differences, and the stalls by fault and pipeline."""
    rng, stalls = random.Random(seed), collections.defaultdict(lambda: collections.defaultdict(list))
    differences = 0
    for number, campaign in enumerate(campaigns):
        count = faults // len(campaigns) + (number < faults % len(campaigns))
        print(f"{count} faults: {campaign}", file=sys.stderr)
        differences += run_campaign(campaign, rng, count, stalls, log)
    return differences, stalls


def table(stalls):
    names = [build.__name__ for build in PIPELINES]
    yield f"| Fault | Count | {' | '.join(names)} | Longest |\n|---|{'--:|' * (len(names) + 2)}"
    for fault, by_pipeline in sorted(stalls.items()):
        every = list(itertools.chain.from_iterable(by_pipeline.values()))
        medians = (f"{statistics.median(by_pipeline[name]):.2f}" if name in by_pipeline else "" for name in names)
        yield f"| {fault.replace('_', ' ')} | {len(every)} | {' | '.join(medians)} | {max(every):.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--campaigns", type=int, default=len(all_campaigns()), help="how many to run (default: all)")
    parser.add_argument("--first", type=int, default=0, help="the first campaign. From 18 to 23, ranks are processes")
    parser.add_argument("--verbose", action="store_true", help="show each fault, and the servers' logs")
    parser.add_argument("--serve-rank", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve_rank is not None:
        serve_rank(Connection(arguments.serve_rank))
    logging.basicConfig(level=logging.INFO if arguments.verbose else logging.ERROR, format="%(asctime)s %(message)s")
    chosen = all_campaigns()[arguments.first :][: arguments.campaigns]
    if not chosen:
        parser.error("--first and --campaigns leave no campaign")
    server_log = None if arguments.verbose else subprocess.DEVNULL
    different, measured = run(arguments.faults, arguments.seed, chosen, server_log)
    print("The median stall for each pipeline, in seconds", *table(measured), sep="\n")
    print(f"{arguments.faults:,} faults, {different} differences")
    sys.exit(bool(different))
