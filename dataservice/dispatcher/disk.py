"""Writes files that survive a crash, and that only their user can read."""

import os
from collections.abc import Iterable
from pathlib import Path

from dataservice import atomic_file
from dataservice.errors import Unavailable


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
    return path.with_name(path.name + atomic_file.DRAFT_SUFFIX)


def replace(path: Path, chunks: Iterable[bytes], size: int) -> None:
    """Gives the file all of its new content, or raises and leaves it as it was. The caller syncs the directory."""
    with atomic_file.writing(path, mode=0o600, sync=True, draft=draft_of(path)) as file:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)  # to fail before the writing, not after most of it
        file.writelines(chunks)


def unwritable(work_dir: Path, error: OSError) -> Unavailable:
    return Unavailable(
        f"the dispatcher cannot write to its work directory {work_dir}: {error.strerror}. "
        "Make room there, or mend the disk, and it goes on by itself"
    )
