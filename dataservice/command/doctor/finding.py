"""One line of the doctor's report."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A fact about this machine. `advice` is set if the fact slows or stops a loader, and says what to do."""

    label: str
    value: str
    advice: str = ""
