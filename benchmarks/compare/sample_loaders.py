"""Each loader, set up to read a map-style source in shuffled order with the workload's concurrency."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.compare.meter import Epochs
from benchmarks.compare.workloads import CORES, Samples


def _threads_per_core(work: Samples) -> int:
    return math.ceil(work.concurrency / CORES)


def _stack(samples: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {"id": np.array([one["id"] for one in samples]), "x": np.stack([one["x"] for one in samples])}


def dataservice(work: Samples, **options: Any) -> Epochs:
    import dataservice as ds

    dataset = ds.Dataset.range(len(work)).shuffle().map(work.__getitem__, threads=_threads_per_core(work))
    loader = (dataset.batch(work.batch_size) if work.batch_size else dataset).distribute(**options)
    return loader.__iter__


def dataloader(work: Samples) -> Epochs:
    from torch.utils.data import DataLoader

    options = {"shuffle": True, "num_workers": work.concurrency, "persistent_workers": True}
    loader = DataLoader(work, batch_size=work.batch_size, **options)
    return lambda: loader


def import_grain() -> Any:
    import grain
    from absl import flags

    flags.FLAGS(["compare"])  # Grain's workers read absl's flags
    return grain


def grain(work: Samples) -> Epochs:
    """One endless iterator, since a new one for each epoch would start the workers again."""
    grain = import_grain()
    dataset = grain.MapDataset.source(work).shuffle(seed=0)
    if work.concurrency > CORES:  # threads for waiting, and processes for computing
        threads = grain.ReadOptions(num_threads=work.concurrency, prefetch_buffer_size=4 * work.concurrency)
        stream = dataset.repeat().to_iter_dataset(threads).batch(work.batch_size)
    else:
        batches = dataset.batch(work.batch_size) if work.batch_size else dataset
        stream = batches.repeat().to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(num_workers=CORES, per_worker_buffer_size=2))
    iterator, steps = iter(stream), math.ceil(len(work) / (work.batch_size or 1))
    return lambda: itertools.islice(iterator, steps)


def spdl(work: Samples) -> Epochs:
    """A thread loads a whole batch, and the pipeline runs on from one epoch into the next."""
    from spdl.pipeline import PipelineBuilder

    numbers, size = itertools.count(), work.batch_size

    class Sampler:
        def __iter__(self) -> Iterator[Any]:
            order = work.order(next(numbers)).tolist()
            return (order[start : start + size] for start in range(0, len(order), size)) if size else iter(order)

    def load(indices: Any) -> dict[str, Any]:
        return _stack([work[index] for index in indices]) if size else work[indices]

    builder = PipelineBuilder().add_source(Sampler(), continuous=True)
    pipeline = builder.pipe(load, concurrency=work.concurrency).add_sink(4).build(num_threads=work.concurrency)
    pipeline.start()
    return lambda: pipeline.get_iterator()


def start_ray() -> Any:
    import ray

    ray.init(address="local", num_cpus=CORES, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray


def ray_data(work: Samples) -> Epochs:
    """All epochs have one order, which spares Ray its all-to-all shuffle."""
    ray, order, threads = start_ray(), work.order(0), _threads_per_core(work)

    def load(positions: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        indices = order[positions["id"]].tolist()
        if threads == 1:
            return _stack([work[index] for index in indices])
        with ThreadPoolExecutor(threads) as pool:
            return _stack(list(pool.map(work.__getitem__, indices)))

    dataset = ray.data.range(len(work)).map_batches(load, batch_size=work.batch_size or 1024)
    return (lambda: dataset.iter_batches(batch_size=work.batch_size)) if work.batch_size else dataset.iter_rows
