"""What video.py and speech.py share: each loader runs in a new process, and the figures are medians of rounds."""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

CORES = len(os.sched_getaffinity(0))
WARM_UP_BATCHES = 4 * CORES
MEMORY_SAMPLES = 20

Loaders = Mapping[str, Callable[[list[Path]], Iterable[Any]]]
"""By name: a function of the files that gives batches without end."""


def parser(description: str, loaders: Loaders) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("folder", type=Path)
    options.add_argument("--loaders", default=",".join(loaders))
    options.add_argument("--rounds", type=int, default=3)
    options.add_argument("--seconds", type=float, default=5, help="how long each run is timed")
    options.add_argument("--one", help=argparse.SUPPRESS)
    return options


def endless_order(count: int) -> Iterable[int]:
    """A sampler for DataLoader, so that its workers never stop between epochs."""
    while True:
        yield from random.sample(range(count), count)


def _processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _total(measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in _processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def _cpu_seconds() -> float:
    return _total(lambda process: sum(process.cpu_times()[:2]))


def measure(loader: Iterable[Any], check: Callable[[Any], None], seconds: float) -> dict[str, float]:
    """Memory is sampled after the timed part, since reading it takes time."""
    batches = iter(loader)
    for batch in itertools.islice(batches, WARM_UP_BATCHES):
        check(batch)
    count = 0
    cpu_before = _cpu_seconds()
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        for batch in itertools.islice(batches, CORES):  # workers finish their batches together
            check(batch)
            count += len(batch)
    elapsed = time.perf_counter() - began
    cpu_seconds = _cpu_seconds() - cpu_before
    with ThreadPoolExecutor(1) as sampler:
        peak = sampler.submit(_peak_memory)
        while not peak.done():
            check(next(batches))
    return {"rate": count / elapsed, "cpu_ms": 1000 * cpu_seconds / count, "megabytes": peak.result() / 1e6}


def _peak_memory() -> float:
    """The largest proportional set size of all processes together, which counts a shared page once."""
    return max(_total(lambda process: process.memory_full_info().pss) for _ in range(MEMORY_SAMPLES))


def run(options: argparse.Namespace, loaders: Loaders, check: Callable[[Any], None], unit: str) -> None:
    if options.one:
        figures = measure(loaders[options.one](sorted(options.folder.iterdir())), check, options.seconds)
        print("figures", json.dumps(figures), flush=True)
        return
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in options.loaders.split(",")}
    for _ in range(options.rounds):
        for name in random.sample(list(runs), len(runs)):
            done = subprocess.run([sys.executable, *sys.argv, "--one", name], capture_output=True, text=True)
            if "figures " not in done.stdout:
                sys.exit(f"{name} failed:\n{done.stderr}")
            runs[name].append(json.loads(done.stdout.rpartition("figures ")[2]))
    for name, rounds in runs.items():
        rates = [figures["rate"] for figures in rounds]
        median = {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}
        print(
            f"{name:24} {median['rate']:7,.1f} {unit}/s ({min(rates):,.1f} to {max(rates):,.1f})"
            f"  {median['cpu_ms']:6.1f} ms of CPU each  {median['megabytes']:6,.0f} MB"
        )
