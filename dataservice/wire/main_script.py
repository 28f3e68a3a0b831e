"""Makes the functions and classes of the program's main script known by name in a template.

They travel by value. `multiprocessing` pickles them by name, so a step could not hand one to a pool otherwise.
"""

import os
import sys
import types
from collections.abc import Iterable
from typing import Any

import cloudpickle

MAIN_NAMES = ("__main__", "__mp_main__")
"""The script has the second name in a process that `multiprocessing` has spawned."""


def send_by_value() -> None:
    """cloudpickle does that only for `__main__`."""
    script = sys.modules.get("__mp_main__")
    if script is not None and script.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)


def is_defined_there(value: Any) -> bool:
    """Whether the value is a function or a class at the top level of the script."""
    module = getattr(value, "__module__", None)
    return module in MAIN_NAMES and getattr(sys.modules.get(module), value.__qualname__, None) is value


def path() -> str:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.abspath(file) if isinstance(file, str) else ""


def install(script_path: str, definitions: Iterable[Any]) -> None:
    """A pool that spawns its processes imports the script from its path, as it does in the program."""
    script = types.ModuleType("__main__")
    if os.path.isfile(script_path):
        script.__file__ = script_path
    vars(script).update((value.__qualname__, value) for value in definitions)
    _replaced.append(sys.modules["__main__"])
    sys.modules.update(dict.fromkeys(MAIN_NAMES, script))


_replaced: list[types.ModuleType] = []
"""Their code is still running."""
