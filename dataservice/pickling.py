"""Pickles values so that a class sent by value, such as one from a script, comes back as the same class.

cloudpickle alone would overwrite the original's methods with copies on the way back. So each such class gets a
token, and a process that knows the token never loads the copy.
"""

import contextvars
import functools
import io
import pickle
import random
import sys
import types
import uuid
import weakref
from typing import Any

import cloudpickle
import numpy as np

from dataservice import moved_modules

_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
_classes: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_copies: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()


def token_of(kind: type) -> str:
    if kind not in _tokens:
        remember(uuid.uuid4().hex, kind)
    return _tokens[kind]


def remember(token: str, kind: type) -> None:
    _tokens[kind] = token
    _classes[token] = kind


def _resolve(token: str, copy: bytes) -> type:
    kind = _classes.get(token)
    if kind is None:
        kind = loads_stored(copy)
        remember(token, kind)
    return kind


def _copy_of(kind: type) -> bytes:
    if kind not in _copies:
        try:
            _copies[kind] = cloudpickle.dumps(kind)
        except Exception:
            if kind not in _tokens:
                raise
            # Its methods use a global that cannot be pickled any more. Its author needs only the token.
            _copies[kind] = pickle.dumps(_Unknown(kind.__qualname__))
    return _copies[kind]


def send_only_tokens(classes: list[type]) -> None:
    """In a fork of the program, which knows these classes. A copy would hold every global that their methods use."""
    for kind in classes:
        _copies[kind] = pickle.dumps(_Unknown(kind.__qualname__))


class _Unknown:
    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return _refuse, (self.name,)


def _refuse(name: str) -> None:
    raise pickle.UnpicklingError(f"the class {name} exists only in the program that registered the dataset")


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with file names kept, and with `functools.cache` functions that cannot be found by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, functools._lru_cache_wrapper) and not _importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is types.CodeType and value.co_filename:  # cloudpickle drops it, and with it the traceback
            return _in_file, (value.replace(co_filename=""), value.co_filename)
        if type(value) is np.ndarray and not value.dtype.isnative and not value.dtype.hasobject:
            return _array, (bytearray(value.tobytes()), value.dtype, value.shape)  # NumPy would swap the bytes of some
        if (module := _module_of_draw(value)) is not None:
            return getattr, (module, value.__name__)
        return super().reducer_override(value)


def _module_of_draw(value: Any) -> types.ModuleType | None:
    """For a function such as `random.randint`. It would take a copy of the global generator, which nobody seeds."""
    if not isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return None
    for module, generator in ((random, random._inst), (np.random, np.random.mtrand._rand)):
        if value.__self__ is generator and hasattr(module, value.__name__):
            return module
    return None


def _array(data: bytearray, dtype: Any, shape: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, data)


def _in_file(code: types.CodeType, file: str) -> types.CodeType:
    return code.replace(co_filename=file)


def _importable(value: Any) -> bool:
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _ValuePickler(CodePickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            copy = _copy_of(value)
            return _resolve, (token_of(value), copy)
        return reduced


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _ValuePickler(file, protocol=5).dump(value)
    return file.getvalue()


loads = pickle.loads


is_forbidden = contextvars.ContextVar("whether unpickling is forbidden", default=False)
"""Set while a thread works ahead of a loop. It would wait for ever for a module whose import is running that loop."""


def loads_unless_forbidden(pickled: bytes) -> Any:
    if is_forbidden.get():
        raise pickle.UnpicklingError("unpickling runs user code, so it is left to the loop")
    return pickle.loads(pickled)


def loads_stored(pickled: bytes) -> Any:
    """`loads` for a pickle that an earlier release may have written."""
    return moved_modules.Unpickler(io.BytesIO(pickled)).load()


@functools.lru_cache(maxsize=256)
def load_type(pickled: bytes) -> Any:
    """`loads` for classes and dtypes, which every frame of a job repeats."""
    return loads_stored(pickled)
