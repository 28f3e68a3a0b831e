"""Views torch tensors as NumPy arrays and back, and imports torch only to make a tensor."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAME_IN_NUMPY = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_NAMES_BY_KIND = {type(np.dtype(name)): name for name in _SAME_IN_NUMPY}  # NumPy works out a name anew each time


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Whether the value is a tensor that its dtype, shape and bytes describe in full."""
    torch: Any = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )


def is_in_inference_mode() -> bool:
    """Whether the tensors that this thread makes now are unfit for training."""
    return bool(getattr(sys.modules.get("torch"), "is_inference_mode_enabled", bool)())


def as_array(tensor: Any) -> tuple[NDArray[Any], str]:
    """The tensor's memory and its dtype's name. A dtype that NumPy lacks is viewed as integers."""
    name = str(tensor.dtype).removeprefix("torch.")
    tensor = tensor.resolve_conj().resolve_neg()
    if name not in _SAME_IN_NUMPY:
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
    return tensor.numpy(), name


@functools.cache
def _torch() -> Any:
    """`sys.modules` would also give one that another thread has only begun to import."""
    return importlib.import_module("torch")


def from_array(array: NDArray[Any], name: str) -> Any:
    """The inverse of `as_array`."""
    torch = _torch()
    tensor = torch.from_numpy(array)
    return tensor if name in _SAME_IN_NUMPY else tensor.view(getattr(torch, name))


def leaf_to_torch(leaf: Any) -> Any:
    """A tensor for a numeric array or NumPy scalar, without a copy where torch allows. Else the leaf."""
    if type(leaf) not in (np.ndarray, np.memmap) and not isinstance(leaf, np.generic):
        return leaf
    name = _NAMES_BY_KIND.get(type(leaf.dtype)) or leaf.dtype.name
    if name not in _SAME_IN_NUMPY and name != "bfloat16":
        return leaf
    array = np.asarray(leaf)
    if not (array.dtype.isnative and array.flags.writeable) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return from_array(array if name in _SAME_IN_NUMPY else array.view(np.int16), name)


def leaf_to_numpy(leaf: Any) -> Any:
    """An array for a tensor, without a copy. Else the leaf."""
    if not is_tensor(leaf):
        return leaf
    array, name = as_array(leaf.detach().cpu())
    if name in _SAME_IN_NUMPY:
        return array
    try:
        return array.view(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise TypeError(f"NumPy holds torch.{name} only if ml_dtypes is installed and has it") from None
