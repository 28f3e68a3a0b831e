"""Says at which sample an executor died or is stuck."""

from dataservice import last_error, pickling
from dataservice._native.encode import FrameWriter
from dataservice._protos import types_pb2
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.failure import Failure, name_samples
from dataservice.dataset.state.trace import size_row
from dataservice.errors import UserCodeError
from dataservice.wire.messages import address_message
from dataservice.worker.pool import Run

MAX_CRASHES = 3
"""At one sample."""

_MAX_CRASHES_ANYWHERE = 8


def is_hopeless(crashes: tuple[int, ...]) -> bool:
    """Given the breadcrumb of each death. One that came before any user code ran is hardly the split's fault."""
    again = crashes.count(crashes[-1]) if crashes[-1] not in (executor_hook.STARTING, executor_hook.FETCHING) else 0
    return again >= MAX_CRASHES or len(crashes) >= _MAX_CRASHES_ANYWHERE


def place(run: Run, crumb: int) -> str:
    if crumb == executor_hook.IN_SETUP:
        return "while it loaded the dataset or ran setup()"
    if crumb in (executor_hook.STARTING, executor_hook.FETCHING):
        return f"in split {run.work.first} of stage {run.stream.address.stage}"
    return f"at {name_samples([crumb])}"


def with_stack(text: str, stack: str) -> str:
    return f"{text}. Its stack, innermost call first:\n{stack}" if stack else text


def write_crash(run: Run, what: str, stack: str, error_text: str) -> types_pb2.Count:
    """Fills the run's slot with a frame that raises in the reader."""
    crumb = run.work.crashes[-1]
    message = last_error.with_last_error(f"{what}, {len(run.work.crashes)} times", error_text)
    failure = Failure(UserCodeError(message), place(run, crumb), stack)
    notes = types_pb2.Notes(failure=pickling.dumps(failure))
    writer = FrameWriter(run.slot.file.arena(run.slot), run.stream.address, run.work.first, pickling.dumps)
    writer.end_split()
    size, address = writer.finish(notes.SerializeToString()), address_message(run.stream.address)
    return types_pb2.Count(
        address=address, first_split=run.work.first, splits=1, bytes=size, notes=notes, sizes=size_row([])
    )
