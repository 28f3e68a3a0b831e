"""Decides when a job can do without the workers on other machines than its consumer's."""

from dataservice._protos import dispatcher_pb2 as pb

_WINDOW_SECONDS = 2.0  # of the loop's running time
_NOTICEABLE_WAIT = 0.03
_HEADROOM = 1.5
_MAX_PAUSE = 256


class Preference:
    """Near workers cost no network. They get all the work while the loop does not wait, and they could do it all."""

    def __init__(self) -> None:
        self.near_only = False
        self._before = pb.JobOverview()
        self._pause = self._next_pause = 0
        """In windows. It doubles whenever the near workers prove too few."""

    def observe(self, sums: pb.JobOverview, clients: int, near_executors: int) -> None:
        before = self._before
        ran = sums.usage.running_seconds - self._before.usage.running_seconds
        if not near_executors or not clients:
            self.near_only = False
        elif ran >= _WINDOW_SECONDS * clients:
            self._before = sums
            self._pause = max(0, self._pause - 1)
            waited = sums.usage.waited_seconds - before.usage.waited_seconds
            busy_executors = (sums.busy_seconds - before.busy_seconds) * clients / ran
            if waited > _NOTICEABLE_WAIT * ran:
                self.give_up()
            elif not self._pause and _HEADROOM * busy_executors <= near_executors:
                self.near_only = True

    def give_up(self) -> None:
        if self.near_only:
            self.near_only = False
            self._pause = self._next_pause = min(2 * self._next_pause or 2, _MAX_PAUSE)
