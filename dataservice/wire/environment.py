"""Describes what a program's code needs around it, and sets that up in an executor."""

import collections
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import itertools
import logging
import os
import secrets
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping

from dataservice import linux
from dataservice._protos import types_pb2
from dataservice.errors import FailedPrecondition
from dataservice.wire import lost_variables
from dataservice.wire import modules as carried
from dataservice.wire.text import valid_text

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

ONE_THREAD = dict.fromkeys(
    [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")] + ["VECLIB_MAXIMUM_THREADS"], "1"
)
"""There is an executor for each core, so a library's own threads would only compete."""

TOKEN_VARIABLE = "DATASERVICE_TOKEN"
HANDED_TOKEN_VARIABLE = "DATASERVICE_HANDED_TOKEN"

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_MAX_SCANNED = 5000
_MAX_LISTED = 100_000
_PROGRAM = secrets.token_hex(8)
_LISTED_PACKAGES = 5
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), _OWN_FOLDER]
    return tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)


def _sources(root: str) -> Iterator[str]:
    """The modules below a folder of the path, nearest first, within a bound on the entries that are looked at."""
    folders = collections.deque([root])
    room = _MAX_SCANNED
    while folders and room > 0:
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _MAX_LISTED if folder == root else room))
            if folder != root:
                room -= len(entries)
            yield from (entry.path for entry in entries if entry.name.endswith(".py"))
            named = (entry for entry in entries if entry.name.isidentifier() and entry.name != "__pycache__")
            inner = [entry for entry in named if entry.is_dir() and entry.path != _OWN_FOLDER]
            for entry in sorted(inner, key=lambda entry: entry.name):
                if os.path.isfile(os.path.join(entry.path, "__init__.py")):
                    folders.appendleft(entry.path)
                elif folder != root or entry.name in sys.modules:  # it may be a namespace package, or data
                    folders.append(entry.path)


def _working_directory() -> str:
    try:
        return valid_text(os.getcwd(), 4096)
    except FileNotFoundError:
        raise FailedPrecondition(
            "the working directory has been deleted, and workers run in it. Change to another"
        ) from None


def _variables() -> dict[str, str]:
    """A dataset must not carry a token to a worker, under any name."""
    secrets = [text for name in (TOKEN_VARIABLE, HANDED_TOKEN_VARIABLE) if (text := os.environ.get(name, "").strip())]
    return {name: value for name, value in os.environ.items() if value.strip() not in secrets}


def _loaded() -> Iterator[tuple[str, str, object]]:
    """Each loaded module's name, file and version."""
    for name, module in list(sys.modules.items()):
        # Not getattr: lazy modules import whatever they are asked for.
        is_module = issubclass(type(module), type(sys))  # not isinstance: some objects only claim to be one
        own = object.__getattribute__(module, "__dict__") if is_module else {}
        file = own.get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and not name.startswith("__") and _is_text(name + file):
            yield name, file, own.get("__version__")


def _is_text(text: str) -> bool:
    return valid_text(text, len(text)) == text


def _packages() -> dict[str, str]:
    versions = ((name, version) for name, _, version in _loaded() if "." not in name and isinstance(version, str))
    return {name: valid_text(str(version), 64) for name, version in versions if name not in sys.stdlib_module_names}


def _module_name(folder: str, file: str) -> str:
    return os.path.relpath(file, folder).removesuffix(".py").replace(os.sep, ".").removesuffix(".__init__")


def capture(with_log_levels: bool) -> tuple[types_pb2.Environment, bytes]:
    """With the source of the user's modules. Its key changes when one of them does, whether loaded yet or not."""
    installed = _installed_folders()
    directory = _working_directory()

    def is_local(path: str) -> bool:
        return not os.path.join(path, "").startswith(installed) and _is_text(path)

    folders = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    path = [folder for folder in dict.fromkeys(folders) if is_local(folder) and os.path.exists(folder)]
    everything = {name: file for name, file, _ in _loaded()}
    modules = {name: file for name, file in everything.items() if is_local(file)}
    files = dict(modules)
    for folder in path:
        for file in sorted(_sources(folder), key=lambda file: not file.endswith("__init__.py")):  # a package wins
            name = _module_name(folder, file)
            if (top := name.partition(".")[0]) in modules or top not in everything:
                files.setdefault(name, file)
    stamps: list[object] = [PYTHON, path, directory]
    for file in sorted(set(files.values())):
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps.append((file, status.st_size, status.st_mtime_ns))
    key = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
    environment = types_pb2.Environment(
        key=key, python=PYTHON, path=path, directory=directory, modules=modules, packages=_packages(), has_sources=True
    )
    environment.program = _PROGRAM
    if with_log_levels:
        environment.log_levels.update(_log_levels())
    sources = sorted((name, file) for name, file in files.items() if file.endswith(".py"))
    return environment, carried.bundle(key, tuple(sources))


