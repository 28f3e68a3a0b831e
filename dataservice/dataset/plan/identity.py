"""What decides a pipeline's elements besides its signature: its code and its files."""

import hashlib
import json
from collections.abc import Iterator

from dataservice.dataset.plan.fingerprint import Fingerprints
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.signature import digest_of
from dataservice.dataset.steps.files import ListedFiles, ReadIndexedFiles, StreamFiles
from dataservice.dataset.steps.mapping import IgnoreErrors
from dataservice.dataset.steps.step import Step

_RANK_FUNCTIONS = frozenset({"get_rank", "process_index"})


def code_digests(plan: Plan, fingerprints: Fingerprints) -> list[list[object]]:
    """For each step, what decides its elements and is not in the signature. Snapshots' keys are made from it."""
    return [_code_digest(step, fingerprints) for step in plan.steps]


def _code_digest(step: Step, fingerprints: Fingerprints) -> list[object]:
    if step.known_by_arguments:
        return [getattr(step, "key", None)]
    return [fingerprints.of(step.code).hex(), step.limit if isinstance(step, IgnoreErrors) else None]


def source_files(last: Step) -> Iterator[ListedFiles]:
    """For each file source of the pipeline that ends in this step. A plan without code has none."""
    if isinstance(last, (ReadIndexedFiles, StreamFiles)) and last.code is not None:
        yield last.code.files
    for step in last.inputs:
        yield from source_files(step)


def identity_of(plan: Plan) -> str | None:
    """A digest that is equal in two processes only if their pipelines give the same. None if the code asks its rank."""
    fingerprints = Fingerprints()
    paths = [file.path for files in source_files(plan.steps[-1]) for file in files]
    parts = [digest_of(plan), code_digests(plan, fingerprints), paths]
    if fingerprints.names & _RANK_FUNCTIONS:
        return None
    return hashlib.sha256(json.dumps([*parts, fingerprints.variables()]).encode()).hexdigest()
