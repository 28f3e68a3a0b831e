"""Decides how a job has ended, from how its clients have left."""

from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.wire.text import counted


@dataclass
class Departures:
    """The clients that have left since one last joined. A newcomer may take the place of one that has failed."""

    is_cancelled: bool = False
    _first_error: str = ""
    _silent: int = 0

    def add(self, usage: pb.Usage, fell_silent: bool) -> None:
        self._first_error = self._first_error or usage.error
        self._silent += fell_silent

    def outcome(self, is_epoch_finished: bool) -> tuple[str, str]:
        """One word, and the error if there is one."""
        if self._first_error:
            return "failed", self._first_error
        if self.is_cancelled:
            return "cancelled", ""
        if self._silent:
            cause = "Its program was killed or suspended, or cannot reach the dispatcher"
            return "lost", f"{counted(self._silent, 'client')} fell silent without closing its loader. {cause}."
        return "finished" if is_epoch_finished else "stopped", ""
