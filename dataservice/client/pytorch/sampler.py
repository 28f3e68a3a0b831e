"""Reads a PyTorch sampler in the training program, and remembers what it takes to get the same order again."""

import base64
import contextlib
import itertools
import json
import logging
import random
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from dataservice.client.pytorch.sampler_updates import is_updated_by_program
from dataservice.dataset.primitives import generators
from dataservice.errors import FailedPrecondition

logger = logging.getLogger("dataservice")

_READ_AT_ONCE = 1 << 21  # indices of a sampler with a length
_READ_LATER = 1 << 14
_CHECKED_BATCHES = 64
_NESTING = 5
_UNKNOWN_WORKERS = 16
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_numbers = itertools.count()
_ADDRESS = re.compile(" at 0x[0-9a-f]+")


class _Seen(int):
    """An epoch that has been read. The program's own `set_epoch` replaces it, even with the same number."""

    readers: set[int]
    """Loaders may share a sampler, and each must learn of its epoch."""

    def __reduce__(self) -> Any:
        return int, (int(self),)


def _state(generator: Any) -> str:
    text = generators.as_json(generators.state_of(generator))
    return base64.b85encode(zlib.compress(text.encode(), 1)).decode()


def _set_state(generator: Any, text: str) -> None:
    generators.set_state(generator, json.loads(zlib.decompress(base64.b85decode(text))))


_GLOBAL = {"torch": torch.default_generator, "numpy": np.random, "random": random}


def _global_states() -> dict[str, str]:
    return {name: _state(generator) for name, generator in _GLOBAL.items()}


@contextlib.contextmanager
def _borrowed(states: dict[str, str]) -> Iterator[None]:
    """Runs with these global generators, leaves their later states in `states`, and puts the program's back."""
    outer = {name: _state(_GLOBAL[name]) for name in states}
    for name, state in states.items():
        _set_state(_GLOBAL[name], state)
    try:
        yield
    finally:
        for name, state in outer.items():
            states[name] = _state(_GLOBAL[name])
            _set_state(_GLOBAL[name], state)


def checksum(indices: Any) -> int:
    return zlib.crc32(_ADDRESS.sub("", ascii(indices)).encode())


def _plain(index: Any) -> Any:
    if isinstance(index, list):  # which the sampler may fill again
        return list(index)
    return index.item() if isinstance(index, (torch.Tensor, np.integer)) and not index.ndim else index


class Order:
    """One pass over a sampler. It may be endless, so it is read a stretch at a time.

    With `lookahead`, the program may change the sampler during the pass. It is then read only as far as is asked, in
    parts of that many rounds.
    """

    def __init__(self, source: Iterable[Any], batched: bool, lookahead: int | None) -> None:
        self._batches = iter(source)
        self.batched = batched
        self.lookahead = lookahead
        self._ready: list[Any] = []
        self._ready_from = 0
        self.length: int | None = None
        self.global_states: dict[str, str] = {}
        """Of the global generators that the sampler draws from, as it left them."""
        try:
            length = len(source)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError, OverflowError):
            length = None
        if lookahead is not None:
            self._read(1, _READ_AT_ONCE)
        else:
            self._read(*((_READ_LATER, _READ_LATER) if length is None else (length + 1, _READ_AT_ONCE)))
        self.check = checksum(self._ready[:_CHECKED_BATCHES]) if lookahead is None else None

    def _read(self, batches: int, indices: int) -> None:
        for batch in itertools.islice(self._batches, batches):
            batches -= 1
            self._ready.append(_plain_batch(batch) if self.batched else _plain(batch))
            if (indices := indices - (len(self._ready[-1]) if self.batched else 1)) <= 0:
                return
        if batches:
            self.length = self._ready_from + len(self._ready)

    def between(self, start: int, stop: int, kept_from: int | None = None) -> list[Any]:
        """Forgets the batches before `kept_from`, or else before `start`. It reads one further, to know of an end."""
        while True:
            passed = min(max(0, (start if kept_from is None else kept_from) - self._ready_from), len(self._ready))
            del self._ready[:passed]
            self._ready_from += passed
            if self.length is not None or self._ready_from + len(self._ready) > stop:
                return self._ready[start - self._ready_from : stop - self._ready_from]
            if self.lookahead is not None:  # it draws from the program's generators, as under PyTorch
                self._read(stop + 1 - self._ready_from - len(self._ready), _READ_LATER)
                continue
            with _borrowed(self.global_states):
                self._read(_READ_LATER, _READ_LATER)


