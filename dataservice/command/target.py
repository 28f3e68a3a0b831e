"""Finds the dataset that "module:name" or "file.py:name" stands for."""

import argparse
import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle

from dataservice import serving
from dataservice.command import service
from dataservice.dataset.dataset import Dataset
from dataservice.errors import InvalidArgument, NotFound


def _add_dataset(result: argparse.ArgumentParser) -> None:
    result.add_argument(
        "dataset",
        type=_target,
        metavar="MODULE:NAME",
        help="a Dataset, or a function without arguments that returns one, as in data:train or src/data.py:train",
    )


def plain_parser(command: str, description: str) -> argparse.ArgumentParser:
    """For a command that runs the dataset in its own process."""
    result = argparse.ArgumentParser(f"dataservice {command}", description=description)
    _add_dataset(result)
    return result


def parser(command: str, description: str) -> argparse.ArgumentParser:
    result = service.parser(command, description, dispatcher=None)
    _add_dataset(result)
    result.add_argument(
        "--executors",
        type=serving.whole_number(1, 4096),
        metavar="N",
        help="without --dispatcher, how many processes run the pipeline (default: the cores that this one may use)",
    )
    return result


def _is_file(place: str) -> bool:
    return place.endswith(".py") or os.sep in place


def _target(text: str) -> str:
    place, _, name = text.rpartition(":")
    relative = place.startswith(".") and not _is_file(place)
    if not place or relative or not all(part.isidentifier() for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form module:name or file.py:name")
    return text


def _run_file(path: Path) -> ModuleType:
    """As Python runs a script, but not as `__main__`. Its code travels by value too, so workers need no copy."""
    if not path.is_file():
        raise NotFound(f"there is no file {str(path)!r}")
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_dataservice_script"
    if (spec := importlib.util.spec_from_file_location(name, path)) is None or spec.loader is None:
        raise InvalidArgument(f"{str(path)!r} is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):  # and not one that it imports
            raise NotFound(f"there is no module {name!r} in this folder or on Python's path") from None
        raise


def load(target: str) -> Dataset:
    place, _, name = target.rpartition(":")
    sys.argv[:] = [place]  # it may read flags of its own
    module = _run_file(Path(place).absolute()) if _is_file(place) else _import(place)
    found: object = module
    for part in name.split("."):
        if not hasattr(found, part):
            others = ", ".join(key for key, value in vars(module).items() if isinstance(value, Dataset))
            listing = f". Its datasets are: {others}" if others else ""
            raise NotFound(f"{place} has no {name!r}{listing}")
        found = getattr(found, part)
    verb = "is"
    if callable(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise InvalidArgument(f"{target} cannot be called without arguments: {error}") from None
        found = found()
        verb = "returns"
    if not isinstance(found, Dataset):
        advice = ". Name the dataset before distribute()" if type(found).__name__ == "Loader" else ""
        raise InvalidArgument(f"{target} {verb} a value of type {type(found).__name__}, not a Dataset{advice}")
    return found
