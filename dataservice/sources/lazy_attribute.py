"""An attribute that is computed at its first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class lazy_attribute(Generic[_Value]):
    """`functools.cached_property` without a lock. Two threads that ask at once may both compute the value.

    Before Python 3.12, that decorator has one lock for all instances of a class. So requests for different files
    would wait for each other, and a child that is forked during such a request would wait for ever.
    """

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value: _Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
