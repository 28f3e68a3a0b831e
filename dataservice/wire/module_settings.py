"""Carries the globals and class attributes of the user's modules, as they are when a loader is made.

A template imports those modules anew, which gives each variable its first value. So the program pickles every variable
that the pipeline's code can read. The template replaces a value only if its own has another pickle. An unchanged
variable therefore stays the object that the import made, as a sentinel or a registry must.

A value that cannot be pickled is taken apart into its attributes or items. A part may still have no pickle, as a lock
has none. The template then checks that its import has made an object of the same type. If not, the load fails.

A module may have read a password into a variable. So a small value that may hold text travels among the dataset's
secrets, which reach no disk, and the dataset holds only its checksum. If a restart loses the secrets, the dataset still
loads as long as the import gives the same values.
"""

import enum
import hmac
import importlib
import io
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dataservice import pickling, redaction
from dataservice.dataset.plan.code_walk import CodeWalk, Variable, attributes_of
from dataservice.dataset.plan.fingerprint import is_library
from dataservice.errors import FailedPrecondition
from dataservice.wire import lost_variables
from dataservice.wire.main_script import MAIN_NAMES

_MAX_DEPTH = 3
_MAX_PARTS = 1000
_MAX_SECRET_BYTES = 64 << 10
_NEVER_SECRET = (type(None), bool, int, float, complex, type, types.ModuleType)
_MISSING = object()

ATTRIBUTE = "attribute"
ITEM = "item"
DEFAULT = "default"


class Pickled(NamedTuple):
    data: bytes
    is_whole: bool
    """False if it refers to arrays in blobs. Equal bytes then do not mean equal values."""


Dump = Callable[[Any], Pickled | None]
"""Gives None for a value that cannot be pickled."""
Route = tuple[tuple[str, Any], ...]
"""The way from a module to a value. Each step is a kind and a name, key or index."""


class Setting(NamedTuple):
    """Stored datasets hold these as plain tuples."""

    module: str
    route: Route
    type_name: str
    data: bytes | int | None = None
    """The pickle, or its index in `Secrets.settings`. None if the value cannot be pickled."""
    is_whole: bool = False
    checksum: tuple[bytes, int] | None = None
    """With an index: a salt, and the pickle's checksum."""

    @property
    def name(self) -> str:
        forms = {ATTRIBUTE: ".{}", ITEM: "[{!r}]", DEFAULT: ".__defaults__[{}]"}
        return self.module + "".join(forms[kind].format(key) for kind, key in self.route)


# In the program


class Capture:
    """`secret_pickles` are for `Secrets.settings`. `secret_values` are the credentials within the other settings."""

    def __init__(self, walk: CodeWalk, dump: Dump) -> None:
        self._walk = walk
        self._dump = dump
        self._dumped: dict[int, tuple[Any, Pickled | None]] = {}
        self.settings: list[Setting] = []
        self.secret_pickles: list[bytes] = []
        self.secret_values: set[str] = set()
        self._secret_indices: dict[int, int] = {}
        for variable in walk.variables:
            self._add_variable(variable)
        for function in walk.functions:
            self._add_defaults(function)

    def _add_variable(self, variable: Variable) -> None:
        owner, name = variable
        route = _route_to(owner)
        value = vars(owner)[name]
        # A flag that the code itself sets, such as `_is_ready`, says what has been done in this process.
        is_own_flag = name in self._walk.assigned and type(value) is bool
        if route is not None and not is_own_flag and _is_setting(owner, name, value):
            module = owner.__module__ if isinstance(owner, type) else owner.__name__
            self._add(module, (*route, (ATTRIBUTE, name)), value, _MAX_DEPTH)

    def _add_defaults(self, function: types.FunctionType) -> None:
        """In `def decode(x, config=config)`, the default is the module's object, and changes with it."""
        if (route := _route_to(function)) is None:
            return
        for index, value in enumerate(function.__defaults__ or ()):
            self._add(function.__module__, (*route, (DEFAULT, index)), value, _MAX_DEPTH)
        for name, value in (function.__kwdefaults__ or {}).items():
            self._add(function.__module__, (*route, (ATTRIBUTE, "__kwdefaults__"), (ITEM, name)), value, _MAX_DEPTH)

    def _add(self, module: str, route: Route, value: Any, depth: int) -> None:
        if value is os.environ or value is sys.argv or any(value is one for one in (sys.stdout, sys.stderr)):
            return
        if id(value) not in self._dumped:
            self._dumped[id(value)] = value, None if isinstance(value, io.IOBase) else self._dump(value)
        pickled = self._dumped[id(value)][1]
        type_name = type(value).__qualname__
        if pickled is None:
            self._add_parts(Setting(module, route, type_name), value, depth)
        elif not _may_be_secret(value, pickled):
            self.secret_values.update(_credentials(str(route[-1][1]), value, _MAX_DEPTH))
            self.settings.append(Setting(module, route, type_name, *pickled))
        else:
            if id(value) not in self._secret_indices:
                self._secret_indices[id(value)] = len(self.secret_pickles)
                self.secret_pickles.append(pickled.data)
            checksum = lost_variables.SALT, _checksum(lost_variables.SALT, pickled.data)
            index = self._secret_indices[id(value)]
            self.settings.append(Setting(module, route, type_name, index, pickled.is_whole, checksum))

    def _add_parts(self, setting: Setting, value: Any, depth: int) -> None:
        module, route = setting[:2]
        if self._is_cache(route):
            return
        self.settings.append(setting)
        for step, part in _parts(value) if depth else ():
            if step[0] == ITEM or step[1] in self._walk.names or "getattr" in self._walk.names:
                self._add(module, (*route, step), part, depth - 1)

    def _is_cache(self, route: Route) -> bool:
        """Whether the pipeline's code makes this value, as it opens a connection on first use."""
        kind, key = route[-1]
        if kind == ATTRIBUTE:
            return key in self._walk.assigned or (len(route) > 1 and key in self._walk.changed_attributes)
        return route[-2][1] in self._walk.filled_containers


