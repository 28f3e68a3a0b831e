"""The answer to whether early work may be used."""

import enum


class ReadsVerdict(enum.Enum):
    """What the shell has found out about the files that early work has read."""

    UNCHANGED = enum.auto()
    UNCERTAIN = enum.auto()
    """The list is incomplete, or a file has changed that the code only names."""
    CHANGED = enum.auto()
    """User code has seen the former content of a file."""