def _plain_batch(batch: Any) -> list[Any]:
    listed = batch.tolist() if isinstance(batch, (torch.Tensor, np.ndarray)) else list(batch)
    return listed if not listed or type(listed[0]) is int else list(map(_plain, listed))


class Sampling:
    """`source` yields each batch's indices. A *memo* is JSON from which an epoch's order can be made again."""

    def __init__(self, source: Iterable[Any], batched: bool) -> None:
        self.source = source
        self._batched = batched
        self.workers: int | None = None
        """How many executors the order must keep busy."""
        self.find_layers()
        self._number = next(_numbers)
        self._first_states = self._left_states = self._own_states()
        self._origin = checksum(self._first_states)
        self._history: list[int] | None = []
        """The epochs of the passes so far. None if more than those passes has moved the sampler's generators."""

    def find_layers(self) -> None:
        """The sampler, and those that it wraps. A trainer may have replaced one since the last call."""
        self._layers: list[Any] = [self.source]
        while len(self._layers) < _NESTING:
            inner = (getattr(self._layers[-1], name, None) for name in ("batch_sampler", "sampler"))
            if (found := next((one for one in inner if one is not None), None)) is None:
                break
            self._layers.append(found)
        self._epochal = next((one for one in self._layers if callable(getattr(one, "set_epoch", None))), None)

    def peek(self, batches: int) -> list[Any]:
        """The first batches of a pass. It leaves every generator as it was."""
        states = self._own_states()
        with _borrowed(_global_states()):
            first = list(itertools.islice(self.source, batches))
        for name, generator in self._own_generators().items():
            _set_state(generator, states.get(name) or _state(generator))
        return list(map(_plain_batch if self._batched else _plain, first))

    @property
    def drops_by_default(self) -> bool:
        """Whether it is known to have a new order in each epoch, or to drop an incomplete batch."""
        return any(isinstance(layer, _RANDOM_SAMPLERS) or getattr(layer, "drop_last", False) for layer in self._layers)

    @property
    def replicas(self) -> int | None:
        """The number of ranks, if the sampler deals the data out itself."""
        for layer in self._layers:
            counts = (getattr(layer, name, None) for name in ("num_replicas", "world_size", "num_processes"))
            count = next((count for count in counts if isinstance(count, int)), None)
            if count is not None and (hasattr(layer, "rank") or hasattr(layer, "process_index")):
                return count
        return None

    def chosen_epoch(self) -> int | None:
        """The one that the program has given the sampler since it was last read."""
        epoch: Any = getattr(self._epochal, "epoch", None)
        is_news = type(epoch) is int or (isinstance(epoch, _Seen) and self._number not in epoch.readers)
        return int(epoch) if is_news and epoch >= 0 else None

    def set_epoch(self, epoch: int, even_blindly: bool = False) -> None:
        """Where a sampler does not show its epoch, the program may have set it, so by default it is left alone."""
        before = getattr(self._epochal, "epoch", None)
        if self._epochal is not None and (even_blindly or isinstance(before, int)):
            self._epochal.set_epoch(epoch)
            self.mark_epoch(before.readers if isinstance(before, _Seen) and before == epoch else ())

    def mark_epoch(self, others: Iterable[int] = ()) -> None:
        if self._epochal is not None and (epoch := self.chosen_epoch()) is not None:
            seen = _Seen(epoch)
            seen.readers = {self._number, *others, *getattr(self._epochal.epoch, "readers", ())}
            with contextlib.suppress(AttributeError):
                self._epochal.epoch = seen

    def _own_generators(self) -> dict[str, Any]:
        return {
            f"{depth}.{name}": value
            for depth, layer in enumerate(self._layers)
            for name, value in getattr(layer, "__dict__", {}).items()
            if generators.is_generator(value)
        }

    def _own_states(self) -> dict[str, str]:
        return {name: _state(generator) for name, generator in self._own_generators().items()}

    def memo_between_epochs(self) -> dict[str, Any]:
        states = self._own_states()
        memo: dict[str, Any] = {"own": states, "origin": self._origin}
        if states:
            memo["history"] = self._history if states == self._left_states else None
        return memo

    def with_own_generators(
        self, memo: dict[str, Any], epoch: int, read: Callable[[int], object], draw_seed: Callable[[], object]
    ) -> dict[str, Any]:
        """For a state of another rank, whose sampler was seeded otherwise. With its generators, all would draw alike.

        This rank's generators are brought to the same point by going through the earlier passes with `read(epoch)`.
        """
        if not memo.get("own") or memo["origin"] == self._origin:
            return memo
        history = memo.get("history", range(epoch))  # a state of version 1 has none
        if history is None:
            raise FailedPrecondition(
                "the state is of a sampler whose generator was seeded otherwise, such as another rank's, and this "
                "rank's order cannot be worked out from it. Load on each rank the state that it saved, or seed the "
                'generator alike on all ranks and pass num_consumers="auto"'
            )
        logger.warning(
            "the state is of a sampler whose generator was seeded otherwise, such as another rank's. This rank reads "
            "its sampler for %d earlier epochs to get its own order back",
            len(history),
        )
        self.restore_generators({"own": self._first_states, "history": []})
        for earlier in history:
            read(earlier)
        if "shape" in memo:  # it was saved within an epoch
            draw_seed()
        return memo | {"own": self._own_states(), "origin": self._origin}

    def restore_generators(self, memo: dict[str, Any]) -> None:
        for name, generator in self._own_generators().items():
            if name in memo.get("own", ()):
                _set_state(generator, memo["own"][name])
        self._history = memo.get("history")
        self._left_states = self._own_states()

    def _shape(self) -> dict[str, Any]:
        return {"batch size": getattr(self.source, "batch_size", None), "number of ranks": self.replicas}

    def _read(self, epoch: int, history: list[int] | None) -> Order:
        before = _global_states()
        lookahead = None
        if any(is_updated_by_program(type(layer)) for layer in self._layers):
            lookahead = _UNKNOWN_WORKERS if self.workers is None else max(1, self.workers)
        order = Order(self.source, self._batched, lookahead)
        order.global_states = {name: state for name, state in _global_states().items() if state != before[name]}
        self.mark_epoch()
        self._history = None if history is None or order.length is None else [*history, epoch]
        self._left_states = self._own_states()
        return order

    def begin(self, epoch: int, checked: bool, draw_seed: Callable[[], object]) -> tuple[Order, dict[str, Any]]:
        """`checked` is False where ranks have orders of their own, and yet must be able to share one state."""
        history = self.memo_between_epochs().get("history")
        draw_seed()
        memo = self.memo_between_epochs()
        if memo["own"]:
            memo["history"] = history
        before = _global_states()
        order = self._read(epoch, history)
        used = {name: before[name] for name in order.global_states if checked}
        return order, memo | {"global": used, "shape": self._shape(), "check": order.check if checked else None}

    def resume(self, memo: dict[str, Any], epoch: int) -> Order:
        for what, theirs in memo["shape"].items():
            if (ours := self._shape()[what]) != theirs:
                raise FailedPrecondition(
                    f"the state was saved in mid-epoch with a sampler whose {what} was {theirs}, not {ours}. To be "
                    'free to change that, use shuffle=True and num_consumers="auto" in place of the sampler'
                )
        self.set_epoch(epoch)
        self.restore_generators(memo)
        with _borrowed(dict(memo["global"])):
            order = self._read(epoch, memo.get("history"))
        if None not in (memo["check"], order.check) and memo["check"] != order.check:
            raise FailedPrecondition(
                f"{type(self._layers[-1]).__name__} gives epoch {epoch} another order than when the state was saved. "
                "Restore the sampler first, or make its order depend only on its epoch and its generators"
            )
        return order
