"""A worker's pools of executors: which one a task joins, when one ends, and the GPUs that some of them own."""

import logging
from collections.abc import Iterator

from dataservice._protos.types_pb2 import Environment
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError
from dataservice.worker.core import commands
from dataservice.worker.core.pool import Pool, PoolContext
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.task import LocalTask

_IDLE_SECONDS = 60.0
_ASK_AGAIN_SECONDS = 5.0


class Pools:
    """Tasks of one environment share its pool for the CPU, and one for each number of GPUs."""

    def __init__(self, context: PoolContext, executors: int) -> None:
        self._context = context
        self._queue = context.queue
        self._executors = executors
        self._pools: list[Pool] = []
        self._ending: list[Pool] = []
        """Retired, with a process that may still hold GPU memory."""
        self._of_task: dict[int, list[Pool]] = {}
        self._ask_at: dict[Pool, float] = {}
        """When to ask again for the GPUs that were refused."""
        self._add_pool(0, "")

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def of(self, task: LocalTask) -> list[Pool]:
        """The pool for the CPU comes first."""
        return self._of_task[task.id]

    def _add_pool(self, gpus: int, program: str) -> Pool:
        pool = Pool(self._context, gpus)
        if gpus:  # a program whose files have changed needs a fresh executor, but no further GPU
            siblings = (other for other in self._pools if program and (other.gpus, other.program) == (gpus, program))
            pool.owner = next(siblings, pool).owner
            pool.program = program
            self._ask_for_gpus(pool)
        else:
            pool.start_executors(self._executors)
        self._pools.append(pool)
        return pool

    def add(self, task: LocalTask, sessions: dict[int, LocalSession]) -> None:
        environment = task.description.dataset.environment
        gpu_counts = sorted({0, *(stage.gpus for stage in task.plan.stages)})
        self._of_task[task.id] = [self._find(environment, gpus) for gpus in gpu_counts]
        for pool in self.of(task):
            pool.environment = environment.key
            pool.tasks[task] = sessions
            _note_grant_in_tasks(pool)

    def _find(self, environment: Environment, gpus: int) -> Pool:
        for pool in self._pools:
            if pool.gpus == gpus and pool.environment in (environment.key, None):
                return pool
        if not gpus:
            self._retire([pool for pool in self._pools if not pool.tasks])
        return self._add_pool(gpus, environment.program)

    def remove(self, task: LocalTask) -> None:
        for pool in self._of_task.pop(task.id):
            pool.remove(task)
            if pool.gpus and not pool.tasks:  # others may be waiting for the GPUs
                self._retire([pool])

    def _retire(self, pools: list[Pool]) -> None:
        for pool in pools:
            self._pools.remove(pool)
            self._ask_at.pop(pool, None)
            pool.stop()
            if pool.gpus:
                self._ending.append(pool)
                if all(other.owner != pool.owner for other in self._pools):
                    self._queue.append(commands.MarkGpusStopping(pool.owner))
                self.release_if_ended(pool)

    def tick(self) -> None:
        now = self._context.clock()
        idle = [pool for pool in self._pools if not pool.tasks and now - pool.idle_since > _IDLE_SECONDS]
        self._retire(idle[: len(self._pools) - 1])
        for pool in [pool for pool, ask_at in self._ask_at.items() if ask_at <= now]:
            del self._ask_at[pool]
            self._ask_for_gpus(pool)

    def stop(self) -> None:
        self._retire(list(self._pools))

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
            pool.start_executors(1)
        _note_grant_in_tasks(pool)
        return pool

    def release_if_ended(self, pool: Pool) -> None:
        if pool in self._ending and not any(executor.has_process for executor in pool.executors):
            self._ending.remove(pool)
            if all(other.owner != pool.owner for other in (*self._pools, *self._ending)):
                self._queue.append(commands.ReleaseGpus(pool.owner))


def _note_grant_in_tasks(pool: Pool) -> None:
    """Their sessions pass it on to the dispatcher."""
    if not pool.gpus:
        return
    for task in pool.tasks:
        if pool.devices and pool.gpus not in task.gpus.granted:
            task.gpus.granted.append(pool.gpus)
            task.gpus.refused.pop(pool.gpus, None)
        elif pool.refusal:
            task.gpus.refused[pool.gpus] = pool.refusal
