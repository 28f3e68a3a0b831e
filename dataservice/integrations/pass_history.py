"""The passes that a DataLoader has made over an iterable dataset, for the processes that hold copies of it.

PyTorch keeps one copy of the dataset for all epochs if `num_workers` is 0 or the workers are persistent. Such a copy
may count its passes, or shuffle itself in each. A copy in a new process must first repeat the earlier passes.
"""

import json
import os
import weakref
from typing import NamedTuple

from dataservice import linux


class Pass(NamedTuple):
    epoch: int
    was_finished: bool


class PassHistory:
    """It lies in a memory file, so forks of the program see later passes too."""

    def __init__(self) -> None:
        self._file = linux.memory_file("dataservice-passes")
        weakref.finalize(self, os.close, self._file).atexit = False
        self.restore([])

    def restore(self, runs: list[list[int]]) -> None:
        """Each run is a first epoch, a number of passes, and whether they were finished."""
        os.pwrite(self._file, json.dumps(runs).encode() + b"\n", 0)

    def load(self, runs: list[list[int]]) -> int | None:
        """Restores those of a state. Returns the first pass that was finished in only one of the two histories."""
        before = self._read()
        self.restore(runs)
        pairs = enumerate(zip(before, self._read(), strict=False))
        return next((at for at, (ours, theirs) in pairs if ours.was_finished != theirs.was_finished), None)

    def _read(self) -> list[Pass]:
        runs = json.loads(os.pread(self._file, os.fstat(self._file).st_size, 0).partition(b"\n")[0])
        return [Pass(first + step, bool(finished)) for first, count, finished in runs for step in range(count)]

    def begin(self, epoch: int, is_resumed: bool) -> None:
        """The epoch of a loaded state may be begun several times, and is one pass."""
        earlier = self.before(epoch) if is_resumed else self._read()
        self.restore(_runs_of([*earlier, Pass(epoch, False)]))

    def finish(self) -> None:
        passes = self._read()
        if passes:
            self.restore(_runs_of([*passes[:-1], Pass(passes[-1].epoch, True)]))

    def before(self, epoch: int) -> list[Pass]:
        """The passes before the one of this epoch, which is under way or is the next."""
        passes = self._read()
        for at in range(len(passes) - 1, max(len(passes) - 3, -1), -1):
            if passes[at].epoch == epoch:
                return passes[:at]
        return passes

    def runs_before(self, epoch: int) -> list[list[int]]:
        return _runs_of(self.before(epoch))


class FixedHistory(NamedTuple):
    """For a pickled dataset. It takes the later passes to be of `next_epoch` and the epochs after that."""

    passes: list[Pass]
    next_epoch: int

    def before(self, epoch: int) -> list[Pass]:
        return self.passes + [Pass(later, False) for later in range(self.next_epoch, epoch)]


def _runs_of(passes: list[Pass]) -> list[list[int]]:
    runs: list[list[int]] = []
    for epoch, was_finished in passes:
        if runs and runs[-1][0] + runs[-1][1] == epoch and runs[-1][2] == was_finished:
            runs[-1][1] += 1
        else:
            runs.append([epoch, 1, int(was_finished)])
    return runs
