"""Keeps stored data valid when a module of this package moves.

A journal and a snapshot hold pickles, which name modules. A snapshot's key is a digest that includes the modules of
the functions and classes that user code refers to, such as `ds.context`. So each module keeps its first name in keys,
and a pickle that has that name loads the module from its new place.

Add a row here when you move a module under `dataset/` or `sources/`.
"""

import importlib
import pickle
import re
import sys
import types
from typing import Any

_PACKAGE = "dataservice"

_MOVES = {
    "dataset.batching": "dataset.steps.batching",
    "dataset.boundary": "dataset.steps.boundary",
    "dataset.breadcrumb": "dataset.primitives.executor_hook",
    "dataset.building": "dataset.building.rules",
    "dataset.columns": "dataset.primitives.columns",
    "dataset.cursor": "dataset.state.cursor",
    "dataset.drive": "dataset.run.feeder",
    "dataset.failure": "dataset.primitives.failure",
    "dataset.files": "dataset.steps.files",
    "dataset.fingerprint": "dataset.plan.fingerprint",
    "dataset.gpu": "dataset.steps.gpu",
    "dataset.index": "dataset.steps.index",
    "dataset.indexed": "dataset.steps.indexed_sources",
    "dataset.inline": "dataset.run.inline",
    "dataset.inputs": "dataset.primitives.inputs",
    "dataset.ledger": "dataset.state.split_log",
    "dataset.mapping": "dataset.steps.mapping",
    "dataset.merge": "dataset.steps.merge",
    "dataset.mix": "dataset.steps.mix",
    "dataset.packing": "dataset.steps.packing",
    "dataset.padding": "dataset.primitives.padding",
    "dataset.plan": "dataset.plan.plan",
    "dataset.probe": "dataset.run.probe",
    "dataset.regroup": "dataset.steps.regroup",
    "dataset.remix": "dataset.state.remix",
    "dataset.resume": "dataset.state.resume",
    "dataset.sampled": "dataset.steps.sampled",
    "dataset.scope": "dataset.primitives.addresses",
    "dataset.seeding": "dataset.primitives.seeding",
    "dataset.shards": "dataset.steps.shards",
    "dataset.signature": "dataset.plan.signature",
    "dataset.stage": "dataset.plan.stage",
    "dataset.step": "dataset.steps.step",
    "dataset.stopwatch": "dataset.run.stopwatch",
    "dataset.threads": "dataset.primitives.threads",
    "dataset.trace": "dataset.state.trace",
    "dataset.turns": "dataset.run.rank_slice",
    "sources.ahead": "sources.tables.shard_prefetch",
    "sources.arrow": "sources.tables.arrow",
    "sources.npy": "sources.formats.npy",
    "sources.parquet": "sources.tables.parquet",
}
_CURRENT = {f"{_PACKAGE}.{first}": f"{_PACKAGE}.{current}" for first, current in _MOVES.items()}
_FIRST = {current: first for first, current in _CURRENT.items()}

_METHODS_MODULE = re.compile(rf"{_PACKAGE}\.dataset\.\w+_(methods|sources)")
_DATASET_MODULE = f"{_PACKAGE}.dataset.dataset"
_FILE_SOURCES_MODULE = f"{_PACKAGE}.dataset.file_sources"
_FIRST_FILE_SOURCES = frozenset(
    f"from_{name}"
    for name in ("csv", "huggingface", "image_folder", "jsonl", "npy", "parquet", "text", "tfrecord", "webdataset")
)


def first_place(function: Any) -> tuple[str, str] | None:
    """The module and the qualified name that a method of Dataset first had. None for any other function.

    User code may pass such a method to a step, as in `flat_map(Dataset.from_text)`.
    """
    if not _METHODS_MODULE.fullmatch(str(getattr(function, "__module__", ""))):
        return None
    owner, _, name = getattr(function, "__qualname__", "").rpartition(".")
    if not owner.isidentifier():
        return None
    if name in _FIRST_FILE_SOURCES:
        return _FILE_SOURCES_MODULE, f"FileSources.{name}"
    return _DATASET_MODULE, f"Dataset.{name}"


def first_name(module: str) -> str:
    """The name that the module had in the first release that had it."""
    return _FIRST.get(module, module)


class Unpickler(pickle.Unpickler):
    """Loads a pickle that an earlier release may have written."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_module
        if module == _FILE_SOURCES_MODULE and name.removeprefix("FileSources.") in _FIRST_FILE_SOURCES:
            return getattr(super().find_class(_DATASET_MODULE, "Dataset"), name.removeprefix("FileSources."))
        return super().find_class(_CURRENT.get(module, module), name)


def _import_module(name: str) -> types.ModuleType:
    """cloudpickle lists each loaded submodule whose name a function happens to contain, such as `reader` or `index`."""
    try:
        return importlib.import_module(_CURRENT.get(name, name))
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(f"{_PACKAGE}."):
            raise
        return sys.modules[_PACKAGE]