def _may_be_secret(value: Any, pickled: Pickled) -> bool:
    is_imported_function = type(value) is types.FunctionType and _route_to(value) is not None
    is_small = pickled.is_whole and len(pickled.data) <= _MAX_SECRET_BYTES
    return is_small and not is_imported_function and not isinstance(value, _NEVER_SECRET)


def _checksum(salt: bytes, data: bytes) -> int:
    """Has only 32 bits, so that it says little about the value."""
    return int.from_bytes(hmac.digest(salt, data, "sha256")[:4], "little")


def _route_to(owner: Any) -> Route | None:
    """None unless a template imports it. Everything else travels by value."""
    is_module = isinstance(owner, types.ModuleType)
    module = owner.__name__ if is_module else owner.__module__
    if module in MAIN_NAMES or module not in sys.modules:
        return None
    route = () if is_module else tuple((ATTRIBUTE, name) for name in owner.__qualname__.split("."))
    return route if _follow(sys.modules[module], route) is owner else None


def _is_setting(owner: Any, name: str, value: Any) -> bool:
    if not isinstance(owner, type):
        return not (name.startswith("__") and name.endswith("__"))
    is_descriptor = hasattr(type(value), "__get__") and type(value) is not types.FunctionType
    return not is_descriptor and not issubclass(owner, enum.Enum) and name != "_abc_impl"


def _parts(value: Any) -> Iterator[tuple[tuple[str, Any], Any]]:
    """Those of a dict, of a namespace, or of an object of the user's."""
    kind = type(value)
    if isinstance(value, dict):
        if len(value) <= _MAX_PARTS:
            yield from (((ITEM, key), part) for key, part in value.items() if type(key) in (str, int))
    elif kind.__name__.endswith("Namespace") or not is_library(kind.__module__):
        yield from (((ATTRIBUTE, name), part) for name, part in attributes_of(value).items())


def _credentials(name: str, value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        if redaction.is_credential(name, value):
            yield value
    elif depth:
        for (_, key), part in _parts(value):
            yield from _credentials(str(key), part, depth - 1)


# In the template


def _follow(value: Any, route: Route) -> Any:
    for kind, key in route:
        try:
            if kind == ATTRIBUTE:
                value = vars(value)[key] if isinstance(value, type) else getattr(value, key)
            else:
                value = (value.__defaults__ if kind == DEFAULT else value)[key]
        except (AttributeError, LookupError, TypeError):
            return _MISSING
    return value


def _assign(holder: Any, step: tuple[str, Any], value: Any) -> None:
    kind, key = step
    if kind == ATTRIBUTE:
        setattr(holder, key, value)
    elif kind == ITEM:
        holder[key] = value
    else:
        holder.__defaults__ = (*holder.__defaults__[:key], value, *holder.__defaults__[key + 1 :])


def apply(settings: list[Setting], secret_pickles: Sequence[bytes], dump: Dump) -> None:
    """Imports the modules, which runs user code. `secret_pickles` is empty if the secrets are lost."""
    modules = {setting.module: importlib.import_module(setting.module) for setting in settings}
    pickles = list(secret_pickles)
    loaded: dict[int, Any] = {}  # an object that has two names has one pickle
    for setting in settings:
        module = modules[setting.module]
        present = _follow(module, setting.route)
        if setting.data is None:
            if present is _MISSING or type(present).__qualname__ != setting.type_name:
                raise _cannot_travel(setting, "cannot be pickled, and importing the module does not make it")
            continue
        own = dump(present) if present is not _MISSING and setting.is_whole else None
        if isinstance(setting.data, int) and not pickles:
            _check_unchanged(setting, own)
            continue
        data = pickles[setting.data] if isinstance(setting.data, int) else setting.data
        if own != (data, True):
            try:
                if id(data) not in loaded:
                    loaded[id(data)] = pickling.loads_stored(data)
                _assign(_follow(module, setting.route[:-1]), setting.route[-1], loaded[id(data)])
            except Exception as error:
                raise _cannot_travel(setting, f"could not be set ({type(error).__name__}: {error})") from error


def _check_unchanged(setting: Setting, own: Pickled | None) -> None:
    assert setting.checksum is not None
    salt, checksum = setting.checksum
    if own is None or _checksum(salt, own.data) != checksum:
        raise lost_variables.lost_error(f"{setting.name}, which had another value when it was registered")


def _cannot_travel(setting: Setting, reason: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"the pipeline reads {setting.name}, which the program has set to an object of type {setting.type_name}. That "
        f"object {reason}. Create it on the worker instead, with setup= or on first use"
    )
