"""How many splits to compute at once and ahead, judged by what recent ones cost."""

_RUN_SECONDS = 0.025
RUN_BYTES = 8 << 20
"""A run is the consecutive splits of one frame. Small splits are run together up to these."""
_OVERLAPPING_RUN_SECONDS = 0.15  # threads fall idle at the end of each run

RUNS_PER_EXECUTOR = 3  # one being computed, one queued behind it, and one waiting to be read
LINGER_SECONDS = 30.0  # for which a shared session outlasts its last subscriber
_AHEAD_SECONDS = 0.15
_AHEAD_BYTES = 16 << 20


def run_seconds(overlaps: bool) -> float:
    return _OVERLAPPING_RUN_SECONDS if overlaps else _RUN_SECONDS


class Pace:
    """The cost of one split of one stage."""

    def __init__(self, overlaps: bool = False) -> None:
        self.run_seconds = run_seconds(overlaps)
        self.seconds = 0.0
        self.bytes = 0.0
        """0 until a split has been seen."""
        self._longest_run = 0
        self._known: dict[tuple[int, int], tuple[int, int]] = {}
        """By executors and budget, the run length and the window since the latest split. A worker asks often."""

    def observe(self, splits: int, seconds: float, size: int) -> None:
        seconds = max(seconds / splits, 1e-6)
        per_split = max(size / splits, 1.0)
        self.seconds = (self.seconds + seconds) / 2 if self.bytes else seconds
        # It rises at once, since the budget depends on it.
        self.bytes = max(per_split, 0.75 * self.bytes + 0.25 * per_split)
        self._longest_run = max(self._longest_run, splits)
        self._known = {}

    @property
    def is_large(self) -> bool:
        """Whether one split is more than a run should hold."""
        return self.bytes > RUN_BYTES

    def run_length(self, executors: int, budget: int) -> int:
        return (self._known.get((executors, budget)) or self._work_out(executors, budget))[0]

    def window(self, executors: int, budget: int) -> int:
        """How many splits may be under way or unread. Within a given budget, that may be none."""
        return (self._known.get((executors, budget)) or self._work_out(executors, budget))[1]

    def _work_out(self, executors: int, budget: int) -> tuple[int, int]:
        run_length = self._run_length(executors, budget)
        self._known[executors, budget] = known = run_length, self._window(executors, budget, run_length)
        return known

    def _run_length(self, executors: int, budget: int) -> int:
        if not self.bytes:
            return 1
        size = min(RUN_BYTES, budget / (RUNS_PER_EXECUTOR * executors)) if budget else RUN_BYTES
        return max(1, int(min(self.run_seconds / self.seconds, size / self.bytes, 4 * self._longest_run)))

    def _window(self, executors: int, budget: int, run_length: int) -> int:
        if not self.bytes:
            return 0 if budget else 2 * executors
        if budget:
            return int(budget / self.bytes)
        if self.is_large:  # memory is dear, and one that waits to be read is enough for all executors
            return 2 * executors + 1
        return max(RUNS_PER_EXECUTOR * executors * run_length, self.cheap_lead(executors))

    def cheap_lead(self, executors: int) -> int:
        """How many splits take so little time and memory that they are worth computing ahead in any case."""
        return int(min(_AHEAD_BYTES / self.bytes, executors * _AHEAD_SECONDS / self.seconds)) if self.bytes else 0
