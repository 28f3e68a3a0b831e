"""Adds up what a job's clients and tasks report, so that no sum falls when one of them leaves."""

from dataservice._protos import dispatcher_pb2 as pb

_SUMMED = ("waited_seconds", "running_seconds", "elements", "bytes", "network_bytes")


def _add_usage(sums: pb.JobOverview, usage: pb.Usage) -> None:
    for name in _SUMMED:
        setattr(sums.usage, name, min(getattr(sums.usage, name) + getattr(usage, name), 2**63))


def _add_progress(sums: pb.JobOverview, progress: pb.TaskProgress) -> None:
    sums.worker_seconds += progress.worker_seconds
    for account, seconds in progress.step_seconds.items():
        sums.step_seconds[account] += seconds
        sums.busy_seconds += seconds


class Accounts:
    def __init__(self) -> None:
        self.usage: dict[int, pb.Usage] = {}
        """By job client."""
        self.progress: dict[int, pb.TaskProgress] = {}
        """By task."""
        self._departed = pb.JobOverview()

    def drop_client(self, client_id: int) -> None:
        _add_usage(self._departed, self.usage.pop(client_id, pb.Usage()))

    def drop_task(self, task_id: int) -> None:
        _add_progress(self._departed, self.progress.pop(task_id, pb.TaskProgress()))

    def sums(self, by_step: bool) -> pb.JobOverview:
        sums = pb.JobOverview()
        sums.CopyFrom(self._departed)
        for usage in self.usage.values():
            _add_usage(sums, usage)
        for progress in self.progress.values():
            _add_progress(sums, progress)
        places = ((usage.epoch, usage.position) for usage in self.usage.values())
        sums.usage.epoch, sums.usage.position = max(places, default=(0, 0))
        if not by_step:
            sums.ClearField("step_seconds")
        return sums
