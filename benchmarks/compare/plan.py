"""Decides which runs a comparison makes."""

import dataclasses

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.results import Results
from benchmarks.compare.workloads import WORKLOADS

CONTENDER = 0.75
"""A peer that is slow to start runs again only if it has reached this share of the best peer's rate."""


@dataclasses.dataclass(frozen=True)
class Plan:
    workloads: list[str]
    loaders: list[str] | None
    """Those that were asked for by name, which then run every workload that they can, in every round."""
    rounds: int
    seconds: float
    load: float
    tokenizer: str

    def entrants(self, workload: str) -> list[str]:
        kind = WORKLOADS[workload]
        names = self.loaders or [name for name, one in ENTRANTS.items() if one.only_by_default in (None, kind)]
        return [name for name in names if ENTRANTS[name].set_up_for(kind)]

    def repeated(self, workload: str, so_far: Results) -> list[str]:
        """Who runs again. Otherwise half the time would go to starting peers that are far behind."""
        rates = so_far.peers(workload)

        def worth_it(loader: str) -> bool:
            if so_far.trouble(workload, loader):
                return False
            if self.loaders or not ENTRANTS[loader].slow_to_start:
                return True
            return rates[loader] >= CONTENDER * max(rates.values())

        return list(filter(worth_it, self.entrants(workload)))
