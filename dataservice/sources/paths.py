"""Turns paths, globs, brace patterns and directories into a list of files, in an order that never varies."""

import contextlib
import fnmatch
import gc
import glob
import itertools
import operator
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping

from dataservice import linux
from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.errors import FailedPrecondition, InvalidArgument, NotFound
from dataservice.redaction import without_signature
from dataservice.sources import remote, zip_archive
from dataservice.sources.progress import Progress
from dataservice.sources.source_file import File

_BRACES = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")
_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")
_ARCHIVE_SUFFIXES = (".zip", ".xz", ".bz2")
_INODE_LIMIT = 2**63
_NAMES_PER_STEP = 256

Match = File | str
"""A file, or a directory's path."""


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For a long listing. It makes no cycles, and the collector would go through its files again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
        files += _data_files(found, usual_name)
    return files


def _data_files(found: list[File], usual_name: str) -> list[File]:
    is_usual = re.compile(usual_name, re.I).search
    usual = [file for file in found if is_usual(file.path.rpartition("/")[2])]
    if usual:
        _refuse_unpacked_copies(usual)
        return usual
    _refuse_unpacked_copies(found)
    if any(file.path.endswith(_ARCHIVE_SUFFIXES) for file in found):
        return [file for file in found if not zip_archive.is_documentation(file.path.rpartition("/")[2])] or found
    return found


def _refuse_unpacked_copies(files: list[File]) -> None:
    """Unpacking often leaves the archive beside its contents, and both would be read."""
    archives = {file.path.rpartition(".")[0]: file for file in files if file.path.endswith(_ARCHIVE_SUFFIXES)}
    for file in files if archives else ():
        if file.path in archives:
            raise InvalidArgument(
                f"{file.name} lies beside {archives[file.path].name}, so its records would be read twice. "
                "Remove one of them, or give a glob that matches only one"
            )


def each_given(paths: Paths) -> list[str | os.PathLike[str]]:
    if isinstance(paths, (set, frozenset)):
        raise TypeError("paths must have an order, which a set lacks. Pass sorted(paths)")
    given = [paths] if isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable) else list(paths)
    if not given:
        raise NotFound("the list of paths is empty")
    return given


def matches(paths: Paths, storage_options: StorageOptions) -> list[Match]:
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    patterns = [pattern for path in each_given(paths) for pattern in _patterns(path)]

    urls = [pattern for pattern in patterns if _URL.match(pattern)]
    remote_matches = dict(zip(urls, remote.match_all(urls, storage_options), strict=True))
    found: list[Match] = []
    with Progress("listing", "files") as progress:
        for pattern in patterns:
            some = remote_matches.get(pattern) or _match_locally(pattern, progress)
            if not some:
                shown = os.path.abspath(pattern)
                raise NotFound(f"no file matches {shown}" if glob.has_magic(shown) else f"{shown} does not exist")
            found += some
    return found


def walk(directory: str, left_out: Callable[[str], bool], storage_options: StorageOptions) -> list[File]:
    """The files at any depth, by path, without the files and folders whose names are `left_out`."""
    if _URL.match(directory):
        return sorted(remote.walk(directory, left_out, storage_options))
    files: list[File] = []
    with Progress("listing", "files") as progress, _explaining_faults(), without_garbage_collection():
        _walk_locally(directory, left_out, frozenset(), files, progress)
    files.sort(key=operator.itemgetter(0))
    return files


def _patterns(path: object) -> list[str]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"a path must be a string or a Path, not {type(path).__name__}")
    text = os.path.expanduser(os.fsdecode(path).removeprefix("file://"))
    if not text:
        raise InvalidArgument("a path is empty. For the working directory, write '.'")
    return [text] if "{" not in text or os.path.lexists(text) else expand_braces(text)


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
    folder = os.path.join(path, "")
    is_match = re.compile(fnmatch.translate(part)).match
    for entry in entries:
        if part == "**" and entry.is_dir():
            yield from _glob(folder + entry.name, parts)
        elif not rest and is_match(entry.name):
            yield folder + entry.name
        elif rest and entry.is_dir() and is_match(entry.name):
            yield from _glob(folder + entry.name, rest)


def _match_locally(pattern: str, progress: Progress) -> list[Match]:
    is_absolute = pattern.startswith("/")
    described: list[Match] = []
    with _explaining_faults():
        folder = "" if is_absolute else os.path.join(os.getcwd(), "")
        if os.path.exists(pattern):
            progress.advance()
            return [_describe(folder + pattern)]
        found = sorted(_glob("/" if is_absolute else "", pattern.lstrip("/").split("/")))
        for parent, names in _by_folder(found):
            parent = folder + parent
            if len(names) > 1 and ".." not in parent + "/".join(names):
                described += _describe_all(os.path.join(os.path.normpath(parent), ""), names, progress)
            else:
                described += [_describe(parent + name) for name in names]
                progress.advance(len(names))
    if "**" in pattern:  # it has named their files already
        return [match for match in described if isinstance(match, File)]
    return described


def _by_folder(paths: list[str]) -> Iterator[tuple[str, list[str]]]:
    """For each run of paths in one folder: that folder with its closing slash, and their names."""
    parts = map(operator.methodcaller("rpartition", "/"), paths)
    for (folder, slash), run in itertools.groupby(parts, operator.itemgetter(0, 1)):
        yield folder + slash, [name for _, _, name in run]


def _describe(path: str) -> Match:
    """`path` is absolute."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise NotFound(f"{path} does not exist, or is a link to something that does not") from None
    if stat.S_ISDIR(status.st_mode):
        return os.path.realpath(path) if ".." in path.split("/") else os.path.normpath(path)
    if not stat.S_ISREG(status.st_mode):
        raise InvalidArgument(f"{path} is a pipe or a device, and cannot be read twice. Use Dataset.from_shards")
    return File(path if ".." in path else os.path.normpath(path), status.st_size, status.st_mtime_ns, inode_of(status))


def inode_of(status: os.stat_result) -> int:
    return status.st_ino % _INODE_LIMIT


def _walk_locally(
    directory: str, left_out: Callable[[str], bool], above: frozenset[str], files: list[File], progress: Progress
) -> None:
    """Appends the files below `directory` to `files`, nearly in order, so that sorting them is quick."""
    real = os.path.realpath(directory)
    if real in above:  # a link to a folder that holds it
        return
    folder = os.path.join(directory, "")
    names = sorted(itertools.filterfalse(left_out, os.listdir(directory)))
    for match in _describe_all(folder, names, progress):
        if isinstance(match, File):
            files.append(match)
        else:
            _walk_locally(match, left_out, above | {real}, files, progress)


def _describe_all(folder: str, names: list[str], progress: Progress) -> list[Match]:
    """Gives what `_describe` does for each name in a folder, at about half its cost. `folder` ends in a slash."""
    described: list[Match] = []
    descriptor = os.open(folder, linux.OPEN_FOLDER)
    try:
        for start in range(0, len(names), _NAMES_PER_STEP):
            some = names[start : start + _NAMES_PER_STEP]
            for name in some:
                try:
                    status = os.stat(name, dir_fd=descriptor)
                except OSError:
                    status = None  # `_describe` raises it with the whole path
                if status is None or not stat.S_ISREG(status.st_mode):
                    described.append(_describe(folder + name))
                else:
                    fields = (folder + name, status.st_size, status.st_mtime_ns, status.st_ino % _INODE_LIMIT, 0)
                    described.append(tuple.__new__(File, fields))  # File(*fields), without a call in Python
            progress.advance(len(some))
    finally:
        os.close(descriptor)
    return described
