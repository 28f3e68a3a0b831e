"""Builds the plan of a DataLoader's epoch from the loader's attributes."""

from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.data import IterableDataset, default_collate, default_convert

from dataservice._native.keys import derive
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.plan.stage import SPLIT_SIZE
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.sampled import Fetch, Sampled
from dataservice.dataset.steps.step import Step
from dataservice.integrations.collate import collate
from dataservice.integrations.pass_history import FixedHistory, PassHistory
from dataservice.integrations.torch_datasets import MapReader
from dataservice.integrations.torch_iterables import IterableReader, Replica
from dataservice.integrations.torch_workers import users_init
from dataservice.integrations.world import current_world

MAX_SHARDS = 1024


class Attributes(Protocol):
    dataset: Any
    batch_size: int | None
    drop_last: bool
    batch_sampler: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def users_collate(loader: Attributes) -> Callable[[Any], Any] | None:
    """None for PyTorch's default, which is done natively."""
    default = default_convert if loader.batch_sampler is None else default_collate
    return None if loader.collate_fn is default else loader.collate_fn


def _grouped(loader: Attributes, dataset: Dataset, shuffle: bool, collate: Callable[[Any], Any] | None) -> Dataset:
    dataset = dataset.shuffle() if shuffle else dataset
    if loader.batch_size is None:
        return dataset
    return dataset.batch(loader.batch_size, drop_remainder=loader.drop_last, collate=collate)


def of_pipeline(loader: Attributes, shuffle: bool, seed: int | None) -> Plan:
    """For a `ds.Dataset`."""
    dataset = _grouped(loader, loader.dataset.with_options(seed=seed), shuffle, users_collate(loader) or collate)
    return plan_of(dataset.map(loader.collate_fn) if loader.batch_size is None else dataset)


def in_own_order(loader: Attributes, seed: int, shuffle: bool, in_rounds: bool) -> Plan:
    indices = plan_of(_grouped(loader, Dataset.range(len(loader.dataset)).with_options(seed=seed), shuffle, None))
    return _fetching(loader, indices.steps[-1], indices.options, in_rounds)


def in_samplers_order(loader: Attributes, seed: int, in_rounds: bool, order: list[Any] | None = None) -> Plan:
    """Without `order`, each epoch sends its own."""
    source = Sampled() if order is None else plan_of(Dataset.from_sequence(order)).steps[-1]
    return _fetching(loader, source, Options(seed=seed, split_size=1), in_rounds)


def _fetching(loader: Attributes, indices: Step, options: Options, in_rounds: bool) -> Plan:
    seed = derive(options.seed or 0, 0 if in_rounds else current_world().rank)
    is_batched = loader.batch_sampler is not None
    reader = MapReader(loader.dataset, is_batched, users_collate(loader), users_init(loader.worker_init_fn), seed)
    name = type(loader.dataset).__name__
    fetch = Fetch(inputs=(indices,), code=(reader, reader.set_up), name=name, threads=1, random=False, has_setup=True)
    return Plan.of(fetch, options)


def of_iterable(
    loader: Attributes,
    seed: int,
    shards: int,
    in_rounds: bool,
    original: Replica,
    skipped_epochs: int | None,
    history: PassHistory | FixedHistory | None,
    always_copies: bool = False,
) -> Plan:
    size = loader.batch_size or 1
    world = current_world()
    rank = (0, 1) if in_rounds else (world.rank, world.size)
    reader = IterableReader(
        original=original,
        batched=loader.batch_size is not None,
        batch_size=size,
        drop_last=loader.drop_last,
        shards=shards,
        worker_init_fn=users_init(loader.worker_init_fn),
        rank=rank if world.size > 1 else None,
        skipped_epochs=skipped_epochs,
        history=history,
        always_copies=always_copies,
    )
    reader.__qualname__ = f"{type(loader.dataset).__name__}[{size}]"  # type: ignore[attr-defined]
    stream = Dataset.from_shards(range(shards), reader, interleave=shards)
    return plan_of(stream.with_options(split_size=divide_up(SPLIT_SIZE, size), seed=seed))
