"""Runs a training job's input pipeline on a pool of CPU workers, with the same batches whatever runs it.

The names in `__all__` are the public API. Every module below this one is private, except `errors`,
`audio`, `cluster`, `coordination`, `devices`, `image`, `video` and the trainers' modules in `integrations`.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from dataservice import errors

if sys.platform not in ("linux", "darwin"):
    raise ImportError(
        f"dataservice runs on Linux and macOS, and this system is {sys.platform}. On Windows, install it within WSL 2"
    )

if TYPE_CHECKING:
    from dataservice import audio as audio
    from dataservice import image as image
    from dataservice import video as video
    from dataservice.client.check import check
    from dataservice.client.distribute import from_dataset_id
    from dataservice.client.loader import Loader
    from dataservice.client.pytorch.data_loader import DataLoader
    from dataservice.client.register import register_dataset
    from dataservice.cluster.local import LocalCluster
    from dataservice.dataset.dataset import Dataset
    from dataservice.dataset.primitives.seeding import context
    from dataservice.dataset.state.samples import Sample
    from dataservice.rpc.dispatcher_client import DispatcherClient
    from dataservice.rpc.modes import ProcessingMode
    from dataservice.rpc.worker_client import WorkerClient

__version__ = "0.1.0"

__all__ = [
    "DataLoader",
    "Dataset",
    "DispatcherClient",
    "Loader",
    "LocalCluster",
    "ProcessingMode",
    "Sample",
    "WorkerClient",
    "check",
    "context",
    "errors",
    "from_dataset_id",
    "register_dataset",
]

# Imported on first use, so that executors and programs that only iterate inline never load gRPC.
_MODULES = {
    "DataLoader": "client.pytorch.data_loader",
    "Dataset": "dataset.dataset",
    "DispatcherClient": "rpc.dispatcher_client",
    "Loader": "client.loader",
    "LocalCluster": "cluster.local",
    "ProcessingMode": "rpc.modes",
    "Sample": "dataset.state.samples",
    "WorkerClient": "rpc.worker_client",
    "check": "client.check",
    "context": "dataset.primitives.seeding",
    "from_dataset_id": "client.distribute",
    "register_dataset": "client.register",
}
_MEDIA_PACKAGES = ("audio", "image", "video")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MEDIA_PACKAGES:
            return importlib.import_module(f"dataservice.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'dataservice' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"dataservice.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
