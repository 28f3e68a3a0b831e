"""What a late resume and a slow worker cost: python benchmarks/recovery.py

Each figure stands beside what it is compared with. Those of a resume are medians of alternating rounds.
"""

import collections
import functools
import itertools
import statistics
import time

import psutil

import dataservice as ds

ROUNDS = 5
SAMPLES = 1_000_000
SHARDS = 100


def seconds_of(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def medians(*runs, rounds=ROUNDS):
    return map(statistics.median, zip(*[list(map(seconds_of, runs)) for _ in range(rounds)], strict=True))


def resume():
    size = SAMPLES // SHARDS
    stream = ds.Dataset.from_shards(range(SHARDS), lambda shard: range(shard * size, shard * size + size))
    for name, dataset in {
        "indexed": ds.Dataset.range(SAMPLES).shuffle().map(abs),
        "filtered": ds.Dataset.range(SAMPLES).shuffle().filter(bool).resplit(256).map(abs),
        "streamed": stream.shuffle(10_000).filter(bool).map(abs),
    }.items():
        with dataset.batch(100).distribute() as loader:
            start, batches = loader.state_dict(), iter(loader)
            collections.deque(itertools.islice(batches, SAMPLES // 100 * 9 // 10), maxlen=0)
            late, saving = loader.state_dict(), statistics.median(seconds_of(loader.state_dict) for _ in range(20))
            del batches

            def first_batch(state, loader=loader):
                return lambda: (loader.load_state_dict(state), next(iter(loader)))

            at_start, at_end = medians(first_batch(start), first_batch(late))
        times = f"{at_start * 1e3:.0f} ms at the start, {at_end * 1e3:.0f} ms at 90%"
        print(f"resume, {name}: the first batch takes {times}. state_dict() takes {saving * 1e3:.2f} ms")


@functools.cache
def worker_pid():
    """In an executor. Its ancestors are its template, the starter and the worker."""
    return psutil.Process().parents()[2].pid


def straggler():
    """Three workers, and the same three with a fourth whose samples take 20 times as long."""
    with ds.LocalCluster(3, executors=1) as three, ds.LocalCluster(4, executors=1) as four:
        with ds.Dataset.range(1).map(lambda _: worker_pid()).distribute(four) as loader:
            (slow,) = loader
        dataset = ds.Dataset.range(24_000).map(lambda x: time.sleep(0.02 if worker_pid() == slow else 0.001) or x)
        for name, data in {"one stage": dataset, "two stages": dataset.filter(bool).resplit(32).map(abs)}.items():
            with data.batch(32).distribute(three) as without, data.batch(32).distribute(four) as beside:
                alone, slowed = medians(lambda: list(without), lambda: list(beside), rounds=1)
            print(f"straggler, {name}: an epoch takes {alone:.1f} s on 3 workers, {slowed:.1f} s with the slow one too")


if __name__ == "__main__":
    resume()
    straggler()
