"""Writes a file so that readers see all of its content or none, even if the writer is killed."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import BinaryIO

DRAFT_SUFFIX = ".draft"

FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def writing(
    path: FilePath,
    *,
    mode: int = 0o666,
    sync: bool = False,
    overwrite: bool = True,
    draft: FilePath | None = None,
    folder: int | None = None,
) -> Iterator[BinaryIO]:
    """Gives a draft file, which becomes `path` when the block ends. After an exception, `path` is as it was.

    Args:
        path: The file to write.
        mode: The permissions of the file, before the umask.
        sync: Whether the content must be on the disk before it appears. The caller syncs the directory.
        overwrite: Whether to replace an existing file. If not, the first of several writers wins.
        draft: The path of the draft, for a caller that is the only writer. By default it is a new name beside `path`.
        folder: The descriptor of a directory, if `path` is relative to one.
    """
    flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if draft is None else os.O_TRUNC)
    if draft is None:
        draft = os.path.join(os.path.dirname(path), uuid.uuid4().hex + DRAFT_SUFFIX)
    descriptor = os.open(draft, flags, mode, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(descriptor)
        if overwrite or not _link_unless_taken(draft, path, folder):
            os.replace(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)


def _link_unless_taken(draft: FilePath, path: FilePath, folder: int | None) -> bool:
    """Returns whether `path` exists afterwards. It does not if the file system has no hard links."""
    with contextlib.suppress(OSError):
        os.link(draft, path, src_dir_fd=folder, dst_dir_fd=folder)
    return os.access(path, os.F_OK, dir_fd=folder)
