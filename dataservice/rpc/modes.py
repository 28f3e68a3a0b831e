"""How the workers of a job, and its clients, share an epoch."""

import enum
from typing import TYPE_CHECKING

from dataservice.errors import InvalidArgument

if TYPE_CHECKING:
    from dataservice._protos.dispatcher_pb2 import GetOrCreateJobRequest

COPY_BITS = 20
"""In a job's claim table, each copy of an epoch has a key of its own, whose low bits are the copy."""


class ProcessingMode(enum.Enum):
    """How the workers of a job share an epoch. Any `processing_mode` argument also takes the name in lower case.

    Examples:
        >>> mode = ds.ProcessingMode.DISTRIBUTED_EPOCH
        >>> list(Dataset.range(3).distribute(processing_mode=mode, executors=0))
        [0, 1, 2]

    Attributes:
        DISTRIBUTED_EPOCH: The workers share one copy of each epoch. This is the default.
        PARALLEL_EPOCHS: Each worker adds one copy of each epoch, with a seed of its own. Elements come in no fixed
            order, so the loader has no `len()` and no state.
    """

    DISTRIBUTED_EPOCH = 1
    PARALLEL_EPOCHS = 2

    @classmethod
    def parse(cls, mode: "str | int | ProcessingMode | None") -> "ProcessingMode":
        """Finds a mode by its name or its number.

        Examples:
            >>> ds.ProcessingMode.parse("parallel_epochs")
            <ProcessingMode.PARALLEL_EPOCHS: 2>

        Args:
            mode: "distributed_epoch", "parallel_epochs", a mode's value, or a mode.

        Returns:
            The mode.

        Raises:
            InvalidArgument: `mode` is None or unknown.
        """
        for known in cls:
            if mode in (known, str(known)) or (type(mode) is int and mode == known.value):
                return known
        fault = f"unknown processing mode {mode!r}" if mode else "the processing mode is not set"
        raise InvalidArgument(f"{fault}. The valid ones are {' and '.join(map(str, cls))}")

    def __str__(self) -> str:
        return self.name.lower()


def is_claimed(job: "GetOrCreateJobRequest") -> bool:
    """Whether the job's clients claim its splits, first come, first served."""
    return job.HasField("job_key") and not job.job_key.of_dataset and not job.num_consumers
