"""The samplers that a DataLoader shows when it was given none. Trainers look at their types, and may change them."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from dataservice.client.loader import Loader
from dataservice.integrations.world import current_world


class _SetEpoch:
    """A default sampler's `set_epoch`, which sets its loader's epoch."""

    def __init__(self, loader: Loader | None = None) -> None:
        self._loader = None if loader is None else weakref.ref(loader)

    def __call__(self, epoch: int) -> None:
        if self._loader is not None and (loader := self._loader()) is not None:
            loader.set_epoch(epoch)

    def __reduce__(self) -> Any:
        return _SetEpoch, ()


class _UndividedSampler(DistributedSampler):  # type: ignore[misc]
    """For a loader that no trainer may divide among ranks. Lightning leaves a `DistributedSampler` in its place.

    Lightning reads this one only to predict. It then gives each rank every nth index.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = self.data_source = dataset

    @property
    def rank(self) -> int:
        return current_world().rank

    @property
    def num_replicas(self) -> int:
        return current_world().size

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self) -> int:
        return len(self.dataset)


class DefaultSamplers:
    """With `is_undivided`, the loader deals out its own batches, or its dataset has no indices to deal out."""

    def __init__(
        self, loader: Loader, dataset: Any, batch_size: int | None, drop_last: bool, shuffle: bool, is_undivided: bool
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            self.sampler = torch.utils.data.dataloader._InfiniteConstantSampler()
        elif is_undivided:
            self.sampler = _UndividedSampler(dataset)
        else:
            self.sampler = (RandomSampler if shuffle and len(dataset) else SequentialSampler)(dataset)
        self.sampler.set_epoch = _SetEpoch(loader)
        self.batch_sampler = None if batch_size is None else BatchSampler(self.sampler, batch_size, drop_last)
        self._first_attributes = self._attributes()

    def _attributes(self) -> list[Any]:
        samplers = filter(lambda sampler: sampler is not None, (self.sampler, self.batch_sampler))
        return [value for sampler in samplers for name, value in vars(sampler).items() if not name.startswith("__")]

    def are_unchanged_in(self, loader: Any) -> bool:
        """If not, the program expects the order that the loader's samplers now give."""
        now = [loader.sampler, loader.batch_sampler, *self._attributes()]
        first = [self.sampler, self.batch_sampler, *self._first_attributes]
        return len(now) == len(first) and all(one is other for one, other in zip(now, first, strict=True))

    def detach(self) -> None:
        """Makes them plain samplers of PyTorch, for a trainer that reads them in another loader."""
        vars(self.sampler).pop("set_epoch", None)
