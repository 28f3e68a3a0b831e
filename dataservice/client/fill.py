"""Fills a dataset's snapshots on workers, without sending the elements to the caller."""

import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

from dataservice.client.distribute import distribute
from dataservice.cluster.local import LocalCluster
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.snapshot.building import snapshots_in
from dataservice.dataset.snapshot.by_shard import filling_plan
from dataservice.dataset.snapshot.finished import split_counts
from dataservice.dataset.snapshot.indexed import Snapshot
from dataservice.dataset.snapshot.staged import StagedSnapshot
from dataservice.dataset.snapshot.store import MANIFEST, Store, read_checked
from dataservice.errors import FailedPrecondition, InvalidArgument


class Progress(NamedTuple):
    folder: str
    """The snapshot's own, which `from_snapshot` opens."""
    stored: int
    """Elements, with those of earlier runs."""
    total: int | None
    """None until it is known."""


def fill_snapshots(
    dataset: Dataset,
    service: str | LocalCluster | None = None,
    *,
    executors: int | None = None,
    timeout: float | None = None,
    progress: Callable[[Progress], object] = lambda _: None,
) -> list[Progress]:
    """Computes what is missing or damaged, and no step after the snapshots. Returns each one's last progress."""
    snapshots = snapshots_in(plan_of(dataset))
    results = []
    if not snapshots:
        raise InvalidArgument("this dataset has no snapshot to fill. Add .snapshot(path) after its costly steps")
    for snapshot in snapshots:
        store: Store = snapshot.store if isinstance(snapshot, Snapshot) else snapshot.code
        progress(latest := Progress(store.folder, 0, snapshot.length))
        indexed = isinstance(snapshot, Snapshot)
        with distribute(
            _filler(snapshot), service, executors, ordered=not indexed, timeout=timeout, num_consumers=1
        ) as loader:
            for stored in loader:
                progress(latest := latest._replace(stored=latest.stored + (stored if indexed else len(stored))))
        _finish(store)
        progress(latest := latest._replace(total=latest.stored))
        results.append(latest)
    return results


def _filler(snapshot: Snapshot | StagedSnapshot) -> Plan:
    """Its elements say how many more are stored: as a number, or as that many times None."""
    if isinstance(snapshot, StagedSnapshot):
        return filling_plan(snapshot)
    splits = Dataset.range(-(-snapshot.size // snapshot.split_length))
    return plan_of(splits.map(dataclasses.replace(snapshot).fill).with_options(split_size=1))


def _finish(store: Store) -> None:
    store.describe()
    store.sweep()
    try:
        split_counts(store, read_checked(os.path.join(store.folder, MANIFEST)))
    except FailedPrecondition as error:
        raise FailedPrecondition(
            f"the workers have filled {store.folder}, but this host does not see all of it. It must be on a disk "
            "that they and this host share"
        ) from error
