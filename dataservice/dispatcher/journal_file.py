"""The journal on disk. Every method waits for the disk, and a write that fails may be tried again."""

import logging
import os
from pathlib import Path

from dataservice.dispatcher import disk, journal_format
from dataservice.dispatcher.state import State

logger = logging.getLogger("dataservice.dispatcher")

_COMPACT_BYTES = 256 << 10


class JournalFile:
    """Call `read`, then `recover`, before any write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = journal_format.VERSION
        self._snapshot_end = self._end = 0
        self._appendable = False
        """False while it is not certain which file a crash would leave. Only a rewrite mends that."""
        self._compaction_failed = False

    def read(self) -> State:
        """Changes nothing on disk."""
        try:
            data = self.path.read_bytes()
        except FileNotFoundError:
            return State()
        state, self._snapshot_end, self._end, self.version = journal_format.replay(data, str(self.path))
        return state

    def recover(self) -> None:
        """Clears away what a crash left. It needs no room on the disk, unless there is no journal yet."""
        if not self._end:
            self._rewrite([])
            return
        disk.draft_of(self.path).unlink(missing_ok=True)
        if torn := self.path.stat().st_size - self._end:
            logger.warning("dropping a torn tail of %d bytes at offset %d of %s", torn, self._end, self.path)
        os.truncate(self.path, self._end)
        # A killed process may have left its last record, or its last rename, only in the page cache.
        disk.sync(self.path)
        disk.sync(self.path.parent)
        self._appendable = True

    def upgrade(self, state: State) -> None:
        """Replaces a journal of an older version with a snapshot of `state`. None of the old records stays."""
        self._rewrite([update.SerializeToString() for update in state.snapshot()])

    @property
    def compaction_due(self) -> bool:
        """Keeps the file within twice its snapshot, at a constant cost for each byte that is appended."""
        return not self._appendable or self._end - self._snapshot_end > max(_COMPACT_BYTES, self._snapshot_end)

    def commit(self, updates: list[bytes], snapshot: list[bytes] | None = None) -> None:
        """A crash leaves all of the updates or none. A snapshot, which includes them, replaces the whole journal."""
        if snapshot is not None:
            try:
                self._rewrite(snapshot)
                self._compaction_failed = False
                return
            except OSError as error:
                if not self._appendable:
                    raise
                if not self._compaction_failed:
                    logger.warning("cannot compact %s, so it grows for now: %s", self.path, error.strerror)
                self._compaction_failed = True
        self._append(updates)

    def _append(self, updates: list[bytes]) -> None:
        record = journal_format.encode_record(updates, self._end)
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            if os.fstat(descriptor).st_size > self._end:  # a failed try, which must not mix with this one
                os.ftruncate(descriptor, self._end)
                os.fsync(descriptor)
            disk.write_at(descriptor, record, self._end)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        self._end += len(record)

    def _rewrite(self, snapshot: list[bytes]) -> None:
        """A crash leaves the old journal or the new one."""
        data = journal_format.encode_start(snapshot)
        disk.replace(self.path, [data], len(data))
        self.version = journal_format.VERSION
        self._snapshot_end = self._end = len(data)
        self._appendable = False
        disk.sync(self.path.parent)
        self._appendable = True
