"""Decides which of the host's GPUs this process may hand out, from CUDA_VISIBLE_DEVICES and a list of its own."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dataservice import arguments
from dataservice.devices import nvml
from dataservice.devices.gpu import Gpu
from dataservice.errors import InvalidArgument

logger = logging.getLogger("dataservice.devices")

Listing = str | Iterable[int | str]

_LEADING_INDEX = re.compile(r"\+?([0-9]{1,9})(?![0-9])")  # CUDA reads "1gpu" as 1


@dataclass(frozen=True)
class Inventory:
    present: tuple[Gpu, ...]
    allowed: tuple[Gpu, ...]
    limit: str = ""
    """Why there are not more, for errors."""


def discover(listed: Listing | None = None) -> Inventory:
    present, limit = nvml.find_gpus()
    allowed = present
    if present and (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        allowed = visible(present, variable)
        limit = f"CUDA_VISIBLE_DEVICES is {variable!r}" if len(allowed) < len(present) else ""
        by_speed = os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and len({gpu.model for gpu in present}) > 1
        if by_speed and limit and _LEADING_INDEX.match(variable.strip()):
            logger.warning(
                "the GPUs are of several models, so CUDA may read CUDA_VISIBLE_DEVICES=%r in another order than "
                "dataservice, which counts by PCI address. Use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID",
                variable,
            )
    if listed is not None:
        chosen = _chosen(Inventory(tuple(present), tuple(allowed), limit), listed)
        if len(chosen) < len(allowed):
            limit = f"the list of GPUs allows {', '.join(gpu.name for gpu in chosen) or 'none'}"
        allowed = chosen
    return Inventory(tuple(present), tuple(allowed), limit)


def visible(present: Sequence[Gpu], variable: str) -> list[Gpu]:
    """The value ends at its first invalid entry, or where it changes between indices and names."""
    indices = sorted({gpu.index for gpu in present})  # CUDA counts only the GPUs that it can open
    entries = [entry.strip() for entry in variable.split(",")]
    found: list[Gpu] = []
    for entry in entries:
        if not _LEADING_INDEX.match(entries[0]):
            named = _named(present, entry)
        elif (number := _LEADING_INDEX.match(entry)) and int(number[1]) < len(indices):
            named = [gpu for gpu in present if gpu.index == indices[int(number[1])]]
        else:
            break
        if not named:
            break
        if any(gpu in found for gpu in named):
            return []  # a repeated entry hides every GPU from CUDA
        found += named
    return found


def _named(present: Sequence[Gpu], entry: str) -> list[Gpu]:
    """By a name, or a prefix that only one has. A GPU in MIG mode stands for its instances."""
    by_name: dict[str, list[Gpu]] = {}
    for gpu in present:
        for name in {gpu.uuid, *gpu.aliases}:
            by_name.setdefault(name.lower(), []).append(gpu)
    prefix = entry.lower()
    matches = [prefix] if prefix in by_name else [name for name in by_name if name.startswith(prefix)]
    return by_name[matches[0]] if len(matches) == 1 and prefix.startswith(("gpu-", "mig-")) else []


def _chosen(inventory: Inventory, listed: Listing) -> list[Gpu]:
    """Unlike the variable, the list is ours, so a wrong entry is an error."""
    if isinstance(listed, bytes) or not isinstance(listed, Iterable):
        raise TypeError(f"gpus must be a list of indices or UUIDs, such as [0, 2], not {type(listed).__name__}")
    chosen: list[Gpu] = []
    for item in listed.replace(",", " ").split() if isinstance(listed, str) else listed:
        entry = item.strip() if isinstance(item, str) else str(arguments.integer("a GPU's index", item))
        named = [gpu for gpu in inventory.present if str(gpu.index) == entry] or _named(inventory.present, entry)
        if not named:
            known = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in inventory.present)
            hint = f"This host has {known}" if known else f"This host has none: {inventory.limit or 'NVML lists none'}"
            raise InvalidArgument(f"{entry!r} is not the index or the UUID of one GPU. {hint}")
        if not (usable := [gpu for gpu in named if gpu in inventory.allowed]):
            raise InvalidArgument(f"the GPU {entry!r} is listed, but hidden: {inventory.limit}")
        chosen += [gpu for gpu in usable if gpu not in chosen]
    return chosen
