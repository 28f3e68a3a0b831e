"""Seeds the global generators for a split, and makes the generator of one element."""

import contextlib
import contextvars
import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from dataservice._native.keys import derive
from dataservice.dataset.primitives import call_draws, variation
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.generators import KeySequence
from dataservice.errors import FailedPrecondition

# The first word of each kind of key. Part of the sequence.
SPLIT, ELEMENT, SHUFFLE, SHARD_ORDER, PASS, COPY, CALL, HELD = range(1, 9)


@dataclass(frozen=True)
class Context:
    """What `ds.context()` returns.

    Attributes:
        epoch: The epoch that is being computed, from 0. Workers may be an epoch ahead of the training loop.
        seed: The pipeline's seed. In "parallel_epochs", each copy of the epoch has a different one.
    """

    epoch: int
    seed: int


_current: contextvars.ContextVar[Address] = contextvars.ContextVar("dataservice context")
_seed_held: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar(
    "dataservice held generators", default=None
)


def context() -> Context:
    """Tells a function in a pipeline which epoch it is computing, and with which seed.

    A function that calls this may give other results in each epoch, so `cache()` does not keep its results.

    Examples:
        >>> data = Dataset.range(3).map(lambda number: number + 10 * ds.context().epoch)
        >>> list(data.with_options(epoch=2))
        [20, 21, 22]

    Returns:
        An object with the attributes `epoch` and `seed`.

    Raises:
        FailedPrecondition: The caller is not a function that a pipeline runs for its elements. `setup` is not one.
    """
    try:
        address = _current.get()
    except LookupError:
        raise FailedPrecondition(
            "ds.context() works only in a function that a pipeline calls for its elements, and not in setup()"
        ) from None
    variation.note()
    return Context(address.epoch, derive(COPY, address.seed, address.copy) % 2**32 if address.copy else address.seed)


def current_address() -> Address:
    """Of the stream that is being computed."""
    return _current.get()


@contextlib.contextmanager
def entered(address: Address, seed_held: Callable[[int], None] | None = None) -> Iterator[None]:
    """Meanwhile, `seed_split` also calls `seed_held` with the split's key."""
    token = _current.set(address)
    held_token = _seed_held.set(seed_held)
    try:
        yield
    finally:
        _seed_held.reset(held_token)
        _current.reset(token)


def seed_split(address: tuple[int, ...], split: int) -> None:
    key = derive(SPLIT, *address, split)
    if (seed_held := _seed_held.get()) is not None:
        seed_held(key)
    _seed_globals(key, key >> 32)  # a longer seed takes NumPy seven times as long. torch uses the other half


def seed_globals(seed: int) -> None:
    """For seeds that may differ only in their last bits."""
    _seed_globals(seed, derive(SPLIT, seed) >> 32)


def _seed_globals(key: int, numpy_key: int) -> None:
    random.seed(key)
    np.random.seed(numpy_key)
    generator = _torch_generator()
    torch_key = key % 2**63  # so that `torch.initial_seed()` fits into a tensor
    if generator is None:
        _torch_watcher.expect(torch_key)
    else:
        generator.manual_seed(torch_key)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Gives the caller its global generators back as they were."""
    generator = _torch_generator()
    states = random.getstate(), np.random.get_state()
    torch_state = None if generator is None else generator.get_state()
    outer_key = _torch_watcher.key
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        _torch_watcher.expect(outer_key)
        if generator is not None:
            generator.set_state(torch_state)
        elif (generator := _torch_generator()) is not None:
            generator.seed() if outer_key is None else generator.manual_seed(outer_key)


def generator_states() -> list[Any]:
    """Equal before and after code that used no global generator."""
    generator = _torch_generator()
    numpy_state: Any = np.random.get_state()
    torch_state = None if generator is None else generator.get_state().numpy().tobytes()
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state]


def _torch_generator() -> Any:
    if call_draws.is_within_call():  # a pipeline within a threaded call must leave it to the outer one
        return None
    return getattr(sys.modules.get("torch"), "default_generator", None)


class _TorchWatcher:
    """An import hook that seeds torch if a split is the first to import it."""

    def __init__(self) -> None:
        self.key: int | None = None
        self._searching = False

    def expect(self, key: int | None) -> None:
        # The hook stays, idle: removing it could make another thread's import skip a finder.
        if key is not None and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self.key = key

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.key is None or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            del loader.exec_module
            states = random.getstate(), np.random.get_state()
            execute(module)
            random.setstate(states[0])
            np.random.set_state(states[1])
            if self.key is not None:
                module.default_generator.manual_seed(self.key)
            call_draws.after_torch_import()

        loader.exec_module = execute_and_seed
        return spec


_torch_watcher = _TorchWatcher()


def element_generator(key: int) -> np.random.Generator:
    seeds: Any = KeySequence(key)
    return np.random.Generator(np.random.PCG64(seeds))
