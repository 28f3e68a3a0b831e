"""Takes a work directory for this process alone, and reads what the last dispatcher left in it."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from dataservice._protos.types_pb2 import Secrets
from dataservice.dataset.plan.plan import Plan
from dataservice.dispatcher import disk
from dataservice.dispatcher.blob_folder import BlobFolder
from dataservice.dispatcher.journal_file import JournalFile
from dataservice.dispatcher.state import State
from dataservice.errors import DataServiceError, FailedPrecondition
from dataservice.wire import lost_variables, secret_parts

_HOLDER_BYTES = 512


class WorkDir:
    """Everything is read and checked before anything is changed. The lock lasts until the process ends."""

    def __init__(self, path: Path) -> None:
        self.journal = JournalFile(path / "journal")
        self.blobs = BlobFolder(path / "blobs")
        self.secrets: dict[str, Secrets] = {}
        """By dataset id: what a journal of version 1 held, and the disk no longer does."""
        try:
            disk.make_directory(path)
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):  # the files in it may still be writable
                raise PermissionError(errno.EACCES, "it is not writable")
            with _locking(path):
                self.state = self.journal.read()
                _check_readable(self.state, path)
                datasets = self.state.datasets.values()
                self.blobs.read({blob.digest for dataset in datasets for blob in dataset.definition.blobs})
                self.blobs.recover()
                self.journal.recover()
                if self.journal.version == 1:
                    self.secrets = _take_variables(self.state)
                    self.journal.upgrade(self.state)
        except OSError as error:
            problem = os.strerror(errno.ENOTDIR) if isinstance(error, FileExistsError) else error.strerror
            culprit = "" if error.filename in (None, str(path)) else f" ({error.filename})"
            raise FailedPrecondition(
                f"cannot use {path} as the work directory: {problem}{culprit}. "
                "Give a directory that this user can write to, on a disk with room"
            ) from None


def _take_variables(state: State) -> dict[str, Secrets]:
    """Moves the variables and arguments out of the definitions of version 1. Each dataset keeps its id."""
    taken = {}
    for dataset_id, dataset in state.datasets.items():
        definition = dataset.definition
        environment = definition.environment
        secrets = Secrets(variables=environment.variables, arguments=environment.arguments)
        secret_parts.assign_id(secrets)
        if secrets.id:
            environment.ClearField("variables")
            environment.ClearField("arguments")
            definition.secrets_id = secrets.id
            definition.variable_checksums.CopyFrom(lost_variables.checksums_of(secrets))
            taken[dataset_id] = secrets
    return taken


def _check_readable(state: State, path: Path) -> None:
    for dataset_id, dataset in state.datasets.items():
        try:
            Plan.from_outline(dataset.definition.outline)
        except DataServiceError as error:
            raise FailedPrecondition(
                f"cannot restore the dataset {dataset_id} from {path}: {error}. "
                "Run the release that registered it, or use another work directory"
            ) from None


@contextlib.contextmanager
def _locking(path: Path) -> Iterator[None]:
    """Keeps the lock unless the block raises."""
    with contextlib.ExitStack() as undo:
        descriptor = disk.open_private(path / "dispatcher.lock", os.O_RDWR)
        undo.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(descriptor, _HOLDER_BYTES, 0).decode(errors="replace").strip()
            raise FailedPrecondition(
                f"the work directory {path} is in use by another dispatcher ({holder or 'which has not signed it'}). "
                "Stop that one, or give this one its own directory"
            ) from None
        undo.callback(_sign, descriptor, os.pread(descriptor, _HOLDER_BYTES, 0))
        _sign(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield
        undo.pop_all()


def _sign(descriptor: int, holder: bytes) -> None:
    with contextlib.suppress(OSError):  # a full disk must not prevent a restart
        disk.write_at(descriptor, holder, 0)
        os.ftruncate(descriptor, len(holder))
