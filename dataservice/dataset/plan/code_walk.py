"""Finds what user code can reach, without running any of it: objects, generators, globals and class attributes.

The walk follows the attributes of objects and the items of containers. In the user's own code it also follows what a
function names: globals, attributes of the user's modules, and methods. Of a library's code it only notes the names.

A dataset may hold millions of paths or labels. So the walk skips a long container whose first items are plain data, and
looks only at the start of any other, unless that start holds a generator.
"""

import collections
import contextlib
import dis
import functools
import importlib.util
import itertools
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dataservice.dataset.plan.fingerprint import is_library, with_nested
from dataservice.dataset.primitives import generators

_SAMPLED_ITEMS = 8
_SHORT_CONTAINER = 64
_FIRST_ITEMS = 1024
_MAX_VALUES = 200_000
_PLAIN_DEPTH = 3
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_DATA = (str, bytes, bytearray, np.generic, np.ndarray, pathlib.PurePath)
_SEQUENCES = (list, tuple, collections.deque)
_READ_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "globals", "__dict__"})
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "__init_subclass__"})
_FILLING_METHODS = frozenset({"setdefault", "append", "add", "update"})


class CodeFacts(NamedTuple):
    """What one function's bytecode does, with that of the functions within it."""

    names: frozenset[str]
    loaded_globals: tuple[str, ...]
    imports: tuple[tuple[str, int], ...]
    """Each with its number of leading dots."""
    assigned: frozenset[str]
    """Globals, and attributes of anything but `self`. An augmented assignment on `self` counts here too."""
    assigned_on_self: frozenset[str]
    read_on_self: frozenset[str]
    fills_containers: bool


@functools.lru_cache(maxsize=4096)
def facts_of(function_code: types.CodeType) -> CodeFacts:
    names: set[str] = set()
    loaded: dict[str, None] = {}
    imports = []
    assigned = set()
    assigned_on_self = set()
    read_on_self = set()
    fills = False
    for code in with_nested(function_code):
        names.update(code.co_names)
        instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
        for at, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                loaded[name] = None
            elif instruction.opname == "IMPORT_NAME":
                imports.append((name, instructions[at - 2].argval or 0))
            elif instruction.opname == "STORE_ATTR" and _is_self(instructions[at - 1]):
                assigned_on_self.add(name)
            elif instruction.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                assigned.add(name)
            elif instruction.opname == "LOAD_ATTR" and _is_self(instructions[at - 1]):
                read_on_self.add(name)
            elif instruction.opname == "STORE_SUBSCR":
                fills = True
    fills = fills or not names.isdisjoint(_FILLING_METHODS)
    return CodeFacts(
        frozenset(names),
        tuple(loaded),
        tuple(imports),
        frozenset(assigned),
        frozenset(assigned_on_self),
        frozenset(read_on_self),
        fills,
    )


def _is_self(instruction: dis.Instruction) -> bool:
    loaded = instruction.argval  # from Python 3.13 on, one instruction may load two variables
    return bool((loaded[-1] if isinstance(loaded, tuple) and loaded else loaded) == "self")


def _names_in(function: types.FunctionType) -> Iterator[str]:
    for code in with_nested(function.__code__):
        yield from code.co_names


@functools.lru_cache(maxsize=1024)
def _names_in_library_class(kind: type) -> frozenset[str]:
    """Its members, which a user's subclass may override, and what its methods name."""
    names = set(vars(kind))
    for member in vars(kind).values():
        if type(member) is types.FunctionType:
            names.update(_names_in(member))
    return frozenset(names)


def attributes_of(value: Any) -> dict[str, Any]:
    """Without calling `__getattr__` or a property."""
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if type(member) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):  # it is unset
                        attributes[name] = member.__get__(value)
    return attributes


