"""Decides when a long wait is worth a line in the log."""

FIRST_SECONDS = 5.0
REPEAT_SECONDS = 60.0

_LATEST_WAKE_SECONDS = 1.0


def time_stood_still(asked_seconds: float, slept_seconds: float) -> float:
    """For how long a thread could not run, given a sleep that it asked for and how long that took. Usually 0.

    The program was then suspended, or another thread held the GIL. Either way, no peer is to blame for that time.
    """
    late = slept_seconds - asked_seconds
    return late if late > _LATEST_WAKE_SECONDS else 0.0


class WaitReports:
    """A report is due when a wait has lasted `FIRST_SECONDS`, and then once in every `REPEAT_SECONDS`.

    Args:
        began: When the wait began. By default, it begins with the first call of `is_due`.
    """

    def __init__(self, began: float | None = None) -> None:
        self._due_at = None if began is None else began + FIRST_SECONDS

    def is_due(self, now: float) -> bool:
        """Whether to report the wait now. After a True, the next report is `REPEAT_SECONDS` away."""
        if self._due_at is None:
            self._due_at = now + FIRST_SECONDS
        if now < self._due_at:
            return False
        self._due_at = now + REPEAT_SECONDS
        return True

    def reset(self) -> None:
        """Ends the wait. The next call of `is_due` begins a new one."""
        self._due_at = None
