"""Reads the columns that folder names such as `label=cat` hold, as Hive, Spark and pyarrow write them."""

import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

from dataservice.sources.tables.arrow_types import pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def columns_of(names: Sequence[str], given_path: str, is_asked_for: Callable[[str], bool]) -> dict[str, Any]:
    """For each key, an Arrow array with a value for each file.

    A folder that holds all the files, and that the user has spelled out, is only where the data lies. So
    `runs/lr=0.1/data` has no column `lr`, unless it is asked for.

    Args:
        names: The files' paths.
        given_path: The first of the paths that the user gave.
        is_asked_for: Whether `columns` or `filters` names a key.
    """
    folders = [os.path.dirname(name) for name in names]
    pairs = {folder: _pairs(folder) for folder in dict.fromkeys(folders)}
    spelled_out = _pairs(given_path if "://" in given_path else os.path.abspath(os.path.expanduser(given_path)))
    columns = {}
    for key in dict.fromkeys(key for own in pairs.values() for key in own):
        texts = [pairs[folder].get(key, _NULL) for folder in folders]
        if is_asked_for(key) or set(texts) != {spelled_out.get(key)}:
            columns[key] = _typed(texts)
    return columns


def _pairs(path: str) -> dict[str, str]:
    parts = (name.partition("=") for name in path.split("/"))
    return {urllib.parse.unquote(key): urllib.parse.unquote(text) for key, equals, text in parts if key and equals}


def _typed(texts: list[str]) -> Any:
    """Integers only if nothing is lost by that, as the zeros of "007" would be."""
    present = set(texts) - {_NULL}
    if present and all(map(_INTEGER.fullmatch, present)):
        return pa.array([None if text == _NULL else int(text) for text in texts], pa.int64())
    return pa.array([None if text == _NULL else text for text in texts], pa.large_string())
