"""Reads the host's GPUs from the driver, through NVML. It starts no CUDA context, so it takes no GPU memory."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

from dataservice.devices.gpu import Gpu

logger = logging.getLogger("dataservice.devices")

# By NVML's nvmlGpuTopologyLevel_t.
_PCI_PATHS = {0: "board", 10: "switch", 20: "switches", 30: "host-bridge", 40: "numa-node", 50: "system"}
_NODE_SET_WORDS = 16


class _NoDriver(Exception):
    pass


def find_gpus() -> tuple[list[Gpu], str]:
    """The GPUs that this process can open, and the reason if the driver could not be asked."""
    try:
        with _driver() as driver:
            return driver.gpus(), ""
    except _NoDriver as reason:
        return [], str(reason)


def free_memory() -> dict[str, int]:
    """In bytes, by UUID. A GPU that does not tell is left out."""
    with contextlib.suppress(_NoDriver), _driver() as driver:
        return driver.free_memory()
    return {}


@contextlib.contextmanager
def _driver() -> Iterator["_Driver"]:
    try:
        import pynvml
    except ImportError:
        raise _NoDriver("nvidia-ml-py (the extra 'gpu') is not installed. Run: pip install nvidia-ml-py") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            logger.warning("using no GPU, since NVIDIA's driver does not start: %s", error)
        raise _NoDriver(f"NVIDIA's driver is not available ({error})") from None
    try:
        yield _Driver(pynvml)
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


class _Driver:
    def __init__(self, pynvml: Any) -> None:
        self._nvml = pynvml

    def _ask(self, query: Callable[..., Any], *arguments: object) -> Any:
        """None for a query that this GPU, this driver or this user cannot make, or whose answer is no text."""
        try:
            answer = query(*arguments)
            return answer.decode() if isinstance(answer, bytes) else answer  # older bindings give bytes
        except (self._nvml.NVMLError, UnicodeDecodeError):  # driver 555 gives such names under WSL
            return None

    def _whole_gpus(self) -> Iterator[tuple[int, str, Any]]:
        nvml = self._nvml
        for index in range(self._ask(nvml.nvmlDeviceGetCount) or 0):
            handle = self._ask(nvml.nvmlDeviceGetHandleByIndex, index)  # not if it is lost, or another job's
            if handle is not None and (uuid := self._ask(nvml.nvmlDeviceGetUUID, handle)):
                yield index, uuid, handle

    def _parts(self, uuid: str, handle: Any) -> Iterator[tuple[int | None, str, Any]]:
        """The GPU itself, or its instances in MIG mode, in which the whole cannot be used."""
        nvml = self._nvml
        mode = self._ask(nvml.nvmlDeviceGetMigMode, handle)
        if mode is None or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            yield None, uuid, handle
            return
        for instance in range(self._ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
            part = self._ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, instance)
            if part is not None and (name := self._ask(nvml.nvmlDeviceGetUUID, part)):
                yield instance, name, part

    def gpus(self) -> list[Gpu]:
        nvml = self._nvml
        found = []
        for index, whole_uuid, handle in self._whole_gpus():
            pci = self._ask(nvml.nvmlDeviceGetPciInfo, handle)
            whole = Gpu(
                whole_uuid,
                index,
                minor=self._ask(nvml.nvmlDeviceGetMinorNumber, handle),
                model=self._ask(nvml.nvmlDeviceGetName, handle),
                numa_node=self._numa_node(handle),
                bus=None if pci is None else self._ask(getattr, pci, "busId"),
            )
            for instance, uuid, part in self._parts(whole_uuid, handle):
                aliases = () if instance is None else (whole_uuid, *self._long_name(whole_uuid, part))
                found.append((dataclasses.replace(whole, uuid=uuid, instance=instance, aliases=aliases), handle))
        return [
            dataclasses.replace(
                gpu, links={other.uuid: self._link(own, theirs) for other, theirs in found if other is not gpu}
            )
            for gpu, own in found
        ]

    def _long_name(self, whole_uuid: str, part: Any) -> list[str]:
        outer = self._ask(self._nvml.nvmlDeviceGetGpuInstanceId, part)
        inner = self._ask(self._nvml.nvmlDeviceGetComputeInstanceId, part)
        return [] if None in (outer, inner) else [f"MIG-{whole_uuid}/{outer}/{inner}"]

    def _numa_node(self, handle: Any) -> int | None:
        nvml = self._nvml
        words = self._ask(nvml.nvmlDeviceGetMemoryAffinity, handle, _NODE_SET_WORDS, nvml.NVML_AFFINITY_SCOPE_NODE)
        nodes = sum(word << 64 * place for place, word in enumerate(words or ()))
        return nodes.bit_length() - 1 if nodes.bit_count() == 1 else None

    def _link(self, one: Any, other: Any) -> str:
        nvml = self._nvml
        if one is other:
            return "board"
        # Unlike a walk over the GPU's own links, this also finds a path through an NVSwitch.
        status = self._ask(nvml.nvmlDeviceGetP2PStatus, one, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == nvml.NVML_P2P_STATUS_OK:
            return "nvlink"
        return _PCI_PATHS.get(self._ask(nvml.nvmlDeviceGetTopologyCommonAncestor, one, other), "unknown")

    def free_memory(self) -> dict[str, int]:
        parts = (part for _, uuid, handle in self._whole_gpus() for part in self._parts(uuid, handle))
        answers = {uuid: self._ask(self._nvml.nvmlDeviceGetMemoryInfo, handle) for _, uuid, handle in parts}
        return {uuid: memory.free for uuid, memory in answers.items() if memory is not None}
