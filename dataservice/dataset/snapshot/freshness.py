"""Chooses the folder of a snapshot: one of its key whose dependencies are unchanged, or else a new one.

The first folder of a key is named by the key alone. Later ones are KEY-1, KEY-2 and so on.
"""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator

from dataservice.dataset.plan.fingerprint import Fingerprints, is_installed
from dataservice.dataset.plan.identity import source_files
from dataservice.dataset.plan.named_files import NamedFiles
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.file_reads import Stamp, stamp_of
from dataservice.dataset.snapshot import dependencies
from dataservice.dataset.snapshot.store import MANIFEST
from dataservice.dataset.steps.files import FromHuggingFace

logger = logging.getLogger("dataservice")

_MAX_HASHED_SOURCES = 10_000


class Freshness:
    """For the pipeline `plan`, whose code `fingerprints` has walked."""

    def __init__(self, plan: Plan, fingerprints: Fingerprints, key: str) -> None:
        self._key = key
        self._file_lists = list(source_files(plan.steps[-1]))
        self._sources = list(itertools.chain.from_iterable(self._file_lists))
        self._tables = [step.code for step in plan.steps if isinstance(step, FromHuggingFace)]
        self._imports = fingerprints.imports
        self.named_files = NamedFiles(fingerprints)

    def choose(self, path: str) -> tuple[str, bytes]:
        """The name of the folder, and the declared record if the folder has none yet."""
        generations = _generations(path, self._key)
        reasons = []
        for generation in reversed(generations):
            name = _name(self._key, generation)
            facts = dependencies.declared_facts(os.path.join(path, name))
            reason = self._stale_by(os.path.join(path, name), facts)
            if reason is None:
                return name, self._record() if facts is None else b""
            reasons.append(reason)
        name = _name(self._key, max(generations, default=-1) + 1)
        if reasons:
            logger.warning("%s has changed, so the snapshot is made again, in %s", reasons[0], os.path.join(path, name))
        return name, self._record()

    def _stale_by(self, folder: str, facts: dict[str, object] | None) -> str | None:
        if facts is None:
            return self._newer_input(folder)
        recorded = "contents" if self._facts["contents"] and facts.get("contents") else "times"
        if facts.get(recorded) != self._facts[recorded]:
            return "a source file"
        if facts.get("tables") != self._facts["tables"]:
            return "a Hugging Face dataset"
        return dependencies.changed_file(folder, thorough=True)

    def _newer_input(self, folder: str) -> str | None:
        """A snapshot without a record is taken to be of the present files, unless one is newer than the snapshot."""
        stored = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        times = [stamp.modified_ns for path in stored if path.endswith(".split") and (stamp := stamp_of(path))]
        if not times:
            return None
        manifest = stamp_of(os.path.join(folder, MANIFEST))
        began = min(min(times), manifest.modified_ns) if manifest else min(times)
        for files in self._file_lists:
            if (newer := files.first_newer_than(began)) is not None:
                return newer
        for path in (file["filename"] for table in self._tables for file in table.cache_files):
            if (stamp := stamp_of(path)) and stamp.modified_ns > began:
                return str(path)
        # A named file may be a log that the pipeline wrote as it ran, so these count from the snapshot's end.
        ended = max(times)
        return next((path for path, stamp in self._named.items() if stamp.modified_ns > ended), None)

    @functools.cached_property
    def _facts(self) -> dict[str, str | None]:
        """Small sources count by their contents, and so may be copied."""
        sources = self._sources
        is_small = len(sources) <= _MAX_HASHED_SOURCES and sum(one.size for one in sources) <= dependencies.HASHED_BYTES
        contents = None
        if is_small:
            digests = [one.version if one.remote else dependencies.content_digest(one.path, set()) for one in sources]
            contents = _digest(digests)
        times = _digest([(file.size, file.version) for file in sources])
        # The key holds only a few rows of a Hugging Face dataset. The library's fingerprint covers all of it.
        return {"times": times, "contents": contents, "tables": _digest([one._fingerprint for one in self._tables])}

    def _record(self) -> bytes:
        writer = dependencies.RecordWriter()
        smallest_first = sorted(self._named.items(), key=lambda named: named[1].size)
        return "".join([writer.header(**self._facts), *itertools.starmap(writer.line, smallest_first)]).encode()

    @functools.cached_property
    def _named(self) -> dict[str, Stamp]:
        return dict(
            dependencies.data_files(itertools.chain(self.named_files.candidates(), _imported_files(self._imports)))
        )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _name(key: str, generation: int) -> str:
    return f"{key}-{generation}" if generation else key


def _generations(path: str, key: str) -> list[int]:
    try:
        names = os.listdir(path)
    except OSError:
        return []
    matches = (re.fullmatch(rf"{key}(?:-([1-9]\d*))?", name) for name in names)
    return sorted(int(match[1] or 0) for match in matches if match)


def _imported_files(modules: set[str]) -> Iterator[str]:
    """The files of the user's modules that functions import as they run. Nothing is imported to find them."""
    for module in sorted(modules):
        top, *rest = module.split(".")
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
            if spec is None or (spec.origin is not None and is_installed(spec.origin)):
                continue
            if not rest and spec.has_location and spec.origin:
                yield spec.origin
            if rest:
                for folder in spec.submodule_search_locations or ():
                    yield os.path.join(folder, *rest) + ".py"
                    yield os.path.join(folder, *rest, "__init__.py")
