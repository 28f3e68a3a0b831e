"""Runs a small pipeline on a new local cluster, to show that this installation works."""

import time
from collections.abc import Iterator

import dataservice as ds
from dataservice.command.doctor.finding import Finding

_TIMEOUT_SECONDS = 60
_SLOW_START_SECONDS = 5


def run() -> Iterator[Finding]:
    dataset = ds.Dataset.range(1000).shuffle().batch(100)
    started = time.monotonic()
    with ds.LocalCluster(1, executors=1) as cluster, dataset.distribute(cluster, timeout=_TIMEOUT_SECONDS) as loader:
        epoch = iter(loader)
        batches = [next(epoch).tolist()]
        seconds = time.monotonic() - started
        batches += [batch.tolist() for batch in epoch]
    advice = "The servers took long to start. Python's packages may be on a network file system, or the cores busy."
    yield Finding("first batch", f"after {seconds:.2f} s", advice if seconds > _SLOW_START_SECONDS else "")
    if batches != [batch.tolist() for batch in dataset]:
        raise ds.errors.DataLoss("the workers' batches differ from those of the inline run")
    yield Finding("batches", "equal to those of the inline run")
