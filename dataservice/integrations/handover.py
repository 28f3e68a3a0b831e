"""What becomes of an element between its frame and the loop: its leaves' framework, and its device."""

import importlib.util
import operator
from collections.abc import Callable
from typing import Any

from dataservice import arguments, nest, tensors
from dataservice.errors import InvalidArgument

FRAMEWORKS = (None, "numpy", "torch", "jax")

_NAMES = {"torch": "PyTorch", "jax": "JAX"}


class Handover:
    ahead = False
    """Whether `send` is worth running ahead of the loop, in a thread."""

    def __init__(self, convert: Callable[[Any], Any] | None = None) -> None:
        self._convert = convert

    @property
    def suits_any_thread(self) -> bool:
        """Devices are chosen by each thread's own settings."""
        return type(self) is Handover

    def maker(self) -> Callable[[Any, int], Any]:
        """What takes an element from a container, and both sends and receives it."""
        if not self.suits_any_thread:
            return lambda content, index: self.receive(self.send(content[index]))
        if (convert := self._convert) is None:
            return operator.getitem
        return lambda content, index: nest.map_leaves(convert, content[index])

    def begin(self) -> None:
        """In the loop's thread, before each epoch."""

    def send(self, element: Any) -> Any:
        return element if self._convert is None else nest.map_leaves(self._convert, element)

    def receive(self, sent: Any) -> Any:
        """In the loop's thread."""
        return sent


def handover_for(framework: str | None, device: Any, pin: bool = False) -> Handover:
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
        return Handover(convert)
    from dataservice.integrations.torch_devices import to_torch_device

    return to_torch_device(convert, device)
