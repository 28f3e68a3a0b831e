"""Grants a host's GPUs to one owner each, and tells where the devices of any task sit.

It reads NVIDIA's driver through NVML (the extra `gpu`), and takes no GPU memory. Without that package or a driver
there are no GPUs, which is an error only for a request for one. The examples show a host with four GPUs. See
docs/operations/gpus.md.

The names in `__all__` are public. Every module below this one is private.
"""

from dataservice.devices.allocator import GpuAllocator
from dataservice.devices.resolver import DeviceResolver

__all__ = ["DeviceResolver", "GpuAllocator"]
