"""Notices when the program changes a tensor in shared memory, of which the workers have only a pickled copy.

PyTorch's workers map such a tensor under every start method, so a program can steer its persistent workers through it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dataservice import tensors
from dataservice._native.link import crc32c


def _checksum(tensor: Any) -> int:
    array = tensors.as_array(tensor.detach())[0]
    return crc32c(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _is_shared(value: Any) -> bool:
    return tensors.is_tensor(value) and tensors.is_plain_tensor(value.detach()) and value.is_shared()


class SharedTensors:
    """The shared tensors among some objects, with the contents that they have now."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._checksums = [(value, _checksum(value)) for value in objects if _is_shared(value)]

    def have_changed(self) -> bool:
        return any(_checksum(tensor) != checksum for tensor, checksum in self._checksums)