def capture_variables() -> types_pb2.Secrets:
    """The program's environment variables and arguments."""
    variables = {name: value for name, value in _variables().items() if _is_text(name + value)}
    arguments = [valid_text(text, len(text)) for text in sys.argv if isinstance(text, str)]
    return types_pb2.Secrets(variables=variables, arguments=arguments)


def _log_levels() -> dict[str, int]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = {name: logger.level for name, logger in loggers.items() if isinstance(logger, logging.Logger)}
    return {name: level for name, level in levels.items() if 0 < level <= logging.CRITICAL + 1 and _is_text(name)}


def differences(environment: types_pb2.Environment, error: BaseException) -> str:
    """For an error that came of loading code: how this process's packages differ from the program's."""
    theirs = environment.packages
    ours = _packages()
    found = [f"{name} {ours[name]}, not {theirs[name]}" for name in ours if theirs.get(name, ours[name]) != ours[name]]
    missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if missing in theirs and missing not in ours:
        found.insert(0, f"no {missing}, where the program has {theirs[missing]}")
    return f", which has {'; '.join(found[:_LISTED_PACKAGES])}" if found else ""


class _LoadedModules:
    """Finds the modules that the program loaded from a file outside its path."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name in self.files:
            file = self.files[name]
            return importlib.util.spec_from_file_location(name, file) if os.path.exists(file) else None
        if any(known.startswith(f"{name}.") for known in self.files) or carried.carries_below(name):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


_loaded_modules = _LoadedModules()


_own_variables = _applied_variables = _variables()


def for_executor(variables: Mapping[str, str], gpus: str | None) -> dict[str, str]:
    """Bound by OpenMP, every executor would take the same first core."""
    kept = {name: value for name, value in variables.items() if name not in linux.BINDING_VARIABLES}
    return kept | ONE_THREAD | ({} if gpus is None else {_VISIBLE_GPUS: gpus})


def use_variables(definition: types_pb2.DatasetDef, program: types_pb2.Secrets) -> None:
    """Changes only what differs from the last dataset's, so that a variable set by user code stays."""
    global _applied_variables
    lost_variables.remove_guard()
    are_lost = bool(definition.variable_checksums.salt) and not program.id
    variables: Mapping[str, str] = program.variables or _own_variables
    if are_lost:
        variables = lost_variables.unchanged(_own_variables, definition.variable_checksums)
    wanted = for_executor(variables, _own_variables.get(_VISIBLE_GPUS))
    for name in _applied_variables.keys() - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - _applied_variables.items())
    _applied_variables = wanted
    sys.argv[:] = program.arguments or sys.argv[:1]
    if are_lost:
        lost_variables.guard(definition.variable_checksums)


def enter(environment: types_pb2.Environment) -> None:
    if environment.python != PYTHON:
        raise FailedPrecondition(
            f"the dataset was pickled by Python {environment.python}, and the worker runs Python {PYTHON}. "
            "Start the worker with the same minor version"
        )
    sys.path[:] = dict.fromkeys([*environment.path, *sys.path])
    with contextlib.suppress(OSError):  # another host has other folders
        os.chdir(environment.directory)
    if logging.lastResort is not None:  # not a handler of our own, which would turn basicConfig() off
        logging.lastResort.setLevel(logging.NOTSET)
    for name, level in environment.log_levels.items():
        logging.getLogger(name).setLevel(level)
    _loaded_modules.files.update(environment.modules)
    if _loaded_modules not in sys.meta_path:
        sys.meta_path.append(_loaded_modules)
    importlib.invalidate_caches()
