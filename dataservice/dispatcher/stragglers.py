"""Decides which splits an idle task runs a second time, while a reader waits."""

from collections.abc import Iterable, Iterator

from dataservice._protos import types_pb2
from dataservice.dispatcher.streams import Leased, PlannedStream
from dataservice.dispatcher.task_statistics import TaskStatistics

_LATE_SECONDS = 0.25
_LATE_WITHOUT_PACE_SECONDS = 5.0
_LATE_FACTOR = 3
_SLOW_FACTOR = 4
_SLOW_FROM_SECONDS = 0.04  # a shorter split holds nobody up
_LOOK_SECONDS = 0.1


def patience(statistics: TaskStatistics, stage: int) -> float:
    """How long a split of this stage may take before it is late."""
    best = statistics.best_seconds(stage)
    return _LATE_WITHOUT_PACE_SECONDS if best is None else max(_LATE_SECONDS, _LATE_FACTOR * best)


def _is_slow(statistics: TaskStatistics, stage: int, holder: int, asker: int) -> bool:
    seconds = statistics.split_seconds[stage]
    return asker in seconds and seconds.get(holder, 0) > max(_SLOW_FROM_SECONDS, _SLOW_FACTOR * seconds[asker])


def late_leases(
    statistics: TaskStatistics,
    root: PlannedStream,
    earlier: Iterable[PlannedStream],
    awaited: types_pb2.Awaited,
    asker: int,
) -> Iterator[tuple[PlannedStream, Leased, int]]:
    """Each with the split from which on it is missing. A lease is run again only once."""
    if awaited.split < root.next_split:
        missing = [(root, awaited.split)] if awaited.split >= root.counted else []
    else:
        missing = [(stream, stream.counted) for stream in earlier if stream.starved and stream.under_way]
    for stream, split in missing:
        lease = stream.lease_of(split)
        stage = stream.address.stage
        if (
            lease is None
            or split < stream.backed_up_to
            or asker in (lease.task_id, stream.stage.reads_shards and stream.owner)
        ):
            continue
        age = min(awaited.seconds, statistics.clock() - max(lease.at, stream.advanced_at))
        left = lease.task_id not in statistics.workers or (stream is root and lease.task_id in statistics.draining)
        if not (left or age > patience(statistics, stage) or _is_slow(statistics, stage, lease.task_id, asker)):
            continue
        if stream.stage.reads_shards:  # another task must read up to there, so wait until waiting has cost as much
            stream.delay += _LOOK_SECONDS
            if max(stream.delay, age) < split * (statistics.best_seconds(stage) or 0):
                continue
            stream.delay = 0
        yield stream, lease, split
