"""A worker's pools of executors: which one a task joins, when one ends, and the GPUs that some of them own."""

import logging
from collections.abc import Callable, Iterator
from typing import Protocol

from dataservice._protos.dispatcher_pb2 import GpuUse, WorkerInfo
from dataservice._protos.types_pb2 import Environment
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError
from dataservice.worker.pool import Executor, Pool, Process
from dataservice.worker.task import Task

logger = logging.getLogger("dataservice.worker")

_IDLE_SECONDS = 60.0
_ASK_AGAIN_SECONDS = 5.0


class Granter(Protocol):
    """None of its methods waits. The answer to `assign` comes to `Pools.granted`."""

    def assign(self, pool: Pool) -> None: ...
    def mark_stopping(self, owner: str) -> None: ...
    def release(self, owner: str) -> None: ...
    def uses(self, granted: set[str]) -> list[GpuUse]: ...


class Pools:
    """Tasks of one environment share its pool for the CPU, and one for each number of GPUs."""

    def __init__(
        self, info: WorkerInfo, spawn: Callable[[Executor], Process], clock: Callable[[], float], granter: Granter
    ) -> None:
        self._info, self._spawn, self._clock, self._granter = info, spawn, clock, granter
        self._pools: list[Pool] = []
        self._ending: list[Pool] = []
        """Retired, with a process that may still hold GPU memory."""
        self._add_pool(0, "")
        self._of_task: dict[int, list[Pool]] = {}
        self._ask_at: dict[Pool, float] = {}

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._pools)

    def of(self, task: Task) -> list[Pool]:
        """The one for the CPU comes first."""
        return self._of_task[task.id]

    def _add_pool(self, gpus: int, program: str) -> Pool:
        pool = Pool(self._info.address, self._spawn, self._clock, gpus)
        if gpus:  # a program whose files have changed needs a fresh executor, but no further GPU
            siblings = (one for one in self._pools if program and (one.gpus, one.program) == (gpus, program))
            pool.name, pool.program = next(siblings, pool).name, program
            self._granter.assign(pool)
        else:
            pool.staff(self._info.executors)
        self._pools.append(pool)
        return pool

    def add(self, task: Task) -> None:
        environment, counts = task.dataset.environment, sorted({0, *(stage.gpus for stage in task.plan.stages)})
        self._of_task[task.id] = [self._find(environment, gpus) for gpus in counts]
        for pool in self.of(task):
            pool.environment = environment.key
            pool.tasks.append(task)
            self._tell(pool)

    def _find(self, environment: Environment, gpus: int) -> Pool:
        for pool in self._pools:
            if pool.gpus == gpus and pool.environment in (environment.key, None):
                return pool
        self._retire([pool for pool in self._pools if not pool.tasks and not gpus])
        return self._add_pool(gpus, environment.program)

    def remove(self, task: Task) -> None:
        for pool in self._of_task.pop(task.id):
            pool.remove(task)
            if pool.gpus and not pool.tasks:  # others may be waiting for them
                self._retire([pool])

    def _retire(self, pools: list[Pool]) -> None:
        for pool in pools:
            self._pools.remove(pool)
            self._ask_at.pop(pool, None)
            pool.stop()
            if pool.gpus:
                self._ending.append(pool)
                if all(other.name != pool.name for other in self._pools):
                    self._granter.mark_stopping(pool.name)
                self.release_if_ended(pool)

    def release_if_ended(self, pool: Pool) -> None:
        if pool in self._ending and not any(executor.process for executor in pool.executors):
            self._ending.remove(pool)
            if all(other.name != pool.name for other in (*self._pools, *self._ending)):
                self._granter.release(pool.name)

    def granted(self, pool: Pool, answer: Assignment | DataServiceError) -> None:
        if pool not in self._pools:
            return
        if isinstance(answer, DataServiceError):
            refusal = f"the worker at {self._info.address}: {answer}"
            logger.log(logging.DEBUG if pool.refusal else logging.INFO, "%s", refusal)
            pool.refusal, self._ask_at[pool] = refusal, self._clock() + _ASK_AGAIN_SECONDS
        else:
            pool.refusal, pool.devices = "", [gpu.uuid for gpu in answer.allowed]
            pool.staff(1)
        self._tell(pool)

    @staticmethod
    def _tell(pool: Pool) -> None:
        for task in pool.tasks if pool.gpus else ():
            if pool.devices and pool.gpus not in task.gpus.granted:
                task.gpus.granted.append(pool.gpus)
                task.gpus.refused.pop(pool.gpus, None)
            elif pool.refusal:
                task.gpus.refused[pool.gpus] = pool.refusal

    def gpu_uses(self) -> list[GpuUse]:
        return self._granter.uses({uuid for pool in self._pools for uuid in pool.devices})

    def tick(self) -> None:
        now = self._clock()
        idle = [pool for pool in self._pools if not pool.tasks and now - pool.idle_since > _IDLE_SECONDS]
        self._retire(idle[: len(self._pools) - 1])
        for pool in [pool for pool, at in self._ask_at.items() if at <= now]:
            del self._ask_at[pool]
            self._granter.assign(pool)

    def stop(self) -> None:
        self._retire(list(self._pools))
