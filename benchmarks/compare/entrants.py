"""Who takes part, and where each one's set-up is."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, Literal

from benchmarks.compare.meter import Epochs
from benchmarks.compare.workloads import Bulk, Latency, Text, Workload


@dataclasses.dataclass(frozen=True)
class Entrant:
    title: str
    role: Literal["limit", "peer", "ours"]
    packages: tuple[str, ...]
    on_samples: str | None
    """The module and function that set it up, which only its own process imports."""
    on_text: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    needs_isolation: bool = False
    """It would call other hosts, or listen on every interface."""
    warm_up_epochs: int = 0
    text_has_epochs: bool = True
    slow_to_start: bool = False
    cannot_run: tuple[type[Workload], ...] = ()
    only_by_default: type[Workload] | None = None
    """It runs the other workloads only if it is asked for by name."""

    def set_up_for(self, workload: type[Workload]) -> str | None:
        if workload in self.cannot_run:
            return None
        return self.on_text if workload is Text else self.on_samples

    def start(self, work: Workload) -> Epochs:
        module, function = str(self.set_up_for(type(work))).split(".")
        set_up: Callable[..., Epochs] = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return set_up(work, **self.options)


def _over(title: str, transport: str) -> Entrant:
    return Entrant(
        title, "ours", (), "sample_loaders.dataservice", options={"transport": transport}, only_by_default=Bulk
    )


ENTRANTS = {
    "limit": Entrant("Limit", "limit", (), "ring.ring", "text_loaders.tokenizer_alone"),
    "dataloader": Entrant("DataLoader", "peer", ("torch",), "sample_loaders.dataloader"),
    "grain": Entrant("Grain", "peer", ("grain",), "sample_loaders.grain", "text_loaders.grain", text_has_epochs=False),
    "spdl": Entrant("SPDL", "peer", ("spdl",), "sample_loaders.spdl"),
    "ray": Entrant(
        "Ray Data",
        "peer",
        ("ray",),
        "sample_loaders.ray_data",
        "text_loaders.ray_data",
        needs_isolation=True,
        slow_to_start=True,
        warm_up_epochs=1,  # its workers start, and its object store is first touched, well after the first batch
    ),
    "tf": Entrant(
        "tf.data service",
        "peer",
        ("tensorflow",),
        "tf_service.tf_service",
        needs_isolation=True,
        slow_to_start=True,
        cannot_run=(Latency,),  # its workers cannot run Python
    ),
    "huggingface": Entrant("Hugging Face", "peer", ("datasets", "torch"), None, "text_loaders.hugging_face"),
    "dataservice": Entrant("dataservice", "ours", (), "sample_loaders.dataservice", "text_loaders.dataservice"),
    "tcp": _over("over TCP", "tcp"),
    "grpc": _over("over gRPC", "grpc"),
}
