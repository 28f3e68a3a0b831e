"""Fetches and collates a batch of a PyTorch dataset that has indices."""

import contextlib
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import default_convert

from dataservice._native import loops
from dataservice._native.keys import derive
from dataservice._native.memory import Arena
from dataservice.dataset.primitives import executor_hook, seeding
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.integrations.collate import collate
from dataservice.integrations.torch_workers import AsWorker

_LISTED_INDICES = 8


def collated(samples: Any, collate_fn: Callable[[Any], Any] | None, batched: bool, arena: Arena | None) -> Any:
    if collate_fn is not None:
        return loops.call(collate_fn, samples)
    return collate(samples, arena) if batched else default_convert(samples)


@dataclass(eq=False)
class MapReader:
    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], object] | None
    seed: int

    def set_up(self) -> None:
        """The global generators are seeded as in PyTorch, for what `worker_init_fn` draws."""
        hook = executor_hook.installed()
        if self.worker_init_fn is not None and hook.position is not None:
            seed = derive(self.seed, hook.epoch) // 4 + hook.position.executor
            seeding.seed_globals(seed)
            with AsWorker(self.dataset, hook.position, seed):
                self.worker_init_fn(hook.position.executor)

    def __call__(self, indices: Any, arena: Arena | None, label: str) -> Any:
        indices = indices.tolist() if type(indices) is np.ndarray and self.batched else indices
        listed = indices if self.batched else [indices]
        with AsWorker(self.dataset, executor_hook.installed().position, torch.initial_seed()):
            in_bulk = self.batched and getattr(self.dataset, "__getitems__", None)
            samples = self._in_bulk(listed, label) if in_bulk else self._one_by_one(listed, label)
            if type(samples) is Failure:
                return samples
            try:
                return collated(samples if self.batched else samples[0], self.collate_fn, self.batched, arena)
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
