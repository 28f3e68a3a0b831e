"""Makes user code in an executor see what it would see in a worker of PyTorch's DataLoader."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


@functools.wraps(collate_tensor_fn)
def _stack_in_own_memory(batch: Any, **options: Any) -> Any:
    """In a worker, PyTorch would put each batch in /dev/shm. That is often small, and the frame is shared already."""
    info = worker._worker_info
    worker._worker_info = None
    try:
        return collate_tensor_fn(batch, **options)
    finally:
        worker._worker_info = info


class AsWorker:
    """Sets `get_worker_info()`. `place` is the worker's id and the number of workers, or None for no worker."""

    def __init__(self, dataset: Any, place: tuple[int, int] | None, seed: int) -> None:
        self._info = place and worker.WorkerInfo(id=place[0], num_workers=place[1], seed=seed % 2**63, dataset=dataset)

    def __enter__(self) -> None:
        self._outer_info = worker._worker_info
        self._replaces_stack = bool(self._info) and default_collate_fn_map[torch.Tensor] is collate_tensor_fn
        worker._worker_info = self._info
        if self._replaces_stack:
            default_collate_fn_map[torch.Tensor] = _stack_in_own_memory

    def __exit__(self, *_: object) -> None:
        worker._worker_info = self._outer_info
        if self._replaces_stack and default_collate_fn_map[torch.Tensor] is _stack_in_own_memory:
            default_collate_fn_map[torch.Tensor] = collate_tensor_fn


def users_init(worker_init_fn: Callable[[int], object] | None) -> Callable[[int], object] | None:
    """Lightning adds a function that only seeds. It would make every executor import Lightning."""
    is_lightnings = getattr(getattr(worker_init_fn, "func", None), "__name__", "") == "pl_worker_init_function"
    return None if is_lightnings else worker_init_fn


@contextlib.contextmanager
def as_rank(rank: tuple[int, int] | None) -> Iterator[None]:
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
