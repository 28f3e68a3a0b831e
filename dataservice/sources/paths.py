"""Turns paths, globs, brace patterns and directories into a list of files, in an order that never varies."""

import contextlib
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping

from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.errors import FailedPrecondition, InvalidArgument, NotFound
from dataservice.redaction import without_signature
from dataservice.sources import remote
from dataservice.sources.source_file import File, in_threads

_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")
_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")

Match = File | str
"""A file, or a directory's path."""


def list_files(paths: Paths, usual_name: str, storage_options: StorageOptions) -> list[File]:
    """Of a directory: the files whose names match the pattern `usual_name`, or all if none does."""
    files = []
    for match in matches(paths, storage_options):
        if isinstance(match, File):
            files.append(match)
            continue
        found = walk(match, lambda name: name.startswith((".", "_")), storage_options)
        if not found:
            shown = without_signature(match)
            raise NotFound(f"the directory {shown} holds no files, other than those that start with '.' or '_'")
        files += [file for file in found if re.search(usual_name, os.path.basename(file.path), re.I)] or found
    return files


def matches(paths: Paths, storage_options: StorageOptions) -> list[Match]:
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    if isinstance(paths, (set, frozenset)):
        raise TypeError("paths must have an order, which a set lacks. Pass sorted(paths)")
    given = [paths] if isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable) else list(paths)
    if not given:
        raise NotFound("the list of paths is empty")
    patterns = [pattern for path in given for pattern in _patterns(path)]

    def match(pattern: str) -> list[Match]:
        found = remote.match(pattern, storage_options) if _URL.match(pattern) else _match_locally(pattern)
        if not found:
            shown = without_signature(pattern) if _URL.match(pattern) else os.path.abspath(pattern)
            raise NotFound(f"no file matches {shown}" if glob.has_magic(shown) else f"{shown} does not exist")
        return found

    found = in_threads(match, patterns) if any(map(_URL.match, patterns)) else map(match, patterns)
    return [one for some in found for one in some]


def walk(directory: str, left_out: Callable[[str], bool], storage_options: StorageOptions) -> list[File]:
    """The files at any depth, by path, without the files and folders whose names are `left_out`."""
    if _URL.match(directory):
        return sorted(remote.walk(directory, left_out, storage_options))
    with _explaining_faults():
        return sorted(_walk_locally(directory, left_out, frozenset()))


def _patterns(path: object) -> list[str]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"a path must be a string or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path).removeprefix("file://"))
    if not text:
        raise InvalidArgument("a path is empty. For the working directory, write '.'")
    return [text] if os.path.lexists(text) else expand_braces(text)


def expand_braces(pattern: str) -> list[str]:
    """`{a,b}` and `{08..10}`, in the shell's order."""
    expanded = [""]
    position = 0
    for braces in _BRACES.finditer(pattern):
        first, last, listed = braces.groups()
        count = listed.count(",") + 1 if listed else abs(int(last) - int(first)) + 1
        if count * len(expanded) > MAX_SHARDS:
            shown = without_signature(pattern)
            raise InvalidArgument(f"{shown} names more than {MAX_SHARDS:,} files. Check its ranges")
        choices = listed.split(",") if listed else _numbers(first, last)
        expanded = [f"{start}{pattern[position : braces.start()]}{choice}" for start in expanded for choice in choices]
        position = braces.end()
    expanded = [start + pattern[position:] for start in expanded]
    if not position or not any(map(_BRACES.search, expanded)):
        return expanded
    return list(dict.fromkeys(inner for outer in expanded for inner in expand_braces(outer)))  # nested braces


def _numbers(first: str, last: str) -> list[str]:
    padded = any(end.startswith("0") and end != "0" for end in (first, last))
    width = max(len(first), len(last)) * padded
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]


@contextlib.contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FailedPrecondition(
            f"{error.filename} cannot be looked at ({error.strerror}), so the dataset would lack files. "
            "Make it readable, or give paths that leave it out"
        ) from None


def _glob(path: str, parts: list[str]) -> Iterator[str]:
    """What `parts` match below `path`, as in `glob.glob(recursive=True)`. That passes over unreadable folders."""
    if not parts:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.lstat(path)
            yield path
        return
    part, *rest = parts
    if not glob.has_magic(part):
        yield from _glob(os.path.join(path, part), rest)
        return
    try:
        with os.scandir(path or ".") as listing:
            entries = [entry for entry in listing if part.startswith(".") or not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return
    if part == "**" and rest:
        yield from _glob(path, rest)
    for entry in entries:
        below = os.path.join(path, entry.name)
        if part == "**" and entry.is_dir():
            yield from _glob(below, parts)
        elif fnmatch.fnmatchcase(entry.name, part) and not rest:
            yield below
        elif fnmatch.fnmatchcase(entry.name, part) and entry.is_dir():
            yield from _glob(below, rest)


def _match_locally(pattern: str) -> list[Match]:
    root = "/" if os.path.isabs(pattern) else ""
    with _explaining_faults():
        found = [pattern] if os.path.exists(pattern) else sorted(_glob(root, pattern.lstrip("/").split("/")))
        described = [_describe(path if os.path.isabs(path) else os.path.join(os.getcwd(), path)) for path in found]
    if "**" in pattern:  # it has named their files already
        return [match for match in described if isinstance(match, File)]
    return described


def _describe(path: str) -> Match:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise NotFound(f"{path} does not exist, or is a link to something that does not") from None
    if stat.S_ISDIR(status.st_mode):
        return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgument(f"{path} is a pipe or a device, and cannot be read twice. Use Dataset.from_shards")
    return File(path if ".." in path else os.path.abspath(path), status.st_size, status.st_mtime_ns, inode_of(status))


def inode_of(status: os.stat_result) -> int:
    return status.st_ino % 2**63


def _walk_locally(directory: str, left_out: Callable[[str], bool], above: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(directory)
    if real in above:  # a link to a folder that holds it
        return
    for name in os.listdir(directory):
        if not left_out(name):
            match = _describe(os.path.join(directory, name))
            yield from [match] if isinstance(match, File) else _walk_locally(match, left_out, above | {real})
