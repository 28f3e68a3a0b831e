"""What decides a pipeline's elements besides its signature: its code and its files."""

import contextlib
import hashlib
import json
import marshal
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from dataservice.dataset.plan.fingerprint import Fingerprints
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.signature import digest_of
from dataservice.dataset.primitives import generators
from dataservice.dataset.steps.files import ListedFiles, ReadIndexedFiles, StreamFiles
from dataservice.dataset.steps.mapping import IgnoreErrors
from dataservice.dataset.steps.step import Step

_RANK_FUNCTIONS = frozenset({"get_rank", "process_index"})
_OF_RANK = re.compile(r"(.*_)?(rank|process_index|gpu|device)(_id)?", re.IGNORECASE)
_LONG_LIST = 1000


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


def _is_file_system(value: object) -> bool:
    return any(base.__name__ == "AbstractFileSystem" for base in type(value).__mro__)


class _AmongRanks(Fingerprints):
    """Leaves out what ranks have of their own although they run one pipeline.

    Those are the states of generators, and entries such as `args.local_rank` unless the user's code reads them.
    Webdataset also draws a seed in each process, and fsspec keeps its file systems under keys made from a thread's id.
    """

    def __init__(self) -> None:
        super().__init__()
        self._left_out: list[tuple[str, Any]] = []
        self._parameters: set[str] = set()
        self._within_webdataset = 0

    def _content(self, value: Any) -> bytes:
        if generators.is_generator(value):
            return b""
        if _is_file_system(value):
            return self._all([value.storage_args, value.storage_options])
        if type(value) is types.CodeType:
            self._parameters.update(value.co_varnames)
        if type(value) is dict and 0 < len(value) < _LONG_LIST:
            return self._small_dict(value)
        is_of_webdataset = str(type(value).__module__).startswith("webdataset.")
        self._within_webdataset += is_of_webdataset
        try:
            return super()._content(value)
        finally:
            self._within_webdataset -= is_of_webdataset

    def _small_dict(self, entries: dict[Any, Any]) -> bytes:
        if all(map(_is_file_system, entries.values())):
            return b"".join(sorted(set(map(self.of, entries.values()))))
        own = {key for key in entries if type(key) is str and _OF_RANK.fullmatch(key)}
        self._left_out += [(key, entries[key]) for key in sorted(own)]
        if self._within_webdataset:
            own.add("seed")
        return super()._content({key: part for key, part in entries.items() if key not in own})

    def _all(self, values: Iterable[Any]) -> bytes:
        listed = list(values)
        if len(listed) > _LONG_LIST:
            with contextlib.suppress(ValueError):  # it holds more than plain values
                return hashlib.sha256(marshal.dumps(listed, 2)).digest()  # later versions depend on reference counts
        return super()._all(listed)

    def read_after_all(self) -> list[str]:
        """The digests of the entries that were left out, and that the code names."""
        named = self._read_attributes | self._read_globals | self._parameters | set(self.texts)
        return [self.of(value).hex() for name, value in list(self._left_out) if name in named]


def identity_among_ranks(plan: Plan) -> str:
    """A digest that is equal in two ranks only if either may run the other's code in place of its own."""
    fingerprints = _AmongRanks()
    paths = [file.path for files in source_files(plan.steps[-1]) for file in files]
    parts = [digest_of(plan), code_digests(plan, fingerprints), paths, fingerprints.read_after_all()]
    variables = {name: value for name, value in fingerprints.variables().items() if not _OF_RANK.fullmatch(name)}
    return hashlib.sha256(json.dumps([*parts, variables]).encode()).hexdigest()
