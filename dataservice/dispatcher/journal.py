"""Commits the state's updates in groups, off the event loop, and tells calls when theirs are on disk."""

import asyncio
import logging

from dataservice._protos.journal_pb2 import Update
from dataservice.dispatcher import disk
from dataservice.dispatcher.journal_file import JournalFile
from dataservice.dispatcher.state import State
from dataservice.errors import Unavailable

logger = logging.getLogger("dataservice.dispatcher")

_RETRY_SECONDS = 0.2


class Journal:
    """Without a file it records nothing, and nobody waits.

    A group is cut on the event loop, between the dispatcher's decisions, so a replay never ends inside one.
    """

    def __init__(self, state: State, file: JournalFile | None) -> None:
        self._state = state
        self._file = file
        self._pending: list[bytes] = []
        self._committed = 0
        self._fault: str | None = None
        self._due = asyncio.Event()
        self._tried = asyncio.Event()
        self._closed = False
        if file is not None:
            state.on_update = self._record

    @property
    def recorded(self) -> int:
        """How many updates this process has made."""
        return self._committed + len(self._pending)

    @property
    def caught_up(self) -> bool:
        return not self._pending

    def _record(self, update: Update) -> None:
        self._pending.append(update.SerializeToString())
        self._due.set()

    def check_writable(self) -> None:
        if self._fault is not None:
            raise Unavailable(self._fault)

    async def durable(self, seconds: float | None = None) -> None:
        """Returns once every update so far is on disk. Raises Unavailable if the disk fails, or takes longer."""
        if self._file is None or self.caught_up:
            return
        try:
            await asyncio.wait_for(self._reach(self.recorded), seconds)
        except asyncio.TimeoutError:
            raise Unavailable(
                f"the dispatcher has waited {seconds:.1f} s for a write to its work directory "
                f"{self._file.path.parent}. Check that disk"
            ) from None

    async def _reach(self, count: int) -> None:
        while self._committed < count:
            self.check_writable()
            await self._tried.wait()

    async def write_until_closed(self) -> None:
        while self._file is not None:
            await self._due.wait()
            last_try = self._closed
            self._due.clear()
            if self._pending:
                await self._commit(self._file)
            if last_try:
                return
            if self._fault is not None:
                await asyncio.sleep(_RETRY_SECONDS)
                self._due.set()

    def close(self) -> None:
        """What is pending gets one more try."""
        self._closed = True
        self._due.set()

    async def _commit(self, file: JournalFile) -> None:
        group = list(self._pending)
        snapshot = [update.SerializeToString() for update in self._state.snapshot()] if file.compaction_due else None
        try:
            await asyncio.to_thread(file.commit, group, snapshot)
        except OSError as error:
            if self._fault is None:
                logger.error("%s", disk.unwritable(file.path.parent, error))
            self._fault = str(disk.unwritable(file.path.parent, error))
        else:
            if self._fault is not None:
                logger.warning("the work directory %s can be written again", file.path.parent)
            self._fault = None
            self._committed += len(group)
            del self._pending[: len(group)]
        self._tried.set()
        self._tried = asyncio.Event()
