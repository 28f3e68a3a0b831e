"""A training host's load: python benchmarks/host.py [ranks] [clips] [threads]

ranks    8 ranks, each a process, read from executors that sleep. So two cores can stand for a hundred.
clips    The memory of a loader of video-sized samples, beside PyTorch's.
threads  `threads="auto"` beside fixed numbers, on servers of three kinds.

Needs psutil, and torch for the clips.
"""

import itertools
import multiprocessing
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import dataservice as ds

BATCH_SECONDS = 0.045
WARM_UP_SECONDS = 5
MEASURED_SECONDS = 8
FIXED_THREADS = (4, 8, 16, 24, 32, 48, 64, 128, 256)


def load(_: Any) -> np.ndarray:
    time.sleep(BATCH_SECONDS)
    return np.ones((32, 1024), np.float32)


def read_as_rank(address: str, share: dict[str, Any], is_filtered: bool, step_seconds: float, counts: Any) -> None:
    samples = ds.Dataset.range(10**9)
    batches = (samples.filter(bool) if is_filtered else samples).batch(32).map(load)
    for _ in batches.distribute(address, job_name="host", remainder="drop", **share):
        counts[share["consumer_index"]] += 1
        if step_seconds:
            time.sleep(step_seconds)


def serve_ranks(executors: int, count: int, is_filtered: bool = False, step_seconds: float = 0) -> None:
    context = multiprocessing.get_context("spawn")
    counts = context.RawArray("q", count)
    with ds.LocalCluster(executors=executors) as cluster:
        (worker,) = [child for child in psutil.Process().children() if "dataservice.worker" in child.cmdline()]
        shares = [{"num_consumers": count, "consumer_index": index} for index in range(count)]
        arguments = [(cluster.address, share, is_filtered, step_seconds, counts) for share in shares]
        processes = [context.Process(target=read_as_rank, args=own) for own in arguments]
        for process in processes:
            process.start()
        while not min(counts):
            time.sleep(0.1)
        readings = []
        for seconds in (WARM_UP_SECONDS, MEASURED_SECONDS):
            time.sleep(seconds)
            readings.append(np.array([time.perf_counter(), sum(counts), sum(worker.cpu_times()[:2])]))
        for process in processes:
            process.kill()
            process.join()
    seconds, batches, cpu = readings[1] - readings[0]
    most = min(executors / BATCH_SECONDS, count / step_seconds if step_seconds else np.inf)
    kind = "filtered" if is_filtered else "indexed"
    rate = batches / seconds
    print(
        f"{count} ranks, {executors} executors, {kind}, steps of {step_seconds * 1000:g} ms: {rate:,.0f} batches a "
        f"second ({rate / most:.0%} of the most), and {1000 * cpu / batches:.3f} ms of the worker for each",
        flush=True,
    )


def ranks() -> None:
    for executors, count in [(24, 8), (48, 8), (96, 8), (96, 1), (96, 32)]:
        serve_ranks(executors, count)
    serve_ranks(96, 8, is_filtered=True)
    for executors in (8, 96):
        serve_ranks(executors, 8, step_seconds=0.08)


class Clips:
    def __len__(self) -> int:
        return 400

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full((16, 3, 224, 224), index, np.float32)


def clip_memory(name: str, workers: int) -> None:
    """The loop is the slower side, so every buffer fills. Shared memory counts also where no process has mapped it."""
    import torch

    def used() -> int:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        private = sum(int(line.split()[1]) for one in family for line in rollup(one) if line.startswith("Pss_Anon"))
        return 1024 * private + psutil.virtual_memory().shared

    def rollup(process: psutil.Process) -> list[str]:
        with open(f"/proc/{process.pid}/smaps_rollup") as file:
            return file.readlines()

    before = used()
    loaders = {
        "PyTorch": lambda: torch.utils.data.DataLoader(Clips(), 2, num_workers=workers),
        "ds.DataLoader": lambda: ds.DataLoader(Clips(), 2, num_workers=workers),
        "distribute": lambda: ds.Dataset.from_sequence(Clips()).batch(2).distribute(executors=workers),
    }
    readings = []
    for _ in zip(range(60), loaders[name](), strict=False):
        time.sleep(0.1)
        readings.append((used() - before) / 1e6)
    print(f"{name}, {workers} workers: {statistics.median(readings):,.0f} MB, at most {max(readings):,.0f}")


def clips() -> None:
    for workers, name in itertools.product((4, 12), ("PyTorch", "ds.DataLoader", "distribute")):
        program = f"import host; host.clip_memory({name!r}, {workers})"
        subprocess.run([sys.executable, "-Wignore", "-c", program], cwd=sys.path[0], check=True)


class Server:
    """A call takes the time that `duration` gives for the number of calls under way."""

    def __init__(self, duration: Callable[[int], float]) -> None:
        self._duration = duration
        self._calls: set[int] = set()

    def __call__(self, element: int) -> int:
        self._calls.add(threading.get_ident())
        time.sleep(self._duration(len(self._calls)))
        self._calls.discard(threading.get_ident())
        return element


def calls_a_second(duration: Callable[[int], float], count: Any) -> float:
    with ds.Dataset.range(10**9).map(Server(duration), threads=count).distribute(executors=1) as loader:
        elements = iter(loader)
        for seconds in (WARM_UP_SECONDS, MEASURED_SECONDS):
            began, calls = time.perf_counter(), 0
            while time.perf_counter() - began < seconds:
                for _ in range(32):
                    next(elements)
                calls += 32
        return calls / (time.perf_counter() - began)


def threads() -> None:
    servers = {
        "20 ms, without a limit": lambda calls: 0.02,
        "20 ms, with a queue from 24 calls on": lambda calls: 0.02 * max(1, calls / 24),
        "20 ms, collapsing from 16 calls on": lambda calls: 0.02 * min(max(1, calls / 16) ** 2, 50),
    }
    for name, duration in servers.items():
        rate, best = max((calls_a_second(duration, count), count) for count in FIXED_THREADS)
        auto = calls_a_second(duration, "auto")
        print(f"{name}: {rate:,.0f} calls a second with {best} threads, {auto:,.0f} with auto ({auto / rate:.0%})")


if __name__ == "__main__":
    for section in sys.argv[1:] or ("ranks", "clips", "threads"):
        {"ranks": ranks, "clips": clips, "threads": threads}[section]()
