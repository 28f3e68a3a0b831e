"""Writes files that survive a crash, and that only their user can read."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from dataservice.errors import Unavailable

DRAFT_SUFFIX = ".draft"


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def make_directory(path: Path) -> None:
    if not path.is_dir():
        created = [path, *(parent for parent in path.parents if not parent.exists())]
        path.mkdir(0o700, parents=True, exist_ok=True)
        for directory in created:
            sync(directory.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], offset + written)


def draft_of(path: Path) -> Path:
    return path.with_name(path.name + DRAFT_SUFFIX)


def replace(path: Path, chunks: Iterable[bytes], size: int) -> None:
    """Gives the file all of its new content, or raises and leaves it as it was. The caller syncs the directory."""
    draft = draft_of(path)
    try:
        with open(open_private(draft, os.O_WRONLY | os.O_TRUNC), "wb") as file:
            if size and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)  # to fail before the writing, not after most of it
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def unwritable(work_dir: Path, error: OSError) -> Unavailable:
    return Unavailable(
        f"the dispatcher cannot write to its work directory {work_dir}: {error.strerror}. "
        "Make room there, or mend the disk, and it goes on by itself"
    )
