"""Replaces a method of a trainer's class."""

import functools
from collections.abc import Callable
from typing import Any


def replace_method(kind: type, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` is called with the former method, and then with that method's arguments."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords)

    setattr(kind, name, method)
