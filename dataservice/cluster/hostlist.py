"""Expands Slurm's short forms for lists of hosts and of task counts."""

import itertools
import math
import re

from dataservice.errors import InvalidArgument

MAX_HOSTS = 65_536
MAX_NAME = 253

_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+|[\[\]]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = re.compile(r"([0-9]{1,5})(?:\(x([0-9]{1,9})\))?")


def expand_hosts(text: str) -> list[str]:
    """`n[08-10],gpu` gives n08, n09, n10 and gpu. Sizes are checked before any name is made."""
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        if entry in ("[", "]"):
            raise InvalidArgument(f"the host list {text!r:.200} has a {entry!r} without its partner")
        pieces = re.split(r"[\[\]]", entry)
        literals = pieces[::2]
        brackets = [_ranges(piece, text) for piece in pieces[1::2]]
        widths = [max(max(width, len(str(span[-1]))) for span, width in bracket) for bracket in brackets]
        if sum(map(len, literals)) + sum(widths) > MAX_NAME:
            raise InvalidArgument(f"the host list {text!r:.200} has a name of more than {MAX_NAME} characters")
        if len(hosts) + math.prod(sum(len(span) for span, _ in bracket) for bracket in brackets) > MAX_HOSTS:
            raise InvalidArgument(f"the host list {text!r:.200} names more than {MAX_HOSTS:,} hosts")
        choices = [
            [f"{literal}{number:0{width}}" for span, width in bracket for number in span]
            for literal, bracket in zip(literals, brackets, strict=False)
        ]
        # In Slurm's order the last bracket changes fastest, then the first, then the second.
        starts = ["".join(reversed(parts)) for parts in itertools.product(*reversed(choices[:-1]))]
        hosts += [start + end + literals[-1] for start in starts for end in (choices[-1] if choices else [""])]
    return hosts


def _ranges(bracket: str, text: str) -> list[tuple[range, int]]:
    """Each with the width of its first number, to which all of them are padded."""
    ranges = []
    for part in bracket.split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise InvalidArgument(
                f"the host list {text!r:.200} has {part!r:.50} in place of a number or a rising range"
            )
        ranges.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


def expand_counts(text: str) -> list[int]:
    """`3(x2),1` gives 3, 3 and 1."""
    counts: list[int] = []
    for part in text.split(","):
        match = _COUNT.fullmatch(part.strip())
        if not match:
            raise InvalidArgument(f"the task counts {text!r:.200} have {part!r:.50} in place of a count such as 3(x2)")
        if len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise InvalidArgument(f"the task counts {text!r:.200} are for more than {MAX_HOSTS:,} hosts")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
