"""Opens the epoch that is likely to come next, so that the workers go on across the edge between two."""

import contextlib
import threading
from collections.abc import Callable

from dataservice.client.chunks import ReadOptions
from dataservice.client.epoch import Epoch
from dataservice.client.job import Job
from dataservice.dataset.state.resume import Place

_ANSWER_SECONDS = 0.1


class NextEpoch:
    """A wrong guess costs only its work. `prepare` may be called from the thread that runs ahead of the loop."""

    def __init__(self) -> None:
        self._run: Epoch | None = None
        self._latest: int | None = None
        self._step = 1
        """0 after two runs of one epoch, as in a validation that always sets the same."""
        self._lock = threading.Lock()

    def prepare(self, make: Callable[[Place], Epoch], last_chance: bool) -> None:
        """Call it again and again while an epoch ends: clients that share it must first ask the dispatcher."""
        with self._lock:
            if self._run is None and self._latest is not None:
                self._run = make(Place(self._latest + self._step))
            if (run := self._run) is not None:
                try:
                    run.open_early(_ANSWER_SECONDS if last_chance else 0)
                except BaseException:  # an interrupt has ended its generators, and it would pass for empty
                    self._run = None
                    run.close()
                    raise

    @property
    def is_opening(self) -> bool:
        """Whether `prepare` has more to do."""
        return (run := self._run) is not None and not run.is_under_way

    def claim(self, place: Place, job: Job | None, options: ReadOptions) -> Epoch | None:
        """As each epoch begins. Gives the one that was prepared, if it is this and its work is still valid."""
        with self._lock:
            self._latest, self._step = place.epoch, int(place.epoch != self._latest or place.position > 0)
            run, self._run = self._run, None
        if run is None:
            return None
        is_usable = False
        try:
            is_usable = run.origin == Place(place.epoch) == place and run.is_for(job, options) and run.begin()
        finally:
            if not is_usable:
                run.close()
        return run if is_usable else None

    def close(self) -> None:
        """Safe in a finalizer."""
        run, self._run, self._latest = self._run, None, None
        if run is not None:
            with contextlib.suppress(ValueError):  # another thread is opening it
                run.close()
