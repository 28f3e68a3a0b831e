"""Lays out text for a terminal, which must never obey a character that a user or a server chose."""

import logging
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence

from dataservice.wire.text import tame as tame
from dataservice.wire.text import tame_lines as tame_lines

_MAX_CELL = 48


class TameFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return tame_lines(super().format(record))


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _character_width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _width(text: str) -> int:
    return sum(map(_character_width, text))


def _cell(value: object) -> str:
    text = tame(str(value))
    return text if len(text) <= _MAX_CELL else f"{text[: _MAX_CELL - 3]}..."


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A column whose head begins with ">" is set to the right. Long cells are cut, except in the last column."""
    cells = [[head.lstrip(">") for head in heads], *([*map(_cell, row[:-1]), tame(str(row[-1]))] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(text: str, head: str, width: int) -> str:
        space = " " * (width - _width(text))
        return space + text if head.startswith(">") else text + space

    return ["  ".join(map(padded, row, heads, widths)).rstrip() for row in cells]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def data_size(size: float) -> str:
    power = sum(size >= 999.5 * 1000**below for below in range(3))
    return f"{rate(size / 1000**power)} {('B', 'kB', 'MB', 'GB')[power]}"


def data_rate(bytes_per_second: float) -> str:
    return f"{data_size(bytes_per_second)}/s"
