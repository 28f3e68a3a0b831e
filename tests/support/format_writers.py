"""Loads the real writers and readers of MDS and Megatron files, without the rest of their packages.

The packages' own __init__ files import torchvision, transformers and more. So they are replaced by empty packages, and
torch, which these modules import but do not use for files, by a stand-in while they load.
"""

import functools
import importlib
import importlib.metadata
import sys
import types
from unittest import mock

import pytest


def _load(distribution, packages, stand_ins, modules):
    try:
        root = importlib.metadata.distribution(distribution).locate_file("")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {distribution}")
    for name in packages:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(root / name.replace(".", "/"))]
    torch = mock.MagicMock()
    torch.utils.data.Dataset = object
    with pytest.MonkeyPatch.context() as patch:
        for name in ["torch", "torch.distributed", *stand_ins]:
            patch.setitem(sys.modules, name, torch)
        return [importlib.import_module(name) for name in modules]


@functools.cache
def mosaic():
    for name in ("brotli", "snappy", "tqdm", "xxhash", "zstd"):
        pytest.importorskip(name)
    writer, reader, util = _load(
        "mosaicml-streaming",
        ["streaming", "streaming.base", "streaming.base.format", "streaming.base.format.mds"],
        ["streaming.base.distributed", "streaming.base.shared.prefix"],
        ["streaming.base.format.mds.writer", "streaming.base.format.mds.reader", "streaming.base.util"],
    )
    return types.SimpleNamespace(MDSWriter=writer.MDSWriter, MDSReader=reader.MDSReader, merge_index=util.merge_index)


@functools.cache
def megatron():
    packages = ["megatron", "megatron.core", "megatron.core.datasets"]
    return _load("megatron-core", packages, ["megatron.core.utils"], ["megatron.core.datasets.indexed_dataset"])[0]
