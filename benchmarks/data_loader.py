"""What the workers of ds.DataLoader cost beside PyTorch's: python benchmarks/data_loader.py [ROUNDS]

The dataset imports torch and holds a list of 1.3 million paths. Each measurement runs in a fresh process, and the
contenders take turns. Memory is the PSS of that process and all its descendants. Needs torch and psutil.
"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from typing import Any

from process_tree import process_tree, pss_megabytes

import dataservice as ds

PATHS = 1_300_000
BATCH_SIZE = 32
BATCHES_FOR_EACH_WORKER = 8
LATER_EPOCHS = 5


def folder(length: int) -> Any:
    import torch

    class Folder(torch.utils.data.Dataset):
        def __init__(self) -> None:
            self.samples = [
                (f"/data/train/n{i // 1300:08d}/n{i // 1300:08d}_{i}.JPEG", i // 1300) for i in range(PATHS)
            ]

        def __len__(self) -> int:
            return length

        def __getitem__(self, index: int) -> Any:
            path, label = self.samples[index * (PATHS // length)]
            time.sleep(0.001)  # as a read would, so that every worker gets some of the work
            return torch.full((3, 16, 16), float(len(path))), label

    return Folder()


def cpu_seconds() -> float:
    """Of all processes, also those that have ended. It first waits for the ones that are ending."""
    time.sleep(0.5)
    return sum(sum(process.cpu_times()[:4]) for process in process_tree())


def probe_loader(contender: str, workers: int) -> dict[str, float]:
    import torch

    warnings.simplefilter("ignore")
    dataset = folder(workers * BATCHES_FOR_EACH_WORKER * BATCH_SIZE)
    began = time.perf_counter()
    kind = ds.DataLoader if contender == "dataservice" else torch.utils.data.DataLoader
    loader = kind(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)
    batches = iter(loader)
    next(batches)
    first_batch = time.perf_counter() - began
    for _ in range(len(loader) - 2):
        next(batches)
    memory = pss_megabytes()
    list(batches)
    cpu_before = cpu_seconds()
    began = time.perf_counter()
    for _ in range(LATER_EPOCHS):
        list(loader)
    epoch = (time.perf_counter() - began) / LATER_EPOCHS
    cpu = (cpu_seconds() - cpu_before) / LATER_EPOCHS
    return {"first batch (s)": first_batch, "memory (MB)": memory, "epoch (s)": epoch, "epoch's CPU (s)": cpu}


def probe_executors(executors: int) -> dict[str, float]:
    """The work is the same for any number of executors."""
    length = 48 * BATCHES_FOR_EACH_WORKER * BATCH_SIZE
    dataset = ds.Dataset.from_sequence(folder(length)).batch(BATCH_SIZE)
    warnings.simplefilter("ignore")
    with dataset.distribute(executors=executors) as loader:
        batches = iter(loader)
        for _ in range(len(loader) - 1):
            next(batches)
        return {"processes": len(process_tree()), "memory (MB)": pss_megabytes(), "CPU (s)": cpu_seconds()}


def probe_start(executors: int) -> dict[str, float]:
    """Next to no work, which is slow enough for every executor to be started for it."""
    samples = ds.Dataset.from_sequence(folder(96))
    warnings.simplefilter("ignore")
    with samples.map(lambda sample: time.sleep(0.5) or sample).batch(1).distribute(executors=executors) as loader:
        batches = iter(loader)
        for _ in range(48):
            next(batches)
        return {"processes": len(process_tree()), "CPU (s)": cpu_seconds()}


def fresh(probe: Any, *arguments: Any) -> dict[str, float]:
    command = [sys.executable, __file__, probe.__name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def medians(probe: Any, cases: list[tuple[Any, ...]], rounds: int) -> list[dict[str, float]]:
    results = [[fresh(probe, *case) for case in cases] for _ in range(rounds)]
    return [
        {name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*results, strict=True)
    ]


def show(label: str, figures: dict[str, float]) -> None:
    print(f"{label:28}", "  ".join(f"{name} {value:,.3f}" for name, value in figures.items()), flush=True)


def main(rounds: int) -> None:
    cases = [(contender, workers) for workers in (16, 48) for contender in ("PyTorch", "dataservice")]
    for (contender, workers), figures in zip(cases, medians(probe_loader, cases, rounds), strict=True):
        show(f"{contender}, {workers} workers", figures)
    for label, probe in (("each executor's start", probe_start), ("each executor in an epoch", probe_executors)):
        few, many = medians(probe, [(16,), (48,)], rounds)
        added = many.pop("processes") - few.pop("processes")
        show(label, {name: (many[name] - few[name]) / added for name in few})


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
