"""Finds out whether several ranks read the same data, because the program has not said what each is to get.

Each rank announces digests of what it reads, where the other ranks can see them. No rank needs an answer, since a
loader may exist on one rank alone. A rank waits a moment for another rank's loader, so that usually all of them raise.
"""

import hashlib
import time
import warnings

from dataservice.dataset.plan.identity import identity_of
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.signature import digest_of
from dataservice.dataset.steps.index import Stride
from dataservice.errors import InvalidArgument
from dataservice.integrations.announcements import Announcements, announcements_of
from dataservice.integrations.world import World

_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.01
_ADVICE = 'Pass num_consumers="auto" to give each rank its share, or num_consumers=1 if every rank is to get all of it'

_unmatched_steps: set[str] = set()
"""The pipelines for which this process has waited in vain. A loader that is built in each epoch waits once."""


def _name(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def is_sharded(plan: Plan) -> bool:
    return any(isinstance(step, Stride) and step.stride > 1 for step in plan.steps)


def warn_of_same_data(world: World) -> None:
    warnings.warn(
        f"this is rank {world.rank} of {world.size}, and this loader gives the rank all of its dataset. Unless the "
        f"ranks have different datasets, they train on the same data. {_ADVICE}",
        stacklevel=5,
    )


class SameDataCheck:
    """For one loader. Ranks compare the loaders that have the same `birthplace`. A plan without code has an id."""

    def __init__(self, world: World, birthplace: str, plan: Plan, epoch: int, dataset_id: str) -> None:
        self._world = world
        self._announcements: Announcements = announcements_of(world)
        self._signature = digest_of(plan)
        self._loader = _name(birthplace)
        self._steps = _name(birthplace, self._signature)
        identity = dataset_id or identity_of(plan)
        self._data = _name(birthplace, identity, epoch) if identity else None
        self._has_begun = False

    def check(self) -> None:
        """At the start of each epoch. Raises if another rank has announced the same data."""
        if not self._has_begun:
            self._has_begun = True
            self._begin()
        self._refuse_same_data()

    def _begin(self) -> None:
        # In this order, so that whoever sees the last has the others too.
        for name in filter(None, (self._data, self._steps, self._loader)):
            self._announcements.add(name)
        has_answer = self._signature not in _unmatched_steps and self._wait_for(self._loader)
        self._refuse_same_data()
        if not has_answer:
            _unmatched_steps.add(self._signature)
        # Equal steps whose code differs, perhaps only in a captured argument, may still give the same data.
        if not has_answer or self._announcements.is_shared(self._steps):
            warn_of_same_data(self._world)

    def _wait_for(self, name: str) -> bool:
        """Whether another rank announces it in time."""
        deadline = time.monotonic() + (_WAIT_SECONDS if self._announcements.reach_others else 0)
        while not self._announcements.is_shared(name):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _refuse_same_data(self) -> None:
        if self._data is not None and self._announcements.is_shared(self._data):
            raise InvalidArgument(
                f"rank {self._world.rank} of {self._world.size} reads the same pipeline as another rank, so both "
                f"would train on the same data. {_ADVICE}"
            )
