"""The steps of a DataLoader: one gives each batch's indices from a sampler, and one fetches the batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dataservice import pickling
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS, Positions
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.step import Step


@dataclass(eq=False, kw_only=True, repr=False)
class Sampled(Step):
    """The sampler stays in the training program, which sends its *order* part by part, one entry to a split.

    In the variant for a part, `carried` is the number of entries, their checksum, and the number of earlier rounds.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.order: Sequence[bytes] = ()
        self.order_from = 0

    @property
    def label(self) -> str:
        return "sampler"

    @property
    def has_code(self) -> bool:
        return True

    @property
    def splits_before(self) -> int:
        return int(self.carried[2]) if self.carried else 0

    def _measure(self) -> int:
        return int(self.carried[0]) if self.carried else ENDLESS

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        for position in positions.tolist():
            number, checksum, indices = pickling.loads(self.order[position - self.order_from])
            # Not by the part, which depends on ranks and resumes. Ranks with other indices get other draws.
            seeding.seed_split(scope.address._replace(shard=checksum), number)
            yield indices


def entry(number: int, checksum: int, indices: Any) -> bytes:
    """For the epoch's batch of this number."""
    return pickling.dumps((number, checksum, indices))


class Fetch(Map):
    """`code[0](indices, arena, label)` gives the batch or a Failure, since it knows which sample failed."""

    @property
    def label(self) -> str:
        return f"fetch({self.name})"

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        fetch = self.code[0]
        arena = scope.arena if self.writes_output else None
        label = self.label
        return (fetch(indices, arena, label) for indices in self.input.read(positions, scope))
