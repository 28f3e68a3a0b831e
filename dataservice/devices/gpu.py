"""What is known of one GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LINK_KINDS = ("nvlink", "board", "switch", "switches", "host-bridge", "numa-node", "system", "unknown")
"""The closest first."""


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG instance of one. What the driver does not tell is None."""

    uuid: str
    index: int
    """As nvidia-smi counts. A MIG instance has its GPU's."""
    minor: int | None = None
    """The N of /dev/nvidiaN."""
    model: str | None = None
    numa_node: int | None = None
    bus: str | None = None
    instance: int | None = None
    """Which of its GPU's MIG instances it is."""
    aliases: tuple[str, ...] = field(default=(), repr=False)
    """For a MIG instance: its GPU's UUID, and its name in the form MIG-GPU-…/1/0."""
    links: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The kind of path to each other GPU, by UUID."""

    @property
    def name(self) -> str:
        return f"GPU:{self.index}" if self.instance is None else f"GPU:{self.index}/{self.instance}"

    def link_to(self, other: "Gpu") -> str:
        return self.links.get(other.uuid, "unknown")

    def distance_to(self, other: "Gpu") -> int:
        return LINK_KINDS.index(self.link_to(other))
