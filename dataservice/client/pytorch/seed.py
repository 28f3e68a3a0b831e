"""A DataLoader's seed: given, taken from a state, or drawn as PyTorch draws its workers' seed."""

import collections
import logging
import time
from typing import Any

import torch

from dataservice._native.keys import derive
from dataservice.errors import DeadlineExceeded
from dataservice.integrations.announcements import ValueAnnouncements, value_announcements_of
from dataservice.integrations.world import World, current_world
from dataservice.wait_reports import WaitReports

logger = logging.getLogger("dataservice")

_SEEDS = 2**32  # so that `np.random.seed(ds.context().seed)` works
_WAIT_SECONDS = 1800.0
_POLL_SECONDS = 0.005

_loaders: collections.Counter[str] = collections.Counter()


def draw(generator: torch.Generator | None) -> int:
    """What each of PyTorch's iterators draws first."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class LoaderSeed:
    """With `is_common`, all ranks take rank 0's seed. Otherwise each keeps its own, and a state holds them all.

    Ranks tell each other their seeds through their process group. Those that have none take 0. They know a loader by
    `kind`, and by how many of that kind they have made before.
    """

    def __init__(self, given: int | None, is_common: bool, kind: str, timeout: float | None) -> None:
        self.given = given
        self._is_common = is_common
        self._timeout = timeout or _WAIT_SECONDS
        name = f"seed {'common' if is_common else 'own'} {kind}"
        _loaders[name] += 1
        self._name = f"{name} {_loaders[name]}"
        self._drawn: int | None = None
        self._world: World | None = None
        """The one in which `_by_rank` was learnt. None for the seeds of a state."""
        self._by_rank: dict[int, int] = {}
        self._announcements: ValueAnnouncements | None = None
        self._is_unspent = False
        """Whether the draw of the seed stands for that of the next epoch."""
        self._is_drawn_ahead = False
        self.has_begun_epoch = False
        self._reseeded: dict[int, int] = {}
        """By the seed that the program gave its generator just before an epoch: the first such epoch."""
        self._repeated: list[int] | None = None
        """The latest of those pairs that came a second time."""

    def fresh_seed(self, generator: torch.Generator | None) -> int | None:
        """The generator's seed, if nothing has been drawn since it was seeded and this loader depends on it."""
        if self.given is not None or (self._is_common and current_world().size > 1):
            return None
        generator = generator or torch.default_generator
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return generator.initial_seed() if torch.equal(fresh.get_state(), generator.get_state()) else None

    def repeated_epoch(self, fresh_seed: int | None, epoch: int) -> int | None:
        """The earlier epoch that began with the same fresh seed. PyTorch would give its order and draws again."""
        if fresh_seed is None or self._reseeded.setdefault(fresh_seed, epoch) == epoch:
            return None
        self._repeated = [fresh_seed, self._reseeded[fresh_seed]]
        return self._reseeded[fresh_seed]

    def value(self, generator: torch.Generator | None, advances: bool = True) -> int:
        """Draws it if need be. Without `advances`, the generator stays as it is, because a sampler reads it too."""
        if self.given is not None:
            return self.given
        world = current_world()
        if self._drawn is None and not self._by_rank:
            self._drawn = draw(generator if advances else generator.clone_state()) % _SEEDS  # type: ignore[union-attr]
            self._is_unspent = advances
        if not self._by_rank or self._world not in (None, world):
            self._announce(world)
        if self._is_common or len(set(self._by_rank.values())) == 1:
            return self._first_ranks()
        return self._by_rank.get(world.rank, derive(self._first_ranks(), world.rank) % _SEEDS)

    def draw_for_epoch(self, generator: torch.Generator | None, is_persistent: bool) -> None:
        """Moves the generator on as PyTorch does when it starts workers, so that later draws are the same."""
        if not (self._is_unspent or self._is_drawn_ahead or (is_persistent and self.has_begun_epoch)):
            draw(generator)
        self._is_unspent = self._is_drawn_ahead = False
        self.has_begun_epoch = True

    def draw_ahead(self, is_persistent: bool) -> None:
        """At `iter()`, where PyTorch draws from the global generator. It stands for the next `draw_for_epoch`."""
        self._is_drawn_ahead = False
        self.draw_for_epoch(None, is_persistent)
        self._is_drawn_ahead = True

    def _announce(self, world: World) -> None:
        assert self._drawn is not None
        self._announcements = value_announcements_of(world) if world.size > 1 else None
        self._by_rank = {world.rank: self._drawn if world.size == 1 or self._announcements else 0}
        self._world = World(-1)  # until it is known, in case the wait is interrupted
        if self._announcements is not None:
            self._announcements.publish(self._name, self._drawn)
            if self._is_common and world.rank:
                self._by_rank = {0: self._await_first_rank(self._announcements)}
        self._world = world

    def _await_first_rank(self, announcements: ValueAnnouncements) -> int:
        began = time.monotonic()
        reports = WaitReports(began)
        while 0 not in (seeds := announcements.published(self._name)):
            now = time.monotonic()
            cause = "this DataLoader takes its seed from rank 0, which has not begun it. With seed=, no rank waits"
            if now - began > self._timeout:
                raise DeadlineExceeded(f"no seed came within {self._timeout:g} s: {cause}")
            if reports.is_due(now):
                logger.warning("waiting for %.0f s: %s", now - began, cause)
            time.sleep(_POLL_SECONDS)
        return seeds[0]

    def _first_ranks(self) -> int:
        return self._by_rank[min(self._by_rank)]

    def memo(self) -> dict[str, Any]:
        """After `value`. It is the same on all ranks that have taken a step together."""
        if self.given is not None:
            return {"seed": self.given}
        lacks_ranks = self._world is not None and len(self._by_rank) < self._world.size
        if self._announcements is not None and lacks_ranks and not self._is_common:
            self._by_rank |= self._announcements.published(self._name)
        memo: dict[str, Any] = {"seed": self._first_ranks()}
        if len(set(self._by_rank.values())) > 1:
            memo["seeds"] = sorted(self._by_rank.items())
        if self._repeated is not None and current_world().size == 1:
            memo["repeated"] = self._repeated
        return memo

    def restore(self, memo: dict[str, Any]) -> None:
        if self.given is None and memo.get("seed") is not None:
            self._by_rank = dict(memo.get("seeds") or [(0, memo["seed"])])
            self._world = self._announcements = None
            self._is_unspent = self._is_drawn_ahead = False
            self._repeated = memo.get("repeated")
            self._reseeded = {self._repeated[0]: self._repeated[1]} if self._repeated else {}
