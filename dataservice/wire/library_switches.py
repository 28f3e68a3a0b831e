"""Carries the settings of Python and of libraries that change what a step gives or raises."""

import contextlib
import contextvars
import importlib
import locale
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple


class _Switch(NamedTuple):
    """Its functions take the module. Its values must be plain, since a worker may lack the library."""

    module: str
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _attribute(module: str, name: str, default: Any) -> _Switch:
    return _Switch(
        module, default, lambda owner: getattr(owner, name), lambda owner, value: setattr(owner, name, value)
    )


def _pair(module: str, getter: str, setter: str, default: Any) -> _Switch:
    return _Switch(
        module, default, lambda owner: getattr(owner, getter)(), lambda owner, value: getattr(owner, setter)(value)
    )


def _locale(category: int) -> _Switch:
    return _Switch(
        "locale", "C", lambda _: locale.setlocale(category), lambda _, name: locale.setlocale(category, name)
    )


def _read_decimal(decimal: Any) -> tuple[int, str]:
    """`getcontext` may set a context variable, and any such variable slows this thread's NumPy calls a little."""
    context = contextvars.copy_context().run(decimal.getcontext)
    return context.prec, context.rounding


def _write_decimal(decimal: Any, value: tuple[int, str]) -> None:
    for context in (decimal.getcontext(), decimal.DefaultContext):
        context.prec, context.rounding = value


def _write_jax_x64(_: Any, value: bool) -> None:
    """Most pipelines of a JAX program do not import it."""
    os.environ["JAX_ENABLE_X64"] = str(value)


def _read_jax_x64(_: Any) -> bool:
    return "jax" in sys.modules and bool(sys.modules["jax"].config.jax_enable_x64)


def capture_filters() -> list[tuple[Any, ...]]:
    """The filters of `warnings`, if any of them turns a warning into an error."""
    if all(action != "error" for action, *_ in warnings.filters):
        return []
    return [
        (action, _pattern(text), kind.__module__, kind.__qualname__, _pattern(module), line)
        for action, text, kind, module, line in warnings.filters
        if isinstance(kind, type)
    ]


def _pattern(matcher: Any) -> str:
    return re.escape(matcher) + r"\Z" if isinstance(matcher, str) else getattr(matcher, "pattern", "")


def apply_filters(filters: list[tuple[Any, ...]]) -> None:
    """After the dataset's imports. In the program, most of those came before the filters."""
    for action, text, home, name, module, line in reversed(filters):
        kind = getattr(sys.modules.get(home), name, None)
        if kind is not None:  # code that has not been imported cannot warn with it
            warnings.filterwarnings(action, text, kind, module, line)


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_SWITCHES = {
    "recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit", 1000),
    "digits of an int": _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits", 4300),
    "csv field size": _pair("csv", "field_size_limit", "field_size_limit", 131072),
    "decimal context": _Switch("decimal", (28, "ROUND_HALF_EVEN"), _read_decimal, _write_decimal),
    "truncated images": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False),
    "image pixels": _attribute("PIL.Image", "MAX_IMAGE_PIXELS", 89478485),
    "PNG text chunk": _attribute("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", 1 << 20),
    "PNG text memory": _attribute("PIL.PngImagePlugin", "MAX_TEXT_MEMORY", 64 << 20),
    "NumPy errors": _Switch("numpy", _NUMPY_ERRORS, lambda np: np.geterr(), lambda np, value: np.seterr(**value)),
    "torch dtype": _Switch(
        "torch",
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torchvision images": _pair("torchvision", "get_image_backend", "set_image_backend", "PIL"),
    "JAX x64": _Switch("sys", False, _read_jax_x64, _write_jax_x64),
    "locale's order": _locale(locale.LC_COLLATE),
    "locale's money": _locale(locale.LC_MONETARY),
    "locale's numbers": _locale(locale.LC_NUMERIC),
    "locale's times": _locale(locale.LC_TIME),
}


def capture() -> dict[str, Any]:
    """Those that differ from their defaults."""
    values = {}
    for name, switch in _SWITCHES.items():
        with contextlib.suppress(KeyError, AttributeError):  # it is not imported, or is a version without the switch
            value = switch.read(sys.modules[switch.module])
            if value != switch.default:
                values[name] = value
    return values


def apply(values: dict[str, Any]) -> None:
    for name, value in values.items():
        with contextlib.suppress(ImportError):  # user code cannot import it either
            _SWITCHES[name].write(importlib.import_module(_SWITCHES[name].module), value)


def interpreter_flags() -> list[str]:
    """The flags that change what code does."""
    flags = ["-O"] * sys.flags.optimize + ["-b"] * sys.flags.bytes_warning
    return [*flags, "-Xutf8"] if sys._xoptions.get("utf8") in (True, "1") else flags
