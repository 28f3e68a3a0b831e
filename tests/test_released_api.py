"""What a release has offered keeps working. `python tests/test_released_api.py` adds today's offer to the record."""

import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dataservice.command import _COMMANDS

RECORD = Path(__file__).with_name("released_api.json")
MODULES = ["dataservice", *(f"dataservice.{name}" for name in ("cluster", "coordination", "devices", "errors"))]
MADE_BY_FUNCTIONS = {"Dataset", "Loader"}
NEEDS_TORCH = "dataservice.DataLoader"


def parameters(function):
    """As they would be written, without annotations. Nothing for what cannot be called, or is built in."""
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return []
    bare = [one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()]
    return [("keyword " if one.kind is one.KEYWORD_ONLY else "") + str(one) for one in bare]


def names(wanted=lambda name: True):
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in (name for name in module.__all__ if wanted(f"{module.__name__}.{name}")):
            value = getattr(module, name)
            is_ours = inspect.isclass(value) and value.__module__.startswith("dataservice.")
            called = None if name in MADE_BY_FUNCTIONS else value.__init__ if is_ours else value
            found[f"{module.__name__}.{name}"] = parameters(called)
            for owner in reversed(value.__mro__) if is_ours else ():
                for member in vars(owner) if owner.__module__.startswith("dataservice.") else ():
                    if not member.startswith("_") and hasattr(value, member):
                        found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member))
    return found


def flags(command):
    usage = subprocess.run([sys.executable, "-m", "dataservice", command, "--help"], capture_output=True, text=True)
    return sorted(set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", usage.stdout, re.MULTILINE)))


def accepts_calls_of(now, released):
    positional = [one for one in released if not one.startswith(("keyword ", "**"))]
    added = set(now) - set(released)
    optional = all("=" in one or one.startswith("*") for one in added)
    return now[: len(positional)] == positional and set(released) <= set(now) and optional


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        (["a", "b=1", "c=2", "keyword e=4", "keyword d=3"], True),
        (["b=1", "a", "keyword d=3"], False),
        (["a", "b=2", "keyword d=3"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "keyword d=3", "keyword e"], False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(now, accepted):
    assert accepts_calls_of(now, ["a", "b=1", "keyword d=3"]) == accepted


@pytest.mark.parametrize("needs_torch", [False, True])
def test_every_released_name_takes_the_calls_that_it_took(needs_torch):
    if needs_torch:
        pytest.importorskip("torch")

    def wanted(name):
        return name.startswith(NEEDS_TORCH) == needs_torch

    released = {name: calls for name, calls in json.loads(RECORD.read_text())["names"].items() if wanted(name)}
    now = names(wanted)
    assert released
    assert [name for name in released if name not in now or not accepts_calls_of(now[name], released[name])] == []


def test_every_released_command_has_its_flags():
    for command, released in json.loads(RECORD.read_text())["flags"].items():
        assert set(released) <= set(flags(command)), command


if __name__ == "__main__":
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {"names": {}, "flags": {}}
    for name, now in names().items():
        if name not in record["names"] or accepts_calls_of(now, record["names"][name]):
            record["names"][name] = now
    for command in _COMMANDS:
        record["flags"][command] = sorted({*record["flags"].get(command, ()), *flags(command)})
    tables = (
        f' "{title}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(table.items()))
        + "\n }"
        for title, table in record.items()
    )
    RECORD.write_text("{\n" + ",\n".join(tables) + "\n}\n")
