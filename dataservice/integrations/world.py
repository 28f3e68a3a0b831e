"""Finds this process's place among the ranks of a training run, from torch.distributed, JAX or torchrun."""

import os
import sys
from typing import Any, NamedTuple

from dataservice.errors import FailedPrecondition

_LOOPBACK = ("127.", "localhost:", "::1:", "[::1]:")


class World(NamedTuple):
    rank: int = 0
    size: int = 1
    run: str = ""
    """The same in all ranks, and in no other run that is under way. Empty if nothing says so."""

    @property
    def neighbours(self) -> range:
        """The ranks on this machine, as far as the launcher says."""
        local = _number("LOCAL_RANK")
        count = _number("LOCAL_WORLD_SIZE")
        if (
            self.run
            and local is not None
            and count
            and local < count
            and local <= self.rank <= self.size - count + local
        ):
            return range(self.rank - local, self.rank - local + count)
        if self.run and (tasks := self._slurm_tasks()):
            return tasks
        if self.run.startswith(_LOOPBACK):  # Lightning's launcher, spawn and JAX give no LOCAL_WORLD_SIZE
            return range(self.size)
        return range(self.rank, self.rank + 1)

    def _slurm_tasks(self) -> range | None:
        """Those of this machine, if each rank is a task of srun and they have consecutive numbers."""
        listed = os.environ.get("SLURM_GTIDS", "").split(",")
        if (_number("SLURM_PROCID"), _number("SLURM_NTASKS")) != (self.rank, self.size) or not listed[0].isdecimal():
            return None
        tasks = range(int(listed[0]), int(listed[0]) + len(listed))
        return tasks if listed == list(map(str, tasks)) and self.rank in tasks else None


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isascii() and text.isdigit() else None


def _run() -> str:
    if not os.environ.get("MASTER_PORT"):
        return ""
    return ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"))


def current_world() -> World:
    """It imports and initialises nothing. Ask late: programs build loaders before their process group."""
    torch: Any = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return World(torch.get_rank(), torch.get_world_size(), _run())
    jax: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax is not None and jax.client is not None:
        return World(sys.modules["jax"].process_index(), jax.num_processes, jax.coordinator_address or "")
    rank = _number("RANK")
    size = _number("WORLD_SIZE")
    if rank is None or size is None:
        return World()
    if rank >= size:
        raise FailedPrecondition(f"the environment has RANK={rank}, which must be below its WORLD_SIZE={size}")
    return World(rank, size, _run())
