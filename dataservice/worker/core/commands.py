"""What the core asks its shell to do. A command's docstring names the event that answers it, if there is one."""

import collections
from typing import NamedTuple, TypeAlias

from dataservice._protos import executor_pb2
from dataservice._protos.dispatcher_pb2 import GetSplitRequest
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.wire.messages import Selection

# A command names its subject by a number, which is never used twice in one process.
FileId: TypeAlias = int
ReaderId: TypeAlias = int
ExecutorId: TypeAlias = int


class SlotAddress(NamedTuple):
    file: FileId
    number: int


# A task's memory file


class AddSlot(NamedTuple):
    slot: SlotAddress
    has_own_file: bool


class FreeSlotMemory(NamedTuple):
    """The slot's bytes from `start` on become zeros."""

    slot: SlotAddress
    start: int


class WriteSlot(NamedTuple):
    slot: SlotAddress
    data: bytes


class CheckBorrowers(NamedTuple):
    """Finds out which of them have neither a descriptor nor a mapping of the file. Answered by `borrowers_checked`."""

    file: FileId
    borrowers: list[int]


class CloseFile(NamedTuple):
    file: FileId


# Readers


class Send(NamedTuple):
    reader: ReaderId
    response: GetElementResponse


class SendFrame(NamedTuple):
    """Sends a copy of the selection, or else of what the response's part picks. Answered by `frame_sent`."""

    reader: ReaderId
    response: GetElementResponse
    slot: SlotAddress
    size: int
    selection: Selection | None


class ShareFile(NamedTuple):
    """Sends a descriptor that holds the lock of this borrower. Answered by `file_shared`."""

    reader: ReaderId
    task_id: int
    file: FileId
    borrower: int


class ForgetReader(NamedTuple):
    """The last command for this reader."""

    reader: ReaderId


# Executors


class StartExecutor(NamedTuple):
    """Answered by `executor_ended`, whenever the process ends. The first of a pool also starts the pool's template.

    The executor is sent the message, and then the descriptors of the task's memory file and of its blobs.
    """

    executor: ExecutorId
    pool: int
    gpus: list[str]
    message: executor_pb2.Command
    file: FileId


class StopExecutor(NamedTuple):
    executor: ExecutorId


class StopTemplate(NamedTuple):
    """The pool wants no further executor. The template ends with the last one that it has forked."""

    pool: int


class StartRun(NamedTuple):
    """Answered by `run_ended`."""

    executor: ExecutorId
    message: executor_pb2.Command
    slot: SlotAddress


class TellExecutor(NamedTuple):
    executor: ExecutorId
    message: executor_pb2.Command


class RequestStack(NamedTuple):
    """Has the executor write its stack to its crash record."""

    executor: ExecutorId


class ReadStack(NamedTuple):
    """Answered by `stack_read`."""

    executor: ExecutorId


# GPUs


class AssignGpus(NamedTuple):
    """Answered by `gpus_assigned`."""

    pool: int
    owner: str
    gpus: int


class MarkGpusStopping(NamedTuple):
    owner: str


class ReleaseGpus(NamedTuple):
    owner: str


# Others


class CallGetSplit(NamedTuple):
    """Answered by `leased`."""

    call: int
    request: GetSplitRequest


class Log(NamedTuple):
    level: int
    text: str


FileCommand: TypeAlias = AddSlot | FreeSlotMemory | WriteSlot | CheckBorrowers | CloseFile
ReaderCommand: TypeAlias = Send | SendFrame | ShareFile | ForgetReader
ExecutorCommand: TypeAlias = (
    StartExecutor | StopExecutor | StopTemplate | StartRun | TellExecutor | RequestStack | ReadStack
)
GpuCommand: TypeAlias = AssignGpus | MarkGpusStopping | ReleaseGpus
Command: TypeAlias = FileCommand | ReaderCommand | ExecutorCommand | GpuCommand | CallGetSplit | Log
Commands: TypeAlias = collections.deque[Command]
