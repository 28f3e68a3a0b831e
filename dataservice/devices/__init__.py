"""Grants a host's GPUs to one owner each, and tells where the devices of any task sit.

The names in `__all__` are public. Every module below this one is private.
"""

from dataservice.devices.allocator import GpuAllocator
from dataservice.devices.resolver import DeviceResolver

__all__ = ["DeviceResolver", "GpuAllocator"]