def _is_plain(value: Any, depth: int = _PLAIN_DEPTH) -> bool:
    kind = type(value)
    if kind in _SCALARS or issubclass(kind, _DATA) or (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        return True
    if not depth or not issubclass(kind, (dict, *_SEQUENCES)):
        return False
    return all(_is_plain(item, depth - 1) for _, item in itertools.islice(_items(value), _SAMPLED_ITEMS))


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    """Without calling the methods of a subclass."""
    if issubclass(type(container), dict):
        return iter(dict.items(container))
    base: Any = next(kind for kind in _SEQUENCES if issubclass(type(container), kind))
    return enumerate(base.__iter__(container))


class Variable(NamedTuple):
    """A global of one of the user's modules, or an attribute of one of the user's classes."""

    owner: types.ModuleType | type
    name: str


class CodeWalk:
    """Walks from `roots`, whose keys begin the paths. A path names a value alike in every process.

    A pipeline that user code holds seeds its own generators. So it is entered only with `enters_pipelines`.
    """

    def __init__(self, roots: Mapping[str, Any], enters_pipelines: bool = False) -> None:
        self.generators: dict[str, Any] = {}
        """By path, all but the global ones."""
        self.objects: list[Any] = []
        self.classes: list[type] = []
        self.functions: list[types.FunctionType] = []
        """The user's own classes and functions."""
        self.variables: dict[Variable, None] = {}
        self.library_modules: set[str] = set()
        """The modules of libraries that it has met, or whose classes or functions it has met."""
        self.names: set[str] = set()
        """The globals and attributes that the code names, also that of the library classes and functions."""
        self.assigned: set[str] = set()
        """The variables that the user's code assigns."""
        self.changed_attributes: set[str] = set()
        """The attributes of `self` that it assigns."""
        self.filled_containers: set[str] = set()
        """The names in each function that puts an item into some container."""
        self._skipped_packages: tuple[str, ...] = (
            ("dataservice.client.",) if enters_pipelines else ("dataservice.client.", "dataservice.dataset.")
        )
        self._reads_any_attribute = False
        self._seen: dict[int, Any] = {}
        self._queue = collections.deque(roots.items())
        self._unnamed: list[Variable] = []
        """The members of the user's modules and classes that no code has named so far."""
        self._cut_short: list[tuple[str, Any]] = []
        while self._queue:
            self._drain()
            self._follow_names()
            self._finish_containers()

    def _drain(self) -> None:
        while self._queue:
            path, value = self._queue.popleft()
            if id(value) not in self._seen and len(self._seen) < _MAX_VALUES:
                self._seen[id(value)] = value
                self._visit(path, value)

    def _add(self, path: str, value: Any) -> None:
        if type(value) not in _SCALARS:
            self._queue.append((path, value))

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if generators.is_generator(value):
            if not generators.is_global(value):
                while path in self.generators:  # two modules have a global of one name
                    path += "'"
                self.generators[path] = value
        elif kind is types.FunctionType:
            self._visit_function(path, value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            self._add(f"{path}.__self__", value.__self__)
            self._add(f"{path}.__func__", getattr(value, "__func__", None))
        elif kind in (staticmethod, classmethod):
            self._add(path, value.__func__)
        elif kind is property:
            self._add(path, value.fget)
        elif not issubclass(kind, _DATA) and not str(kind.__module__).startswith(self._skipped_packages):
            self._visit_object(path, value)

    def _visit_object(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, (dict, *_SEQUENCES)):
            self._visit_container(path, value)
        elif issubclass(kind, functools.partial):
            self._add(f"{path}.call", (value.func, value.args, value.keywords))
        self.objects.append(value)
        self._add(path, kind)
        for name, attribute in attributes_of(value).items():
            self._add(f"{path}.{name}", attribute)

    def _visit_container(self, path: str, container: Any) -> None:
        first = list(itertools.islice(_items(container), _SHORT_CONTAINER + 1))
        if len(first) > _SHORT_CONTAINER:
            if all(_is_plain(item) for _, item in first[:_SHORT_CONTAINER]) and not _has_few_names(container):
                return
            first = list(itertools.islice(_items(container), _FIRST_ITEMS))
            if len(first) == _FIRST_ITEMS:
                self._cut_short.append((path, container))
        self._add_items(path, first)

    def _add_items(self, path: str, items: Iterable[tuple[Any, Any]]) -> None:
        for number, (key, item) in enumerate(items):
            if type(item) not in _SCALARS:
                self._queue.append((f"{path}[{key if type(key) in _SCALARS else number!r}]", item))

    def _finish_containers(self) -> None:
        for path, container in self._cut_short:
            if any(found.startswith(f"{path}[") for found in self.generators):
                self._add_items(path, _items(container))
        self._cut_short.clear()

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                self._add(f"{path}.{name}", cell.cell_contents)
        self._add(f"{path}.attributes", vars(function))
        home = str(function.__globals__.get("__name__"))
        if is_library(home):
            self.library_modules.add(home)
            self.names.update(_names_in(function))
            return
        self._add(f"{path}.defaults", (function.__defaults__, function.__kwdefaults__))
        self.functions.append(function)
        facts = facts_of(function.__code__)
        self.names |= facts.names
        self.assigned |= facts.assigned
        self.changed_attributes |= facts.assigned_on_self
        if facts.fills_containers:
            self.filled_containers |= facts.names
        self._reads_any_attribute |= not facts.names.isdisjoint(_READ_ANY_ATTRIBUTE)
        module = sys.modules.get(home)
        for name in facts.loaded_globals:
            if name in function.__globals__:
                self._add(name, function.__globals__[name])
                if module is not None and vars(module) is function.__globals__:
                    self.variables[Variable(module, name)] = None
        for name, level in facts.imports:
            with contextlib.suppress(ImportError, TypeError, ValueError):
                imported = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
                for reached in (imported, imported.partition(".")[0]):
                    self._add(reached, sys.modules.get(reached))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__[1:]:
            self._add("", base)
        if is_library(kind.__module__):
            self.library_modules.add(kind.__module__)
            self.names |= _names_in_library_class(kind)
            return
        self.classes.append(kind)
        for name, member in vars(kind).items():
            if not _is_special(name):
                self._unnamed.append(Variable(kind, name))
            elif name == "__annotate_func__":  # Python 3.14's lazy annotations, which a pickled copy of the class lacks
                continue
            elif type(member) is types.FunctionType and name not in _CONSTRUCTORS:
                self._add(f"{kind.__qualname__}.{name}", member)

    def _visit_module(self, module: types.ModuleType) -> None:
        members = object.__getattribute__(module, "__dict__")
        name = str(members.get("__name__"))
        if is_library(name):
            self.library_modules.add(name)
        else:
            self._unnamed += [Variable(module, name) for name in members if not _is_special(name)]

    def _follow_names(self) -> None:
        for kind in self.classes:
            if kind.__name__ in self.names:  # the code may make an instance
                for base in kind.__mro__:
                    for name in sorted(_CONSTRUCTORS.intersection(vars(base))):
                        self._add_unseen(f"{base.__qualname__}.{name}", vars(base)[name])
        unnamed = self._unnamed
        self._unnamed = []
        for variable in unnamed:
            value = vars(variable.owner).get(variable.name)
            if variable.name in self.names or (self._reads_any_attribute and not _is_code(value)):
                self.variables[variable] = None
                is_class = isinstance(variable.owner, type)
                self._add(f"{variable.owner.__name__}.{variable.name}" if is_class else variable.name, value)
            else:
                self._unnamed.append(variable)

    def _add_unseen(self, path: str, value: Any) -> None:
        if id(value) not in self._seen and len(self._seen) < _MAX_VALUES:
            self._add(path, value)

    @property
    def libraries(self) -> set[str]:
        """The top-level packages of `library_modules`."""
        return {name.partition(".")[0] for name in self.library_modules}

    @property
    def asks_for_worker(self) -> bool:
        """Whether the code calls PyTorch's `get_worker_info`, or a library's function of such a name."""
        return any("worker_info" in name for name in self.names)


def _has_few_names(container: Any) -> bool:
    """A dict of settings may hold anything after its first items."""
    return issubclass(type(container), dict) and dict.__len__(container) < _FIRST_ITEMS


def _is_special(name: Any) -> bool:
    return not isinstance(name, str) or (name.startswith("__") and name.endswith("__"))


def _is_code(value: Any) -> bool:
    return issubclass(type(value), (type, types.ModuleType)) or hasattr(type(value), "__get__")
