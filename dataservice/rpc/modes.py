"""How the workers of a job, and its clients, share an epoch."""

import enum
from typing import TYPE_CHECKING

from dataservice.errors import InvalidArgument

if TYPE_CHECKING:
    from dataservice._protos.dispatcher_pb2 import GetOrCreateJobRequest

COPY_BITS = 20
"""In a job's claim table, each copy of an epoch has a key of its own, whose low bits are the copy."""


class ProcessingMode(enum.Enum):
    DISTRIBUTED_EPOCH = 1
    """The workers share one copy of each epoch."""
    PARALLEL_EPOCHS = 2
    """Each worker adds one copy of each epoch, with a seed of its own."""

    @classmethod
    def parse(cls, mode: "str | int | ProcessingMode | None") -> "ProcessingMode":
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
