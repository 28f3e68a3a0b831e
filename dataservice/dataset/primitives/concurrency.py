"""Finds how many calls of a function that waits should run at once. It has no threads and no clock.

Theory of operation
-------------------

While `limit` calls are under way, they end at the rate `limit / their mean duration`. A *window* measures that rate for
one limit. After a window at the *settled* limit, the next window *tries* a higher or a lower one. A higher limit is
kept if it is clearly faster, and a lower one if it is as fast. The search then goes on in the same direction.
Otherwise it turns round with a smaller step, and first rests for some windows at the settled limit.

A higher limit is not tried while the calls never fill the present one, or while they keep the process's core busy.
"""

import math

MOST_CALLS = 256

_FIRST_LIMIT = 8
_LARGEST_STEP = 2.0
_SMALLEST_STEP = 1.2
_LEAST_CALLS = 16
_LEAST_SECONDS = 0.02
_BUSY_SHARE = 0.9
_NEEDED_GAIN = 0.15  # as a power of the step: twice the calls must be 11% faster
_LONGEST_REST = 16  # windows


class ConcurrencySearch:
    """Call `call_ended` for each call that has both started and ended under the present `window`."""

    def __init__(self, now: float, cpu_seconds: float) -> None:
        self.limit = _FIRST_LIMIT
        self.window = 0
        self._settled = self.limit
        self._settled_rate = 0.0
        self._step = _LARGEST_STEP
        self._goes_up = True
        self._rest = 0
        self._next_rest = 0
        self._begin_window(now, cpu_seconds)

    def _begin_window(self, now: float, cpu_seconds: float) -> None:
        self.window += 1
        self._began_at = now
        self._cpu_before = cpu_seconds
        self._calls = 0
        self._call_seconds = 0.0
        self._concurrency = 0

    def call_ended(self, seconds: float, running: int, now: float) -> bool:
        """`running` calls were under way when it started, itself included. Returns whether to call `end_window`."""
        self._calls += 1
        self._call_seconds += seconds
        self._concurrency = max(self._concurrency, running)
        return self._calls >= max(_LEAST_CALLS, 2 * self.limit) and now - self._began_at >= _LEAST_SECONDS

    def end_window(self, now: float, cpu_seconds: float) -> None:
        rate = self._concurrency * self._calls / max(self._call_seconds, 1e-9)
        is_busy = cpu_seconds - self._cpu_before > _BUSY_SHARE * (now - self._began_at)
        may_rise = self._concurrency >= self.limit and not is_busy and self.limit < MOST_CALLS
        if self.limit == self._settled or self._is_better(rate):
            self._keep(rate, may_rise)
        else:
            self._turn_round()
        self._begin_window(now, cpu_seconds)

    def _is_better(self, rate: float) -> bool:
        return bool(rate > self._settled_rate * (self.limit / self._settled) ** _NEEDED_GAIN)

    def _keep(self, rate: float, may_rise: bool) -> None:
        if self.limit != self._settled:
            self._next_rest = 0
        self._settled = self.limit
        self._settled_rate = rate
        if self._rest:
            self._rest -= 1
        elif self._goes_up and may_rise:
            self.limit = min(math.ceil(self.limit * self._step), MOST_CALLS)
        elif not self._goes_up and self.limit > 1:
            self.limit = max(1, math.floor(self.limit / self._step))
        else:
            self._goes_up = not self._goes_up
            self._rest = _LONGEST_REST if self._goes_up else 2

    def _turn_round(self) -> None:
        self.limit = self._settled
        self._goes_up = not self._goes_up
        self._step = max(math.sqrt(self._step), _SMALLEST_STEP)
        self._rest = self._next_rest
        self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
