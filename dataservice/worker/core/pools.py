"""A worker's pools of executors: how they share the cores, when one ends, and the GPUs that some of them own."""

import logging
from collections.abc import Iterator

from dataservice.dataset.steps.index import divide_up
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError
from dataservice.worker.core import commands
from dataservice.worker.core.pool import Pool, PoolContext
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.task import LocalTask

_ASK_AGAIN_SECONDS = 5.0


class Pools:
    """Each task has a pool for the CPU, and one for each number of GPUs that its stages ask for."""

    def __init__(self, context: PoolContext, executors: int) -> None:
        self._context = context
        self._queue = context.queue
        self._executors = executors
        self._pools: list[Pool] = []
        self._ending: list[Pool] = []
        """Retired, with a process that has yet to end. It may hold GPU memory."""
        self._of_task: dict[int, list[Pool]] = {}
        self._ask_at: dict[Pool, float] = {}
        """When to ask again for the GPUs that were refused."""

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def of(self, task: LocalTask) -> list[Pool]:
        """The pool for the CPU comes first."""
        return self._of_task[task.id]

    def add(self, task: LocalTask, sessions: dict[int, LocalSession]) -> None:
        gpu_counts = sorted({0, *(stage.gpus for stage in task.plan.stages)})
        self._of_task[task.id] = [Pool(self._context, task, sessions, gpus) for gpus in gpu_counts]
        for pool in self.of(task):
            if pool.gpus:
                pool.owner = next((other for other in self._pools if _may_share_gpus(pool, other)), pool).owner
                self._ask_for_gpus(pool)
            else:
                pool.add_executors(self._executors)
            self._pools.append(pool)

    def most_busy(self, pool: Pool) -> int:
        """How many of the pool's executors may run at once: its even share of the cores, or all that others leave.

        A loader that has forked its program has been promised its own number of executors, as under PyTorch.
        """
        if len(self._pools) == 1 or not _shares_cores(pool):
            return self._executors
        others = [
            count for other in self._pools if other is not pool and _shares_cores(other) and (count := other.busy_count)
        ]
        return max(divide_up(self._executors, len(others) + 1), self._executors - sum(others))

    def remove(self, task: LocalTask) -> None:
        for pool in self._of_task.pop(task.id):
            self._pools.remove(pool)
            self._ask_at.pop(pool, None)
            pool.stop()
            self._ending.append(pool)
            if pool.gpus and all(other.owner != pool.owner for other in self._pools):
                self._queue.append(commands.MarkGpusStopping(pool.owner))
            self.release_if_ended(pool)

    def release_if_ended(self, pool: Pool) -> None:
        if pool in self._ending and not any(executor.has_process for executor in pool.executors):
            self._ending.remove(pool)
            if pool.gpus and all(other.owner != pool.owner for other in (*self._pools, *self._ending)):
                self._queue.append(commands.ReleaseGpus(pool.owner))

    def tick(self) -> None:
        now = self._context.clock()
        for pool in [pool for pool, ask_at in self._ask_at.items() if ask_at <= now]:
            del self._ask_at[pool]
            self._ask_for_gpus(pool)

    # GPUs

    def _ask_for_gpus(self, pool: Pool) -> None:
        self._queue.append(commands.AssignGpus(pool.number, pool.owner, pool.gpus))

    def gpus_assigned(self, number: int, answer: Assignment | DataServiceError) -> Pool | None:
        """Returns the pool, unless it has been retired meanwhile."""
        pool = next((pool for pool in self._pools if pool.number == number), None)
        if pool is None:
            return None
        if isinstance(answer, DataServiceError):
            level = logging.DEBUG if pool.refusal else logging.INFO
            pool.refusal = f"the worker at {self._context.worker_address}: {answer}"
            self._queue.append(commands.Log(level, pool.refusal))
            self._ask_at[pool] = self._context.clock() + _ASK_AGAIN_SECONDS
        else:
            pool.refusal = ""
            pool.devices = [gpu.uuid for gpu in answer.allowed]
            pool.add_executors(1)
        _note_grant_in_task(pool)
        return pool


def _shares_cores(pool: Pool) -> bool:
    return not pool.gpus and not pool.task.description.dataset.template


def _may_share_gpus(pool: Pool, other: Pool) -> bool:
    """The loaders of one program, or of one set of files, need an executor each, but no further GPU."""
    ours = pool.task.description.dataset.environment
    theirs = other.task.description.dataset.environment
    is_same_program = bool(ours.program) and ours.program == theirs.program
    return pool.gpus == other.gpus and (is_same_program or ours.key == theirs.key)


def _note_grant_in_task(pool: Pool) -> None:
    """Its sessions pass it on to the dispatcher."""
    grants = pool.task.gpus
    if pool.devices:
        grants.granted.append(pool.gpus)
        grants.refused.pop(pool.gpus, None)
    else:
        grants.refused[pool.gpus] = pool.refusal
