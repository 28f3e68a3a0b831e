"""Says at which sample an executor died or is stuck, and turns repeated crashes into an error for the reader."""

from typing import NamedTuple

from dataservice import last_error, pickling
from dataservice._native.encode import FrameWriter
from dataservice._native.memory import Arena
from dataservice._protos import types_pb2
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.failure import Failure, name_samples
from dataservice.dataset.state.trace import size_row
from dataservice.errors import UserCodeError
from dataservice.worker.core.pool import Run

MAX_CRASHES = 3
"""At one sample."""

_MAX_CRASHES_ANYWHERE = 8
_OUTSIDE_USER_CODE = (executor_hook.STARTING, executor_hook.FETCHING)


class Death(NamedTuple):
    """What the shell has found out about an executor that has ended."""

    cause: str
    sample: int
    stack: str = ""
    error_text: str = ""
    """The error that ended it, if that was not in user code."""


def is_in_user_code(sample: int) -> bool:
    return sample not in _OUTSIDE_USER_CODE


def is_hopeless(crashes: tuple[int, ...]) -> bool:
    """Given the current sample of each death. A death before any user code ran is hardly the split's fault."""
    latest = crashes[-1]
    is_repeated = is_in_user_code(latest) and crashes.count(latest) >= MAX_CRASHES
    return is_repeated or len(crashes) >= _MAX_CRASHES_ANYWHERE


def place(run: Run, sample: int) -> str:
    if sample == executor_hook.IN_SETUP:
        return "while it loaded the dataset or ran setup()"
    if not is_in_user_code(sample):
        return f"in split {run.work.first} of stage {run.stream.address.stage}"
    return f"at {name_samples([sample])}"


def with_stack(text: str, stack: str) -> str:
    return f"{text}. Its stack, innermost call first:\n{stack}" if stack else text


def report(run: Run, death: Death) -> str:
    text = f"an executor {death.cause} {place(run, death.sample)}"
    return last_error.with_last_error(with_stack(text, death.stack), death.error_text)


def failure_frame(run: Run, death: Death, worker_address: str) -> tuple[bytes, types_pb2.Count]:
    """A frame that takes the place of the run's first split, and raises in the reader."""
    text = f"an executor of the worker at {worker_address} {death.cause}, {len(run.work.crashes)} times"
    error = UserCodeError(last_error.with_last_error(text, death.error_text))
    notes = types_pb2.Notes(failure=pickling.dumps(Failure(error, place(run, death.sample), death.stack)))
    arena = Arena()
    writer = FrameWriter(arena, run.stream.address, run.work.first, pickling.dumps)
    writer.end_split()
    size = writer.finish(notes.SerializeToString())
    count = types_pb2.Count(
        address=run.stream.address_message,
        first_split=run.work.first,
        splits=1,
        bytes=size,
        notes=notes,
        sizes=size_row([]),
    )
    return bytes(arena.view()), count
