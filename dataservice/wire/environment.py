"""Describes what a program's code needs around it, and sets that up in an executor."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator

import dataservice
from dataservice._protos import types_pb2
from dataservice.errors import FailedPrecondition
from dataservice.wire.messages import valid_text

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

ONE_THREAD = dict.fromkeys(
    [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")] + ["VECLIB_MAXIMUM_THREADS"], "1"
)
"""There is an executor for each core, so a library's own threads would only compete."""

TOKEN_VARIABLE, HANDED_TOKEN_VARIABLE = "DATASERVICE_TOKEN", "DATASERVICE_HANDED_TOKEN"

_MAX_SCANNED = 5000
_OWN_FOLDER = os.path.dirname(os.path.abspath(dataservice.__file__))


def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), _OWN_FOLDER]
    return tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)


def _sources(folder: str) -> Iterator[str | None]:
    """The modules and packages in a folder. Yields None for other entries, so that the search can be bounded."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                yield entry.path
            elif entry.path != _OWN_FOLDER and os.path.isfile(os.path.join(entry.path, "__init__.py")):
                yield from _sources(entry.path)
            else:
                yield None


def _working_directory() -> str:
    try:
        return valid_text(os.getcwd(), 4096)
    except FileNotFoundError:
        raise FailedPrecondition(
            "the working directory has been deleted, and workers run in it. Change to another"
        ) from None


def _variables() -> dict[str, str]:
    """A dataset is stored and shown, so it must not carry a token, under any name."""
    secrets = [text for name in (TOKEN_VARIABLE, HANDED_TOKEN_VARIABLE) if (text := os.environ.get(name, "").strip())]
    return {name: value for name, value in os.environ.items() if value.strip() not in secrets}


def capture(with_variables: bool) -> types_pb2.Environment:
    """Its key changes when one of the user's modules does, whether that is loaded yet or not."""
    installed, directory = _installed_folders(), _working_directory()

    def is_local(path: str) -> bool:
        return not os.path.join(path, "").startswith(installed) and valid_text(path, len(path)) == path

    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    path = [folder for folder in dict.fromkeys(folders) if is_local(folder) and os.path.exists(folder)]
    modules = {}
    for name, module in list(sys.modules.items()):
        # Not getattr: lazy modules import whatever they are asked for.
        is_module = issubclass(type(module), type(sys))  # not isinstance: some objects only claim to be one
        file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if isinstance(file, str) and os.path.isabs(file) and is_local(file) and not name.startswith("__"):
            modules[name] = file
    files = set(modules.values())
    for folder in path:
        files.update(filter(None, itertools.islice(_sources(folder), _MAX_SCANNED)))
    stamps: list[object] = [PYTHON, path, directory]
    for file in sorted(files):
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps.append((file, status.st_size, status.st_mtime_ns))
    variables = {k: v for k, v in _variables().items() if with_variables and valid_text(k + v, len(k + v)) == k + v}
    key = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
    return types_pb2.Environment(
        key=key, python=PYTHON, path=path, directory=directory, modules=modules, variables=variables
    )


class _LoadedModules:
    """Finds the modules that the program loaded from a file outside its path."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name in self.files:
            file = self.files[name]
            return importlib.util.spec_from_file_location(name, file) if os.path.exists(file) else None
        if any(known.startswith(f"{name}.") for known in self.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


_loaded_modules = _LoadedModules()


_own_variables = _applied_variables = _variables()


def use_variables(environment: types_pb2.Environment) -> None:
    """Changes only what differs from the last dataset's, so that a variable set by user code stays."""
    global _applied_variables
    wanted = {**(environment.variables or _own_variables), **ONE_THREAD}
    for name in _applied_variables.keys() - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - _applied_variables.items())
    _applied_variables = wanted


def enter(environment: types_pb2.Environment) -> None:
    if environment.python != PYTHON:
        raise FailedPrecondition(
            f"the dataset was pickled by Python {environment.python}, and the worker runs Python {PYTHON}. "
            "Start the worker with the same minor version"
        )
    sys.path[:] = dict.fromkeys([*environment.path, *sys.path])
    with contextlib.suppress(OSError):  # another host has other folders
        os.chdir(environment.directory)
    use_variables(environment)
    _loaded_modules.files.update(environment.modules)
    if _loaded_modules not in sys.meta_path:
        sys.meta_path.append(_loaded_modules)
    importlib.invalidate_caches()
