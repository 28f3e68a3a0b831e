"""A task's memory file, which knows who really uses each slot, whatever the worker's core believes."""

import collections

from dataservice._native.memory import Buffer

SLOT_BYTES = 1 << 14


class Use:
    """A loan, a send or a run, from its start until `end`."""

    def __init__(self, file, slot, kind, borrower=None):
        self._uses = file.uses[slot]
        self.kind = kind
        self.borrower = borrower
        self._uses.append(self)

    def end(self):
        if self in self._uses:
            self._uses.remove(self)


class MemoryFile:
    def __init__(self):
        self.slots = {}
        self.uses = collections.defaultdict(list)
        self.descriptors = set()
        """The borrowers that have one, or will have once a message arrives."""
        self.is_closed = False

    def add_slot(self, slot):
        self.slots[slot] = Buffer.allocate(SLOT_BYTES)

    def begin_use(self, slot, kind, borrower=None):
        assert not self.is_closed, f"a {kind} began in a closed file"
        others = {use.kind for use in self.uses[slot]}
        assert "run" not in others, f"a {kind} began in slot {slot} while a run fills it"
        assert not (others and kind in ("run", "owned loan")), f"a {kind} began in slot {slot}, which has a {others}"
        return Use(self, slot, kind, borrower)

    def write(self, slot, data):
        memoryview(self.slots[slot])[: len(data)] = data

    def read(self, slot, size):
        return memoryview(self.slots[slot])[:size]

    def free(self, slot, start):
        kinds = [use.kind for use in self.uses[slot]]
        assert not kinds, f"slot {slot} was freed during a {kinds[0]}"
        self.write(slot, bytes(self.read(slot, start)).ljust(SLOT_BYTES, b"\0"))

    def has_let_go(self, borrower):
        has_loan = any(use.borrower == borrower for uses in self.uses.values() for use in uses)
        return borrower not in self.descriptors and not has_loan

    def close(self):
        kinds = {use.kind for uses in self.uses.values() for use in uses}
        assert not kinds & {"run", "send"}, f"the file was closed during a {kinds}"
        self.is_closed = True
