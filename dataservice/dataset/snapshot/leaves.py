"""Stores what a frame does not hold as plain bytes: dtypes as text, and classes and other leaves as pickles."""

import ast
import contextlib
import functools
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from dataservice import moved_modules, pickling
from dataservice.dataset.plan.fingerprint import class_name
from dataservice.errors import DataLoss, FailedPrecondition

_DTYPE = b"D"  # no pickle starts so


def is_pickle(data: bytes) -> bool:
    return not data.startswith(_DTYPE)


@functools.lru_cache(maxsize=256)
def _load_dtype(data: bytes) -> Any:
    return npy.descr_to_dtype(ast.literal_eval(data[1:].decode()))


def _dump_dtype(dtype: np.dtype[Any]) -> bytes | None:
    """None unless the text says all that there is to it."""
    with contextlib.suppress(TypeError, ValueError):
        data = _DTYPE + ascii(dtype.descr if dtype.names else dtype.str).encode()
        if pickle.dumps(_load_dtype(data)) == pickle.dumps(dtype):
            return data
    return None


class _Pickler(pickling.CodePickler):
    def __init__(self, file: io.BytesIO, classes: Mapping[str, type]) -> None:
        super().__init__(file, protocol=5)
        self._classes = classes

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type) and self._classes.get(class_name(value)) is value:
            return class_name(value), pickling.dumps(value)
        return None


class _Unpickler(moved_modules.Unpickler):
    def __init__(self, data: bytes, classes: Mapping[str, type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, pid: Any) -> Any:
        return self._classes.get(pid[0]) or pickling.load_type(pid[1])


class Leaves:
    """`classes` are the pipeline's own by name, so that a script's class is the same class in its next run."""

    def __init__(self, classes: Mapping[str, type], allow_pickle: bool) -> None:
        self._classes = classes
        self.allow_pickle = allow_pickle

    def dumps(self, value: Any) -> bytes:
        if isinstance(value, np.dtype) and (data := _dump_dtype(value)) is not None:
            return data
        file = io.BytesIO()
        _Pickler(file, self._classes).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        if not is_pickle(data):
            try:
                return _load_dtype(data)
            except Exception:  # Python's parser and NumPy raise errors of many kinds
                raise DataLoss(f"damaged frame: {data[1:]!r:.100} is not a dtype") from None
        if not self.allow_pickle:
            raise refusal("the snapshot")
        return _Unpickler(data, self._classes).load()


def refusal(holder: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"{holder} holds pickled objects, and loading those can run any code. If you trust whoever wrote it, "
        "pass allow_pickle=True to from_snapshot"
    )
