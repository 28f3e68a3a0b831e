"""Measures how long the loop has waited for one stream, and decides when the workers should hear of it."""

from dataservice._protos import types_pb2

_TELL_SECONDS = 0.05
_AWAY_SECONDS = 0.5  # between two polls: the loop was not waiting for this stream
_BACKUP_SECONDS = 1.0


class WaitClock:
    """After a wait of `stuck_seconds`, the workers are also asked where their executors are."""

    def __init__(self, stuck_seconds: float) -> None:
        self._stuck_seconds = stuck_seconds
        self._polled_at: float | None = None
        self._began_at = 0.0
        self._tell_at = 0.0
        self._told_at: float | None = None

    def on_waiting(self, now: float) -> types_pb2.Awaited | None:
        """Returns what to tell the workers now, if anything."""
        if self._polled_at is None or now - self._polled_at > _AWAY_SECONDS:
            self._began_at = now
            self._tell_at = now + _TELL_SECONDS
        self._polled_at = now
        if now < self._tell_at:
            return None
        waited = now - self._began_at
        self._tell_at = now + max(_TELL_SECONDS, min(waited, 4 * self._stuck_seconds) / 8)
        self._told_at = now
        return types_pb2.Awaited(seconds=waited, report=waited >= self._stuck_seconds)

    def end(self) -> None:
        self._polled_at = None

    def seconds(self, now: float) -> float:
        return 0.0 if self._polled_at is None else now - self._began_at

    def may_have_caused_backups(self, now: float) -> bool:
        """For each frame. True for a while after a reported wait, and once more after that, however late."""
        told_at = self._told_at
        if told_at is not None and now - told_at >= _BACKUP_SECONDS:
            self._told_at = None
        return told_at is not None
