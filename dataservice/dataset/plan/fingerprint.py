"""Digests functions and values, to the same bytes in every process that has the same ones."""

import argparse
import collections
import contextlib
import copyreg
import dis
import functools
import hashlib
import itertools
import mmap
import os
import pathlib
import random
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import tensors
from dataservice.moved_modules import first_name, first_place

MAX_DEPTH = 100

_SCALARS = frozenset({type(None), bool, float, complex, str, range, type(...)})
_CHUNK_BYTES = 16 << 20
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = {"site-packages", "dist-packages"}
_READ_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "asdict"})
_BOOKKEEPING = frozenset(
    {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__annotations__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__", "_abc_impl"}
    | {"__annotate_func__", "__annotations_cache__"}  # where Python 3.14 keeps annotations
)
_PROCESS_STATE = frozenset({"_IterableDataset__hffs_cache"})
"""Attributes that a library pickles, although they describe the process. Hugging Face's holds all open connections."""


def _hash(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.digest()


def is_library(module_name: object) -> bool:
    name = module_name if isinstance(module_name, str) else ""
    if name.partition(".")[0] in {"dataservice", *sys.builtin_module_names}:
        return True
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name == "__main__" or not isinstance(file, str):
        return False
    return is_installed(file)


def is_installed(path: str) -> bool:
    """Whether the file belongs to Python or to an installed package."""
    return path.startswith(_STANDARD_LIBRARY) or not _INSTALLED.isdisjoint(path.split(os.sep))


def class_name(kind: type) -> str:
    """Without the user's module, since a script has another name when it is imported."""
    return f"{first_name(kind.__module__)}.{kind.__qualname__}" if is_library(kind.__module__) else kind.__qualname__


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


def _mapped_file(array: Any) -> Any:
    while hasattr(array, "base") and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename and os.path.isfile(array.filename) else None


def _without_process_state(state: Any) -> Any:
    if type(state) is not dict or not any(name in state for name in _PROCESS_STATE):
        return state
    return {name: value for name, value in state.items() if name not in _PROCESS_STATE}


class Fingerprints:
    """The user's code counts by its bytecode and all that it refers to, and a library's by its name."""

    def __init__(self) -> None:
        self.classes: dict[str, list[type]] = {}
        """The user's classes that it came across."""
        self.texts: list[str] = []
        """The strings and paths that it came across."""
        self.names: set[str] = set()
        """The globals and attributes that the user's functions name."""
        self.imports: set[str] = set()
        """What those functions import as they run."""
        self.code_files: set[str] = set()
        self._read_attributes: set[str] = set()
        self._read_globals: set[str] = set()
        self._settings: list[tuple[str, str]] = []
        """The attributes of the user's objects that hold a string or a path, with their values."""
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._depth = 0

    def used_texts(self) -> list[str]:
        """`texts`, without the settings that no function reads, such as a log's path among a script's arguments."""
        if self.names & _READ_ANY_ATTRIBUTE:
            return self.texts
        counts = collections.Counter(self.texts)
        counts.subtract(text for name, text in self._settings if name not in self._read_attributes)
        return [text for text, count in counts.items() if count > 0]

    def variables(self) -> dict[str, str]:
        """The environment variables that the user's functions may read."""
        if not self.names & {"environ", "getenv"}:
            return {}
        return {name: os.environ[name] for name in sorted(set(os.environ).intersection(self.texts))}

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind is types.MethodType and isinstance(value.__self__, type) and first_place(value):
            return self.of(value.__func__)  # Dataset's sources count as static methods
        if kind is str or isinstance(value, pathlib.PurePath):
            self.texts.append(str(value))
        if kind in _SCALARS:
            return _hash(ascii(value))
        if kind is int:
            return _hash("int", hex(value))
        if kind is bytes or kind is bytearray:
            return _hash(kind.__name__, value)
        if id(value) not in self._known:
            if self._depth >= MAX_DEPTH:
                return _hash(kind.__qualname__)
            self._known[id(value)] = value, _hash("cycle", str(self._depth))  # kept, so that its id is not used again
            self._depth += 1
            try:
                self._known[id(value)] = value, _hash(class_name(kind), self._content(value))
            finally:
                self._depth -= 1
        return self._known[id(value)][1]

    @contextlib.contextmanager
    def _without_texts(self) -> Iterator[None]:
        count = len(self.texts)
        yield
        del self.texts[count:]

    def _all(self, values: Iterable[Any]) -> bytes:
        listed = list(values)
        kinds = set(map(type, listed))
        if _SCALARS.union([int]).issuperset(kinds):
            if str in kinds:
                self.texts += [value for value in listed if type(value) is str]
            with contextlib.suppress(ValueError):  # an int with too many digits
                return _hash(ascii(listed))
        return _hash(*map(self.of, listed))

    def _content(self, value: Any) -> bytes:
        kind = type(value)
        if kind is list or kind is tuple:
            return self._all(value)
        if kind is dict or kind is types.MappingProxyType:
            return self._all(value) + self._all(value.values())
        if isinstance(value, pathlib.PurePath):
            with self._without_texts():  # its parts are no names by themselves
                return self._object(value)
        if isinstance(value, (set, frozenset)):
            return _hash(*sorted(map(self.of, value)))
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        if isinstance(value, np.generic):
            return self._array(np.asarray(value))
        if tensors.is_tensor(value):
            with contextlib.suppress(Exception):  # a sparse one, say, is taken apart as for a pickle
                return self._all(tensors.as_array(value.detach().cpu()))
        if isinstance(value, (type, types.ModuleType)):
            return self._class(value) if isinstance(value, type) else _hash(first_name(value.__name__))
        if kind is types.CodeType:
            shape = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
            body = list(map(self.of, (value.co_code, getattr(value, "co_exceptiontable", b""), value.co_consts)))
            with self._without_texts():  # the name of a variable is not that of a file
                layout = self.of(shape), self.of((value.co_names, value.co_varnames, value.co_freevars))
            return _hash(*body, *layout)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType and value.__self__ is random._inst:  # a threaded map replaces its function
            return self._all([getattr(random.Random, value.__name__), value.__self__])
        if kind is types.MethodType:
            return self._all([value.__func__, value.__self__])
        if kind is property:
            return self.of(value.fget)
        if kind is functools.cached_property:
            return self.of(value.func)
        if isinstance(value, (staticmethod, classmethod, functools._lru_cache_wrapper)):
            return self.of(value.__wrapped__)
        if value is os.environ or value is random._inst or value is np.random.mtrand._rand:
            return b""  # they differ in every process, and each split seeds the generators
        return self._object(value)

    def _array(self, array: NDArray[Any]) -> bytes:
        layout = self._all([str(array.dtype), array.shape])
        if array.dtype.hasobject or array.dtype.kind == "T":
            return layout + self.of(array.tolist())
        if (mapped := _mapped_file(array)) is not None and mapped.mode == "r":
            status = os.stat(mapped.filename)
            offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
            place = os.path.basename(mapped.filename), status.st_size, status.st_mtime_ns, offset, array.strides
            return layout + self._all(place)
        if array.dtype.names:  # without the padding between fields
            return layout + self._all([array[name] for name in array.dtype.names])
        if array.dtype.kind == "U":
            self.texts += array.ravel().tolist()
        digest = hashlib.sha256(layout)
        rows = np.atleast_1d(array)
        step = max(1, _CHUNK_BYTES * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), step):
            digest.update(rows[start : start + step].tobytes())
        return digest.digest()

    def _function(self, function: types.FunctionType) -> bytes:
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                cells.append(cell.cell_contents)
        home = function.__globals__.get("__name__")
        if is_library(home):  # a decorator's wrapper holds the user's function in a cell
            place = first_place(function) or (first_name(str(home)), function.__qualname__)
            return self._all([*place, cells])
        codes = list(with_nested(function.__code__))
        loads = [one for code in codes for one in dis.get_instructions(code)]
        self._note_code(codes, loads)
        wanted = sorted({one.argval for one in loads if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        used = {name: function.__globals__[name] for name in wanted if name in function.__globals__}
        self._read_globals.update(used)
        attributes = sorted({name for code in codes for name in code.co_names})
        reached = self._in_modules([*used.values(), *cells], attributes)
        defaults = function.__defaults__, function.__kwdefaults__
        parts = [function.__code__, defaults, cells, used, reached, vars(function)]
        if function.__name__ == "__init__" and function.__code__.co_filename == "<string>":
            with self._without_texts():  # a dataclass's defaults are its attributes too
                return self._all(parts)
        return self._all(parts)

    def _note_code(self, codes: list[types.CodeType], instructions: list[dis.Instruction]) -> None:
        self.names.update(name for code in codes for name in code.co_names)
        self.code_files.add(codes[0].co_filename)
        is_generated = codes[0].co_name in ("__eq__", "__hash__", "__repr__")  # a dataclass reads every field there
        module = ""
        for instruction in instructions:
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not is_generated:
                self._read_attributes.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                module = instruction.argval
                self.imports.add(module)
            elif instruction.opname == "IMPORT_FROM":  # the name may be a module too
                self.imports.add(f"{module}.{instruction.argval}")

    @staticmethod
    def _in_modules(values: list[Any], attributes: list[str]) -> list[Any]:
        """What a function may reach as `module.name`, in the user's modules."""
        reached = list(values)
        seen = set()
        for value in reached:
            if isinstance(value, types.ModuleType) and id(value) not in seen and not is_library(value.__name__):
                seen.add(id(value))
                reached += [vars(value)[name] for name in attributes if name in vars(value)]
        return reached[len(values) :]

    def _class(self, kind: type) -> bytes:
        if is_library(kind.__module__):
            return _hash(class_name(kind))
        self.classes.setdefault(class_name(kind), []).append(kind)
        members = {name: member for name, member in sorted(vars(kind).items()) if name not in _BOOKKEEPING}
        self._note_settings(members)
        return self._all([class_name(kind), kind.__bases__, members])

    def _note_settings(self, attributes: Mapping[str, Any]) -> None:
        for name, text in attributes.items():
            if isinstance(text, (str, pathlib.PurePath)):
                self._settings.append((name, str(text)))

    def _object(self, value: Any) -> bytes:
        """By what a pickle would hold, or else by its attributes."""
        kind = type(value)
        # A library's code may read any attribute of an object whose class it defines.
        is_users = not any(is_library(base.__module__) for base in kind.__mro__[:-1])
        if is_users or kind in (argparse.Namespace, types.SimpleNamespace):
            self._note_settings(getattr(value, "__dict__", {}))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else None
                reduced = reduced or value.__reduce_ex__(4)
            if isinstance(reduced, str):
                parts: Any = [reduced, getattr(value, "__wrapped__", None)]
            else:
                parts = [*map(_without_process_state, reduced[:3]), *(list(items or ()) for items in reduced[3:5])]
        except Exception:
            parts = None if is_library(kind.__module__) else getattr(value, "__dict__", None)
        return self._all([kind, parts])


class QuickWalk(Fingerprints):
    """Only gathers strings and names, from the first values that it comes to. Its digests mean nothing."""

    def __init__(self, most_values: int) -> None:
        super().__init__()
        self._left = most_values

    def of(self, value: Any) -> bytes:
        self._left -= 1
        return super().of(value) if self._left > 0 and not isinstance(value, (bytes, bytearray)) else b""

    def _all(self, values: Iterable[Any]) -> bytes:
        return _hash(*map(self.of, itertools.islice(values, max(0, self._left))))

    def _array(self, array: NDArray[Any]) -> bytes:
        return b""
