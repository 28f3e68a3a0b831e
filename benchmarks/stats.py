"""What the measuring behind `stats()` costs: python benchmarks/stats.py

One cluster reads each pipeline in pairs of runs, of which one has the executors' stopwatch and the loader's meter taken
out. The cost is the median over the pairs, with its 95% interval. CPU time is that of all the processes.
"""

import argparse
import collections
import contextlib
import math
import operator
import statistics
import time
import zlib

import numpy as np
import psutil

import dataservice as ds
from dataservice.dataset.run.stopwatch import Stopwatch


class InExecutor:
    """Unpickles as `function`. That happens in each executor, so it puts the stopwatch in or out on the way."""

    def __init__(self, function, measured):
        self.arguments = function, measured

    def __call__(self, element):
        return self.arguments[0](element)

    def __reduce__(self):
        return switch_stopwatch, self.arguments


def switch_stopwatch(function, measured):
    if not hasattr(Stopwatch, "real"):
        Stopwatch.real = Stopwatch.running, Stopwatch.divide
    idle = (lambda *_: contextlib.nullcontext()), (lambda *_: {})
    Stopwatch.running, Stopwatch.divide = Stopwatch.real if measured else idle
    return function


def row(index):
    return {"x": np.full(64, index, np.float32), "y": index}


def costly(index):
    return len(zlib.compress(np.random.default_rng(index).bytes(32 << 10)))


PIPELINES = {
    "numbers, unbatched": lambda first: ds.Dataset.range(500_000).map(first(abs)),
    "four cheap steps": lambda first: ds.Dataset.range(10**6).map(first(abs)).map(int).filter(bool).map(abs).batch(256),
    "rows": lambda first: ds.Dataset.range(300_000).map(first(row)).batch(64),
    "costly": lambda first: ds.Dataset.range(2000).map(first(costly)).batch(32),
}


def cpu_seconds():
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def run(cluster, pipeline, measured):
    """The seconds of wall and CPU time for one epoch."""
    with pipeline(lambda function: InExecutor(function, measured)).distribute(cluster) as loader:
        if not measured:
            loader._meter.waiting_for, loader._meter.received = operator.methodcaller("__call__"), lambda *_: None
        next(elements := iter(loader))
        cpu, began = cpu_seconds(), time.perf_counter()
        collections.deque(elements, 0)
        result = time.perf_counter() - began, cpu_seconds() - cpu
        stats = loader.stats()
    assert measured or not (stats["step_seconds"] or stats["bytes"]), "the measuring was not taken out"
    return result


def cost(ratios):
    ratios, count = sorted(ratios), len(ratios)
    outside = max(0, math.floor(count / 2 - 0.98 * math.sqrt(count)) - 1)
    return f"{statistics.median(ratios) - 1:+.1%} ({ratios[outside] - 1:+.1%} to {ratios[~outside] - 1:+.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=21, help="at least 6, for the interval to hold (default: 21)")
    pairs = parser.parse_args().pairs
    print(f"{'':20}{'without, s':>12}{'with, s':>10}{'cost in time':>28}{'cost in CPU time':>28}")
    with ds.LocalCluster() as cluster:
        for name, pipeline in PIPELINES.items():
            run(cluster, pipeline, True)
            runs = {False: [], True: []}
            for pair in range(pairs):
                for measured in sorted(runs, reverse=pair % 2):
                    runs[measured].append(run(cluster, pipeline, measured))
            bare, full = (np.array(one) for one in runs.values())
            times = f"{np.median(bare[:, 0]):12.3f}{np.median(full[:, 0]):10.3f}"
            print(f"{name:20}{times}" + "".join(f"{cost(ratios):>28}" for ratios in (full / bare).T), flush=True)


if __name__ == "__main__":
    main()
