"""Turns a batch's leaves into JAX arrays, on a device or sharded over several."""

import functools
from typing import Any

import jax
import jax.experimental
import numpy as np

from dataservice import tensors
from dataservice.errors import InvalidArgument
from dataservice.integrations.converter import Converter

_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # it moved in JAX 0.8


class ToJax(Converter):
    """Without a device, arrays are on JAX's default one. On the CPU they are views of the batch's buffer."""

    def __init__(self, device: Any) -> None:
        if not (device is None or isinstance(device, (str, jax.Device, jax.sharding.Sharding))):
            raise TypeError(f'for JAX, device must be a Device, a Sharding or a name like "gpu:0", not {device!r}')
        super().__init__(self._put)
        self._given = device
        self.sends_ahead = device is not None
        self._has_x64 = False
        """In the loop's thread, when that last looked. `jax.enable_x64()` holds only for the thread that calls it."""

    def begin(self) -> None:
        self._has_x64 = bool(jax.config.jax_enable_x64)

    def send(self, element: Any) -> Any:
        has_x64 = self._has_x64
        with _enable_x64(has_x64):
            try:
                return element, has_x64, super().send(element)
            except InvalidArgument:  # the loop's thread tries again, with the setting that it then has
                return element, None, None

    def receive(self, sent: Any) -> Any:
        element, had_x64, converted = sent
        self.begin()
        return converted if had_x64 == self._has_x64 else super().send(element)

    @functools.cached_property
    def _device(self) -> Any:
        """Late, since listing the devices must not come before `jax.distributed.initialize`."""
        if not isinstance(self._given, str):
            return self._given
        platform, _, index = self._given.partition(":")
        try:
            return jax.local_devices(backend=platform)[int(index or 0)]
        except (IndexError, RuntimeError, ValueError) as error:
            raise InvalidArgument(f"JAX has no device {self._given!r} in this process: {error}") from None

    def _put(self, leaf: Any) -> Any:
        array = tensors.leaf_to_numpy(leaf)
        if type(array) not in (np.ndarray, np.memmap) and not isinstance(array, np.generic):
            return leaf
        if not (array.dtype.kind == "b" or jax.dtypes.issubdtype(array.dtype, np.number)) or array.dtype.kind == "m":
            return leaf
        array = np.asarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None)
        _check_fits(array)
        device = self._device
        if isinstance(device, jax.sharding.NamedSharding) and array.ndim < len(device.spec):
            device = device.update(spec=jax.sharding.PartitionSpec(*device.spec[: array.ndim]))
        if not isinstance(device, jax.sharding.Sharding):
            return jax.device_put(array, device)
        try:
            if device.is_fully_addressable:
                return jax.device_put(array, device)
            return jax.make_array_from_process_local_data(device, array)
        except ValueError as error:
            raise InvalidArgument(
                f"an array of shape {array.shape} does not fit the sharding. If it is an epoch's last, short batch, "
                f"use drop_remainder=True or drop_last=True. JAX says: {error}"
            ) from None


def _check_fits(array: Any) -> None:
    """JAX narrows 64-bit integers in silence."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and narrow != array.dtype and array.size:
        limits = np.iinfo(narrow)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise InvalidArgument(
                    f"a batch holds {extreme}, which does not fit in JAX's {narrow}. "
                    'Use jax.config.update("jax_enable_x64", True)'
                )
