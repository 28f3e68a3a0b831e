"""Moves batches to a PyTorch device, or into pinned memory."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from dataservice import nest
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.integrations.converter import Converter

Convert = Callable[[Any], Any]


def _map_tensors(change: Convert, other: Convert, method: str, value: Any, depth: int = 0) -> Any:
    """Also within mappings that are not dicts, such as a tokenizer's output.

    A named tuple or a dataclass that has `method` goes to `other` whole. A `PackedSequence`, for one, keeps a part on
    the CPU.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    is_mapping = isinstance(value, MutableMapping)
    parts = dict(value) if is_mapping else nest.children(value)
    if parts is None or (not is_mapping and callable(getattr(value, method, None))):
        return other(value)
    nest.check_depth(depth)
    parts = {key: _map_tensors(change, other, method, part, depth + 1) for key, part in parts.items()}
    if not is_mapping or isinstance(value, dict):
        return nest.rebuild(value, parts)
    changed = copy.copy(value)
    changed.update(parts)
    return changed


def _pinned(value: Any) -> Any:
    return value.pin_memory() if hasattr(value, "pin_memory") and not getattr(value, "is_cuda", False) else value


class _InOneThread(Converter):
    sends_ahead = True

    def __init__(self, convert: Convert | None) -> None:
        super().__init__(convert)
        torch.get_num_threads()  # fixes the number of this thread, which would else take that of `begin_sending`

    def begin_sending(self) -> None:
        """As in PyTorch's pinning thread. A copy would else take every core from the executors."""
        torch.set_num_threads(1)


class _Pin(_InOneThread):
    def begin(self) -> None:
        self._index = torch.cuda.current_device()

    def send(self, element: Any) -> Any:
        with torch.cuda.device(self._index):  # or every rank would make a context on the first GPU
            return _map_tensors(_pinned, _pinned, "pin_memory", super().send(element))


class _Move(_InOneThread):
    def __init__(self, convert: Convert | None, device: torch.device) -> None:
        super().__init__(convert)
        self._device = device

    def _move(self, value: Any) -> Any:
        return value.to(self._device) if callable(getattr(value, "to", None)) else value

    def send(self, element: Any) -> Any:
        return _map_tensors(self._move, self._move, "to", super().send(element))


class _MoveToCuda(_Move):
    """The copy runs on a stream of its own, from pinned buffers that PyTorch recycles."""

    _stream: Any = None

    def begin(self) -> None:
        if self._stream is None:
            index = torch.cuda.current_device() if self._device.index is None else self._device.index
            self._device = torch.device("cuda", index)
            self._stream = torch.cuda.Stream(self._device)

    def send(self, element: Any) -> Any:
        copies = []

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(_pinned(tensor).to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            element = _map_tensors(upload, lambda value: value, "to", Converter.send(self, element))
            return element, copies, self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        element, copies, done = sent
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        for tensor in copies:
            tensor.record_stream(stream)  # or its memory could be reused while the loop's kernels still read it
        return _map_tensors(lambda tensor: tensor, self._move, "to", element)


def to_torch_device(convert: Convert | None, device: Any) -> Converter:
    """Without a device, it pins."""
    if device is None:
        return _Pin(convert) if torch.cuda.is_available() else Converter(convert)
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgument(f"device={device!r} is not a PyTorch device: {error}") from None
    if device.type != "cuda":
        return Converter(convert) if device.type == "cpu" else _Move(convert, device)
    if (device.index or 0) >= torch.cuda.device_count():
        raise FailedPrecondition(f"device={str(device)!r}, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return _MoveToCuda(convert, device)
