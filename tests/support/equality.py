"""Compares elements bit for bit, types included."""

import dataclasses
import sys

import numpy as np


def fingerprint(value):
    kind = type(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return kind, value.dtype, value.shape, fingerprint(value.tolist())
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return kind, value.dtype, tuple(value.shape), fingerprint(value.tolist())
    if isinstance(value, dict):
        return kind, [(fingerprint(key), fingerprint(part)) for key, part in value.items()]
    if isinstance(value, (list, tuple)):
        return kind, [fingerprint(part) for part in value]
    if dataclasses.is_dataclass(value):
        return kind, [fingerprint(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return kind, value.hex() if kind is float else value


def assert_same(actual, expected):
    assert fingerprint(actual) == fingerprint(expected)


def outcome(iterable):
    """The elements, and the type and message of the error that ended them."""
    elements = []
    try:
        elements.extend(map(fingerprint, iterable))
    except Exception as error:
        return elements, type(error), str(error)
    return elements, None, None
