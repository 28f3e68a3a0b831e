"""How a loader reads an epoch from its job."""

from dataclasses import dataclass, replace

from dataservice.client.ranks import Share
from dataservice.dataset.plan.plan import Plan


@dataclass(frozen=True)
class ReadOptions:
    parallel: bool
    ordered: bool
    prefetch_bytes: int | None
    timeout: float | None
    share: Share
    shared: bool = False
    """Whether other clients may subscribe to the same session."""
    claiming: bool = False
    local_ranks: range | None = None
    """The ranks whose elements the job is to compute, if it can leave out those of the others."""

    def alone(self) -> "ReadOptions":
        """For a short reading of the whole sequence."""
        return replace(self, share=Share(), shared=False, prefetch_bytes=1, local_ranks=None)

    def ends_in_client(self, plan: Plan) -> bool:
        return plan.ends_in_client and not (self.shared or self.parallel)

    @property
    def unordered_by(self) -> str | None:
        """The option by which there is no one sequence."""
        if self.claiming:
            return "job_name without num_consumers"
        if self.parallel:
            return "parallel_epochs"
        return None if self.ordered else "ordered=False"
