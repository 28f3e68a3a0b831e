"""Reads the shards of an iterable dataset. Each shard is what one of PyTorch's workers would give, in batches."""

import collections
import copy
import io
import itertools
import pickle
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, graph_settings

from dataservice._native import loops
from dataservice._native.keys import derive
from dataservice.dataset.primitives import executor_hook, seeding
from dataservice.errors import FailedPrecondition
from dataservice.integrations.pass_history import FixedHistory, Pass, PassHistory
from dataservice.integrations.pass_marks import PassMarks
from dataservice.integrations.torch_datasets import collated
from dataservice.integrations.torch_workers import AsWorker, as_rank

_CODE = (type, types.FunctionType, types.ModuleType)
_SHARED_FROM = 16 << 20


@dataclass(eq=False)
class Replica:
    """One worker's copy of the dataset and of `collate_fn`."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    passes: int = 0
    """How many it has begun."""
    before_last_pass: PassMarks | None = None

    def step_back(self, passes: int) -> None:
        """In the program's own dataset, so that it has had only so many passes. The later ones are read again."""
        marks = self.before_last_pass
        if self.passes <= passes or marks is None or hasattr(self.dataset, "set_epoch"):
            return
        if self.passes > passes + 1 and not marks.equal(PassMarks(self.dataset)):
            raise FailedPrecondition(
                f"each pass changes this {type(self.dataset).__name__}, and it is {self.passes - passes} passes beyond "
                "the loaded state. Load the state into a loader of a new dataset"
            )
        marks.restore()
        self.passes = passes


@dataclass(eq=False, kw_only=True)
class IterableReader:
    """Called with a shard's number, it yields that shard's batches."""

    original: Replica
    batched: bool
    batch_size: int
    drop_last: bool
    shards: int
    worker_init_fn: Callable[[int], object] | None
    rank: tuple[int, int] | None
    """What the dataset is to take for its rank and the number of ranks, where there are several."""
    skipped_epochs: int | None
    """If the dataset is given the loader's epoch: how many earlier epochs do not count, since they were peeks."""
    history: PassHistory | FixedHistory | None
    """Set if a copy of the dataset lasts from one epoch to the next."""
    always_copies: bool = False
    _copies: dict[int, Replica] = field(default_factory=dict)

    def __call__(self, shard: int) -> Iterator[Any]:
        context = seeding.context()
        is_worker = executor_hook.installed().is_executor or self.shards > 1
        epoch = 0 if self.skipped_epochs is None else max(0, context.epoch - self.skipped_epochs)
        earlier = [] if self.history is None or epoch else self.history.before(context.epoch)
        replica = self._replica(shard, len(earlier), needs_copy=epoch > 0)
        dataset = replica.dataset
        place = (shard, self.shards) if is_worker else None
        as_worker = AsWorker(dataset, place, derive(context.seed, context.epoch) // 4 + shard)
        with as_worker, as_rank(self.rank):
            if epoch:
                dataset.set_epoch(epoch)
            if not replica.passes:
                self._set_up(dataset, shard, is_worker)
            if not hasattr(dataset, "set_epoch"):  # else the program says which epoch it is
                self._repeat(replica, earlier[replica.passes :])
            if isinstance(dataset, IterDataPipe):
                graph_settings.apply_random_seed(
                    dataset, torch.Generator().manual_seed(derive(context.seed, context.epoch))
                )
            if replica is self.original and not is_worker:
                replica.before_last_pass = PassMarks(dataset, whole_lists=True)
            replica.passes = len(earlier) + 1
            samples = loops.Guarded(dataset)
        while True:
            with as_worker, as_rank(self.rank):
                batch = list(itertools.islice(samples, self.batch_size))
                if len(batch) < (self.batch_size if self.drop_last else 1):
                    return
                made = [collated(batch if self.batched else batch[0], replica.collate_fn, self.batched, None)]
            del batch
            yield made.pop()

    def _replica(self, shard: int, earlier_passes: int, needs_copy: bool) -> Replica:
        """The dataset itself, if no other shard is read in this process. A worker renews an executor that is ahead."""
        position = executor_hook.installed().position
        is_alone = self.shards <= (1 if position is None else position.executors)
        if is_alone and not needs_copy and not self.always_copies:
            if position is None:
                self.original.step_back(earlier_passes)
            return self.original
        replica = self._copies.pop(shard, None)
        if replica is None or needs_copy or replica.passes > earlier_passes:
            replica = Replica(*_own_copy(self.original.dataset, self.original.collate_fn))
        if self.history is not None:
            self._copies[shard] = replica
        return replica

    def _set_up(self, dataset: Any, shard: int, is_worker: bool) -> None:
        if isinstance(dataset, IterDataPipe):
            rank, ranks = self.rank or (0, 1)
            graph_settings.apply_sharding(dataset, self.shards * ranks, shard * ranks + rank)
        if self.worker_init_fn is not None and is_worker:
            with seeding.generators_kept():  # seeds by rank would give each machine another sequence
                loops.call(self.worker_init_fn, shard)

    def _repeat(self, replica: Replica, passes: list[Pass]) -> None:
        """Brings a copy to the state that these passes have left in the others.

        Most datasets change as a pass starts, or not at all. So a pass is read to its end only where that may matter.
        """
        address = seeding.current_address()
        changes_late = None
        for epoch, was_finished in passes:
            before = PassMarks(replica.dataset)
            earlier = address._replace(epoch=epoch)
            with seeding.generators_kept(), seeding.entered(earlier):
                seeding.seed_split(earlier, 0)
                samples = loops.Guarded(replica.dataset)
                next(samples, None)
                if changes_late is None:
                    changes_late = before.may_change_after(PassMarks(replica.dataset))
                if was_finished and changes_late:
                    collections.deque(samples, maxlen=0)
                del samples
            if (was_finished or not changes_late) and before.equal(PassMarks(replica.dataset)):
                return


def _own_copy(dataset: Any, collate_fn: Any) -> Any:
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
        Pickler(file, protocol=5).dump((dataset, collate_fn))
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError):  # it may hold an open file
        return copy.copy(dataset), collate_fn
    return Unpickler(io.BytesIO(file.getbuffer())).load()
