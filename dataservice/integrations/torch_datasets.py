"""Runs a PyTorch dataset in an executor as one of DataLoader's workers would."""

import contextlib
import copy
import io
import itertools
import operator
import os
import pickle
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import default_convert
from torch.utils.data._utils import worker

from dataservice._native import loops
from dataservice._native.memory import Arena
from dataservice.dataset.primitives import executor_hook, seeding
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.integrations.collate import collate

_LISTED_INDICES = 8
_CODE = (type, types.FunctionType, types.ModuleType)
_SHARED_FROM = 16 << 20


class _AsWorker:
    """Sets `get_worker_info()`. It must be unset in collation, or PyTorch would put each batch in /dev/shm."""

    def __init__(self, dataset: Any, place: tuple[int, int] | None, seed: int) -> None:
        self._info: Any = place and types.SimpleNamespace(
            id=place[0], num_workers=place[1], seed=(seed + place[0]) % 2**63, dataset=dataset
        )

    def __enter__(self) -> None:
        self._outer, worker._worker_info = worker._worker_info, self._info

    def __exit__(self, *_: object) -> None:
        worker._worker_info = self._outer


@dataclass(eq=False)
class Reader:
    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], object] | None

    def __post_init__(self) -> None:
        # Lightning adds this one, which only seeds, and would make every executor import Lightning.
        if getattr(getattr(self.worker_init_fn, "func", None), "__name__", "") == "pl_worker_init_function":
            self.worker_init_fn = None

    def _collate(self, samples: Any, arena: Arena | None) -> Any:
        if self.collate_fn is not None:
            return loops.call(self.collate_fn, samples)
        return collate(samples, arena) if self.batched else default_convert(samples)


@dataclass(eq=False)
class MapReader(Reader):
    seed: int

    def set_up(self) -> None:
        hook = executor_hook.installed()
        if self.worker_init_fn is not None and hook.position is not None:
            with _AsWorker(self.dataset, hook.position, hash((self.seed, hook.epoch))):
                self.worker_init_fn(hook.position.executor)

    def __call__(self, indices: Any, arena: Arena | None, label: str) -> Any:
        indices = indices.tolist() if type(indices) is np.ndarray and self.batched else indices
        listed = indices if self.batched else [indices]
        with _AsWorker(self.dataset, executor_hook.installed().position, torch.initial_seed()):
            in_bulk = self.batched and getattr(self.dataset, "__getitems__", None)
            samples = self._in_bulk(listed, label) if in_bulk else self._one_by_one(listed, label)
        if type(samples) is Failure:
            return samples
        try:
            return self._collate(samples if self.batched else samples[0], arena)
        except USER_ERRORS as error:
            return Failure(error, f"in the collation of {label}, at {_named(listed)}")

    def _one_by_one(self, indices: list[Any], label: str) -> Any:
        samples = []
        dataset = self.dataset
        cell = executor_hook.installed().current_sample
        try:
            for index in indices:
                if type(index) is int and 0 <= index < ENDLESS:
                    cell[0] = index
                samples.append(loops.call_with(operator.getitem, (dataset, index)))
        except USER_ERRORS as error:
            return Failure(error, f"in {label}, at {_named([index])}")
        return samples

    def _in_bulk(self, indices: list[Any], label: str) -> Any:
        try:
            for index in indices if executor_hook.installed().one_by_one else indices[:1]:
                if type(index) is int and 0 <= index < ENDLESS:
                    executor_hook.installed().note_sample(index)
                if executor_hook.installed().one_by_one:
                    with seeding.generators_kept():
                        self.dataset.__getitems__([index])
            return loops.call(self.dataset.__getitems__, indices)
        except USER_ERRORS as error:
            culprits = itertools.islice(filter(self._fails_alone, indices), 1)
            return Failure(error, f"in {label}, at {_named(list(culprits) or indices)}")

    def _fails_alone(self, index: Any) -> bool:
        with contextlib.suppress(*USER_ERRORS):
            self.dataset.__getitems__([index])
            return False
        return True


def _named(indices: list[Any]) -> str:
    names = [f"{index!s:.80}" for index in indices[:_LISTED_INDICES]]
    more = f" and {len(indices) - _LISTED_INDICES} more" if len(indices) > _LISTED_INDICES else ""
    return f"sample{'s' if len(indices) != 1 else ''} {', '.join(names)}{more}"


@dataclass(eq=False)
class IterableReader(Reader):
    """Each shard is what one of that many workers would give, in batches."""

    batch_size: int
    drop_last: bool
    shards: int
    rank: tuple[int, int] | None
    """What the dataset is to take for its rank and the number of ranks, where there are several."""
    follows_epoch: bool

    def __call__(self, shard: int) -> Iterator[Any]:
        dataset = _own_copy(self.dataset)
        context = seeding.context()
        place = (shard, self.shards) if executor_hook.installed().is_executor or self.shards > 1 else None
        as_worker = _AsWorker(dataset, place, hash((context.seed, context.epoch)))
        with as_worker, _as_rank(self.rank):
            if self.follows_epoch:
                dataset.set_epoch(context.epoch)
            if self.worker_init_fn is not None and place is not None:
                with seeding.generators_kept():  # seeds by rank would give each machine another sequence
                    loops.call(self.worker_init_fn, shard)
            samples = loops.Guarded(dataset)
        while True:
            with as_worker, _as_rank(self.rank):
                batch = list(itertools.islice(samples, self.batch_size))
            if len(batch) < (self.batch_size if self.drop_last else 1):
                return
            yield self._collate(batch if self.batched else batch[0], None)


def _own_copy(dataset: Any) -> Any:
    """Each of PyTorch's workers has a copy that it may change. Only code and large arrays are not copied here."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            is_array = isinstance(value, (np.ndarray, torch.Tensor))
            if not (isinstance(value, _CODE) or (is_array and value.nbytes > _SHARED_FROM)):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    file = io.BytesIO()
    try:
        Pickler(file, protocol=5).dump(dataset)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError):  # inline, it may hold an open file
        return copy.copy(dataset)
    return Unpickler(io.BytesIO(file.getbuffer())).load()


@contextlib.contextmanager
def _as_rank(rank: tuple[int, int] | None) -> Iterator[None]:
    """A forked worker would have inherited its rank, and datasets shard themselves by it."""
    if rank is None or not torch.distributed.is_available():
        yield
        return
    members: Any = torch.distributed.GroupMember
    group = members.WORLD
    variables = {name: os.environ.get(name) for name in ("RANK", "WORLD_SIZE")}
    if group is None or (group.rank(), group.size()) != rank:
        members.WORLD = torch.distributed.ProcessGroup(*rank)
    os.environ.update(RANK=str(rank[0]), WORLD_SIZE=str(rank[1]))
    try:
        yield
    finally:
        members.WORLD = group
        for name, value in variables.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
