"""A host with made-up GPUs, which the real pynvml reads from a stand-in for the driver's library."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

GIB = 1 << 30
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = 3, 4, 9, 15, 18


@dataclass
class Card:
    free: int = 80 * GIB
    numa_node: int = 0
    switch: int = 0
    nvlink: int = 0
    """Cards with the same number above 0 are joined."""
    model: str = "H100"
    instances: tuple[int, ...] = ()
    """The free memory of each MIG instance."""
    open_error: int = 0
    query_error: int = 0


def uuid_of(index, instance=None):
    made_up = uuid.UUID(hashlib.sha256(f"{index} {instance}".encode()).hexdigest()[:32])
    return f"{'GPU' if instance is None else 'MIG'}-{made_up}"


class Host:
    def __init__(self, folder, library):
        self._file, self.ledger = folder / "gpus.txt", folder / "ledger"
        self.environment = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])),
            "NVML_STAND_IN": str(self._file),
            "DATASERVICE_GPU_LEDGER": str(self.ledger),
        }

    def has(self, *cards, start_error=0):
        """Running processes see the change at their next query. Minor numbers run against the indices."""
        whole, instances = [], []
        for index, card in enumerate(cards):
            shared = f"{card.numa_node} {card.switch} {card.nvlink} {card.open_error} {card.query_error}"
            whole.append(f"{uuid_of(index)} {card.model} -1 {len(cards) - 1 - index} {shared} {card.free}")
            for number, free in enumerate(card.instances):
                instances.append(f"{uuid_of(index, number)} {card.model} {index} {number + 1} {shared} {free}")
        draft = self._file.with_suffix(".draft")
        draft.write_text("\n".join([str(start_error), *whole, *instances]), errors="surrogateescape")
        draft.replace(self._file)


def _library(tmp_path_factory):
    library = tmp_path_factory.getbasetemp() / "nvml" / "libnvidia-ml.so.1"
    if not library.exists():
        compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
        library.parent.mkdir(exist_ok=True)
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return library


@contextlib.contextmanager
def stand_in(tmp_path_factory):
    """Within it, this process and all that it starts see the host's cards, and share a ledger of their own."""
    pynvml, library = pytest.importorskip("pynvml"), _library(tmp_path_factory)
    host = Host(tmp_path_factory.mktemp("host"), library)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in host.environment.items():
            patch.setenv(name, value)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            patch.delenv(name, raising=False)
        # This process has read LD_LIBRARY_PATH long ago.
        patch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
        patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        yield host
