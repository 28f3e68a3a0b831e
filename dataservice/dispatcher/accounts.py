"""Adds up what a job's clients and tasks report, so that no sum falls when one of them leaves."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.wire.bottleneck import COUNTERS

_MAX_COUNT = 2**63


def _add_usage(sums: pb.JobOverview, usage: pb.Usage) -> None:
    for name in COUNTERS:
        setattr(sums.usage, name, min(getattr(sums.usage, name) + getattr(usage, name), _MAX_COUNT))


def _add_progress(sums: pb.JobOverview, progress: pb.TaskProgress) -> None:
    sums.worker_seconds += progress.worker_seconds
    for account, seconds in progress.step_seconds.items():
        sums.step_seconds[account] += seconds
        sums.busy_seconds += seconds


def _subtract_progress(progress: pb.TaskProgress, earlier: pb.TaskProgress) -> None:
    progress.worker_seconds = max(0.0, progress.worker_seconds - earlier.worker_seconds)
    for account, seconds in earlier.step_seconds.items():
        progress.step_seconds[account] = max(0.0, progress.step_seconds[account] - seconds)


class _Place(NamedTuple):
    epoch: int
    position: int
    is_finished: bool


def _place_of(usage: pb.Usage) -> _Place:
    return _Place(usage.epoch, usage.position, usage.epoch_finished)


class Accounts:
    """With `divides_epochs`, each client reads a part of an epoch that is its own, so their positions add up.

    `restored_tasks` began under an earlier dispatcher. Their time counts from their first report to this one.
    """

    def __init__(self, divides_epochs: bool = False, restored_tasks: Iterable[int] = ()) -> None:
        self._divides_epochs = divides_epochs
        self.usage: dict[int, pb.Usage] = {}
        """By job client."""
        self.progress: dict[int, pb.TaskProgress] = {}
        """By task."""
        self._first_reports: dict[int, pb.TaskProgress | None] = dict.fromkeys(restored_tasks)
        self._departed = pb.JobOverview()
        self._departed_place: _Place | None = None

    def hear_task(self, progress: pb.TaskProgress) -> None:
        task_id = progress.task_id
        if task_id in self._first_reports:
            first = self._first_reports[task_id] or pb.TaskProgress(
                worker_seconds=progress.worker_seconds, step_seconds=progress.step_seconds
            )
            self._first_reports[task_id] = first
            _subtract_progress(progress, first)
        self.progress[task_id] = progress

    def drop_client(self, client_id: int) -> None:
        usage = self.usage.pop(client_id, None)
        if usage is not None:
            _add_usage(self._departed, usage)
            self._departed_place = self._joint_place([_place_of(usage)], counts_departed=True)

    def drop_task(self, task_id: int) -> None:
        self._first_reports.pop(task_id, None)
        _add_progress(self._departed, self.progress.pop(task_id, pb.TaskProgress()))

    @property
    def reporters(self) -> Hashable:
        """Changes when a loop gets its first element, when a task first reports, and when either leaves."""
        return frozenset(client for client, usage in self.usage.items() if usage.elements), frozenset(self.progress)

    def _joint_place(self, places: list[_Place], counts_departed: bool) -> _Place:
        """In the latest of their epochs. It is finished if all of `places` in that epoch are."""
        departed = [self._departed_place] if counts_departed and self._departed_place else []
        epoch = max((place.epoch for place in places + departed), default=0)
        latest = [place for place in places if place.epoch == epoch]
        positions = [place.position for place in places + departed if place.epoch == epoch]
        position = min(sum(positions), _MAX_COUNT) if self._divides_epochs else max(positions, default=0)
        deciding = latest or departed
        return _Place(epoch, position, bool(deciding) and all(place.is_finished for place in deciding))

    def sums(self, by_step: bool) -> pb.JobOverview:
        sums = pb.JobOverview()
        sums.CopyFrom(self._departed)
        for usage in self.usage.values():
            _add_usage(sums, usage)
            sums.usage.budgeted |= usage.budgeted
            sums.usage.error = sums.usage.error or usage.error
        for progress in self.progress.values():
            _add_progress(sums, progress)
        places = [_place_of(usage) for usage in self.usage.values()]
        place = self._joint_place(places, counts_departed=self._divides_epochs or not places)
        sums.usage.epoch, sums.usage.position, sums.usage.epoch_finished = place
        if not by_step:
            sums.ClearField("step_seconds")
        return sums
