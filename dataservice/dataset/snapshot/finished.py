"""Opens a finished snapshot as an indexed source, without the pipeline that wrote it."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.inputs import Inputs
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.snapshot.building import checked_version, local_folder
from dataservice.dataset.snapshot.by_shard import Unfinished, counted_chunks
from dataservice.dataset.snapshot.indexed import Stored, by_split
from dataservice.dataset.snapshot.leaves import Leaves, refusal
from dataservice.dataset.snapshot.staged import StagedSnapshot, StoredBoundary
from dataservice.dataset.snapshot.store import ELEMENTS, MANIFEST, Store, read_checked
from dataservice.dataset.snapshot.stored_stage import StoredStage
from dataservice.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound

_END = "end.json"
_LISTED = 10


@dataclass(eq=False, kw_only=True, repr=False)
class FromSnapshot(Stored):
    """`code` is (store, the first position of each split)."""

    listing: str

    unsigned = ("folder",)

    @property
    def label(self) -> str:
        return f"from_snapshot({self.folder}, indexed: shuffle() mixes all {self.size:,} elements)"

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        store, starts = self.code
        splits = starts.searchsorted(positions, "right") - 1
        taken = 0
        try:
            for split, offsets in by_split(zip(splits.tolist(), (positions - starts[splits]).tolist(), strict=True)):
                with store.open(ELEMENTS, split) as file:
                    if file is None or file.holes:
                        raise DataLoss(f"{store.path(ELEMENTS, split)} was removed after the snapshot was opened")
                    for offset in offsets:
                        yield file[offset]
                        taken += 1
        except Exception as error:
            yield from itertools.repeat(Failure(error, "in from_snapshot", final=True), len(positions) - taken)


def _choose(path: str, version: str | int | None) -> tuple[str, dict[str, Any]]:
    if not os.path.isdir(path):
        raise NotFound(f"there is no snapshot in {path}: that folder does not exist")
    below = [os.path.join(path, name) for name in sorted(os.listdir(path))]
    folders = [folder for folder in [path, *below] if os.path.isfile(os.path.join(folder, MANIFEST))]
    found = [(folder, read_checked(os.path.join(folder, MANIFEST))) for folder in folders]
    fitting = [one for one in found if version is None or one[1]["version"] == version]
    if len(fitting) == 1:
        return fitting[0]
    listed = "".join(
        f"\n  {folder}: version={about['version']!r}, Python {about['python']}, {'; '.join(about['steps']):.200}"
        for folder, about in (fitting or found)[:_LISTED]
    )
    if fitting:
        raise InvalidArgument(
            f"{path} holds the snapshots of {len(fitting)} pipelines. Give one's folder or its version=:{listed}"
        )
    wanted = "" if version is None else f" of version {version!r}"
    raise NotFound(f"there is no snapshot{wanted} in {path}{listed and '. It holds:'}{listed}")


def _unfinished(store: Store, what: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"the snapshot in {store.folder} is not finished: {what}. Read its pipeline to the end once to fill it"
    )


def _staged_splits(store: Store, outline: str) -> int:
    """No single split knows that it is the last. The stored counts of all stages tell."""
    with contextlib.suppress(OSError, DataLoss):
        return int(read_checked(os.path.join(store.folder, _END))["splits"])

    def store_of(step: StoredBoundary) -> Store:  # an earlier snapshot has its own
        return store if step.key == store.key else Store(os.path.join(step.folder, step.key), step.key, store.leaves)

    steps = Plan.from_outline(outline).steps
    plan = Plan.from_outline(outline, [store_of(step) if isinstance(step, StoredBoundary) else None for step in steps])
    snapshot = plan.steps[-1]
    assert isinstance(snapshot, StagedSnapshot)
    stage = plan.stages[snapshot.stage]
    address = snapshot.address(Scope(plan.address(0), Inputs()))
    assert isinstance(stage, StoredStage)
    try:
        splits = sum(1 for _ in counted_chunks(stage, address))
    except Unfinished as missing:
        raise _unfinished(store, f"{missing} is missing") from None
    store.note(_END, {"splits": splits})
    return splits


def split_counts(store: Store, about: dict[str, Any]) -> list[int]:
    """Raises unless every element is stored."""
    splits = about["splits"] if "splits" in about else _staged_splits(store, about["outline"])
    counts: list[int] = []
    for split in range(splits):
        with store.open(ELEMENTS, split) as file:
            if file is None:
                raise _unfinished(store, f"of its {splits:,} splits, {store.path(ELEMENTS, split)} is missing")
            if file.holes:
                raise _unfinished(store, f"element {sum(counts) + file.holes[0]} raised an error")
            if file.pickled and not store.leaves.allow_pickle:
                raise refusal(file.path)
            counts.append(file.count)
    return counts


def source(path: Any, version: Any, allow_pickle: bool) -> FromSnapshot:
    folder, about = _choose(local_folder(path), checked_version(version))
    store = Store(folder, about["key"], Leaves({}, bool(allow_pickle)))
    edges = np.cumsum([0, *split_counts(store, about)], dtype=np.int64)
    return FromSnapshot(
        code=(store, edges[:-1]),
        size=int(edges[-1]),
        folder=folder,
        rows=about["rows"],
        ranks=about["ranks"],
        listing=about["key"],
    )
