"""Puts a snapshot after a pipeline, under a key that tells that pipeline from others."""

import dataclasses
import hashlib
import json
import os
import sys
from typing import Any

import numpy as np

from dataservice import arguments
from dataservice.dataset.plan.fingerprint import Fingerprints
from dataservice.dataset.plan.identity import code_digests
from dataservice.dataset.plan.plan import Options, Plan, chain_of, in_version_1, revised, with_seeds_of_streams
from dataservice.dataset.plan.signature import digest_of
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.snapshot.by_shard import InterleaveSnapshot, SnapshotShards, Ungroup
from dataservice.dataset.snapshot.freshness import Freshness
from dataservice.dataset.snapshot.indexed import Snapshot
from dataservice.dataset.snapshot.leaves import Leaves
from dataservice.dataset.snapshot.split_file import FORMAT
from dataservice.dataset.snapshot.staged import AsEpochZero, StagedSnapshot, StoredBoundary, frozen
from dataservice.dataset.snapshot.store import Store, with_checksum
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.revised import Revised
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument
from dataservice.redaction import without_signature

_MAX_VERSION = 256
_KEY_VERSION = 1
"""A pipeline whose order changes with the sequence version has other steps then, so this need not change too."""


def local_folder(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"a snapshot's path must be a string or a Path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "://" in text or "\0" in text:
        shown = without_signature(text)
        raise InvalidArgument(f"a snapshot's path must be a folder on a local or mounted disk, not {shown!r:.300}")
    folder = os.path.abspath(os.path.expanduser(text))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InvalidArgument(f"a snapshot's path must be a folder, and {folder} is a file")
    return folder


def checked_version(version: Any) -> str | int | None:
    if version is None or (isinstance(version, str) and len(version) <= _MAX_VERSION):
        return version
    if isinstance(version, str):
        raise InvalidArgument(f"version may have at most {_MAX_VERSION} characters")
    if not hasattr(version, "__index__"):
        raise TypeError(f"version must be a string or an integer, not {type(version).__name__}")
    return arguments.integer("version", version)


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _staged(step: Step, options: Options, version: str | int | None, store: Store, folder: str) -> Step:
    shared: dict[str, Any] = {"code": store, "folder": folder, "key": store.key, "usual_split": options.split_size}
    last, ordinal = frozen(step, shared)
    return StagedSnapshot(inputs=(last,), ordinal=ordinal, seed=options.seed or 0, version=version, **shared)


def snapshot_after(step: Step, options: Options, path: Any, version: Any) -> Step:
    folder = local_folder(path)
    version = checked_version(version)
    if step.length == ENDLESS:
        raise InvalidArgument("an endless dataset cannot be stored. Write snapshot(path).repeat(), or take(n) first")
    step = with_seeds_of_streams(step)
    snapshot = _snapshot(step, options, folder, version)
    former = in_version_1(step)
    return snapshot if former is step else revised(snapshot, _snapshot(former, options, folder, version))


def _snapshot(step: Step, options: Options, folder: str, version: str | int | None) -> Step:
    plan = Plan.of(step, dataclasses.replace(options, epoch=None), sequence=1)  # stored splits keep their lengths
    fingerprints = Fingerprints()
    steps = digest_of(plan)
    key = _digest(FORMAT, _KEY_VERSION, steps, code_digests(plan, fingerprints), version)
    freshness = Freshness(plan, fingerprints, key)
    key, declared = freshness.choose(folder)
    leaves = Leaves({name: kinds[0] for name, kinds in fingerprints.classes.items() if len(kinds) == 1}, True)
    about = {
        "key": key,
        "version": version,
        "steps": [chain_of(stage.last) for stage in plan.stages],
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "rows": step.weight,
        "ranks": step.ranks_so_far,
    }
    store = Store(os.path.join(folder, key), key, leaves)
    store.declared = np.frombuffer(declared, np.uint8)
    store.data_folders = freshness.named_files.data_folders()
    if not step.indexed:
        portable = _staged(step, options, version, store, folder="")
        store.manifest = with_checksum(about | {"outline": Plan.of(portable, Options()).outline})
        return _staged(step, options, version, store, folder)
    assert step.length is not None
    store.manifest = with_checksum(about | {"splits": plan.last.split_count})
    return Snapshot(
        code=(store, plan.outline, [one.code for one in plan.steps]),
        size=step.length,
        folder=folder,
        rows=step.weight,
        ranks=step.ranks_so_far,
        key=key,
        version=version,
        steps=steps,
        before=chain_of(step),
        split_length=plan.last.split_length,
    )


def snapshots_in(plan: Plan) -> list[Snapshot | StagedSnapshot]:
    """Each once, and after those that it reads."""
    found: list[Snapshot | StagedSnapshot] = []
    for step in plan.steps:
        if isinstance(step, (Snapshot, SnapshotShards)):
            found += snapshots_in(step.earlier())
        if isinstance(step, (Snapshot, StagedSnapshot)):
            found.append(step)
    return list({(step.folder, step.key): step for step in found}.values())


def without_snapshots(step: Step) -> Step:
    """The same functions on the same sources, with nothing stored or read back."""
    if isinstance(step, Snapshot):
        return without_snapshots(step.earlier().steps[-1])
    if isinstance(step, InterleaveSnapshot):
        return without_snapshots(step.source.earlier().steps[-1])
    inputs = tuple(map(without_snapshots, step.inputs))
    if isinstance(step, StoredBoundary):
        return Boundary(inputs=inputs, split_size=step.split_size)
    if isinstance(step, (AsEpochZero, Ungroup, Revised)):
        return inputs[0]
    return dataclasses.replace(step, inputs=inputs, cache="")
