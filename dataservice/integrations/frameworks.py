"""Chooses the converter for a loader's `framework` and `device`."""

import importlib.util
from typing import Any

from dataservice import arguments, tensors
from dataservice.errors import InvalidArgument
from dataservice.integrations.converter import Converter

FRAMEWORKS = (None, "numpy", "torch", "jax")

_NAMES = {"torch": "PyTorch", "jax": "JAX"}


def converter_for(framework: str | None, device: Any, pin: bool = False) -> Converter:
    arguments.one_of("framework", framework, FRAMEWORKS)
    if framework is None and device is not None:
        framework = "jax" if type(device).__module__.startswith("jax") else "torch"
    if framework in _NAMES and importlib.util.find_spec(framework) is None:
        raise ImportError(f'framework="{framework}" needs {_NAMES[framework]}: pip install {framework}')
    if framework == "jax":
        from dataservice.integrations.jax_arrays import ToJax

        return ToJax(device)
    if framework == "numpy" and device is not None:
        raise InvalidArgument('NumPy has no devices: device= needs framework="torch" or "jax"')
    convert = {None: None, "numpy": tensors.leaf_to_numpy, "torch": tensors.leaf_to_torch}[framework]
    if device is None and not pin:
        return Converter(convert)
    from dataservice.integrations.torch_devices import to_torch_device

    return to_torch_device(convert, device)
