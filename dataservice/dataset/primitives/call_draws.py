"""Gives each call of a `map` under `threads` its own draws from `random` and `numpy.random`.

The calls of a threaded map run in no fixed order, so they cannot share the generators that a split seeds. A context
variable names the current call, and the global generators are changed, once for the process, to follow it:

- `random` draws from a generator of the call's own.
- `numpy.random` takes a lock around every draw. The lock swaps in the state of whoever takes it.
- torch has no such hook. A draw from its global generator makes the call fail.

Outside such a call, all three give what they gave before. A call that draws nothing pays for no generator.
"""

import contextvars
import functools
import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from dataservice._native.draws import redirect_builtins, replace_function
from dataservice._native.keys import derive
from dataservice.dataset.primitives import variation
from dataservice.errors import FailedPrecondition

_current: contextvars.ContextVar["CallDraws"] = contextvars.ContextVar("dataservice call draws")
_installing = threading.Lock()
_BUILTINS = (random.random, random.getrandbits)
# The other functions of `random` draw through `random()` and `getrandbits()`, and keep no state.
_STATEFUL_METHODS = (random.gauss, random.seed, random.getstate, random.setstate)


class TorchDrawError(FailedPrecondition):
    """`ignore_errors` must not skip it."""


class CallDraws:
    """The generators of one call. `key_words` are hashed into their seed."""

    __slots__ = ("_generator", "_key_words", "_leave_torch", "has_ended", "numpy_state", "torch_error")

    def __init__(self, *key_words: int) -> None:
        self._key_words = key_words
        self._generator: random.Random | None = None
        self._leave_torch: Callable[[], object] | None = None
        self.has_ended = False
        self.numpy_state: Any = None
        self.torch_error: TorchDrawError | None = None

    @property
    def key(self) -> int:
        variation.note()
        return derive(*self._key_words)

    def python_generator(self) -> random.Random:
        if self._generator is None:
            self._generator = random.Random(self.key)
        return self._generator

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        token = _current.set(self)
        try:
            if "torch" in sys.modules:
                self.watch_torch()
            return function(*arguments)
        finally:
            if self._leave_torch is not None:
                self._leave_torch()
            _current.reset(token)
            self.has_ended = True
            if self.torch_error is not None:  # even if the function caught it
                raise self.torch_error

    def watch_torch(self) -> None:
        """For the rest of the call, in this thread."""
        from dataservice.dataset.primitives.torch_draws import watch_draws

        if self._leave_torch is None:
            self._leave_torch = watch_draws(self._refuse_torch)

    def _refuse_torch(self, operation: str) -> None:
        self.torch_error = TorchDrawError(
            f"{operation} drew from torch's global generator under threads, where the calls run in no fixed order. "
            "Use random_map, and draw from its generator or from torch.Generator().manual_seed("
            "int(rng.integers(2**63))). Or move the random part to a map without threads"
        )
        raise self.torch_error


def after_torch_import() -> None:
    """A call that is the first to import torch could not be watched from its start."""
    if (draws := _current.get(None)) is not None:
        draws.watch_torch()


def is_within_call() -> bool:
    return _current.get(None) is not None


def install() -> None:
    """Makes `random` and `numpy.random` follow the current call. Their states stay as they are."""
    with _installing:
        _redirect_random()
        present = np.random.mtrand.get_bit_generator()
        if not hasattr(present, "follows_calls"):
            state = np.random.get_state(legacy=False)
            np.random.mtrand.set_bit_generator(_following_calls(type(present))(0))
            np.random.set_state(state)


@functools.cache
def _redirect_random() -> None:
    shared: Any = random._inst
    redirect_builtins(_BUILTINS[0], _BUILTINS[1], _current)
    shared.random, shared.getrandbits = _BUILTINS
    for method in _STATEFUL_METHODS:
        replace_function(method, _on_own_generator(getattr(random.Random, method.__name__)))


def _on_own_generator(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(shared: random.Random, /, *arguments: Any, **keywords: Any) -> Any:
        draws = _current.get(None)
        return function(shared if draws is None else draws.python_generator(), *arguments, **keywords)

    return redirected


def _seed_numpy(seed: int) -> None:
    np.random.mtrand.seed(seed)
    # Seeding any bit generator but the default one keeps the spare Gaussian of the former owner.
    if not isinstance(np.random.mtrand.get_bit_generator(), np.random.MT19937):
        _NUMPY.set_state(_NUMPY.get_state(legacy=False) | {"has_gauss": 0})


class _SwappingLock:
    """The lock of NumPy's global generator. Whoever holds it finds its own state in that generator."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._program = CallDraws()
        """Holds the state of all code outside the calls."""
        self._owner = self._program

    def reset(self) -> None:
        """In a forked child, where the thread that held it is gone."""
        self._lock = threading.RLock()

    def acquire(self) -> bool:
        self._lock.acquire()
        wanted = _current.get(self._program)
        if wanted is not self._owner:
            former = self._owner
            self._owner = wanted  # first, since the calls below take this lock again
            if not former.has_ended:
                former.numpy_state = _NUMPY.get_state(legacy=False)
            if wanted.numpy_state is None:
                _seed_numpy(wanted.key >> 32)
            else:
                _NUMPY.set_state(wanted.numpy_state)
        return True

    def release(self, *_: object) -> None:
        self._lock.release()

    __enter__ = acquire
    __exit__ = release


_NUMPY: Any = np.random.mtrand._rand
_numpy_lock = _SwappingLock()
os.register_at_fork(after_in_child=_numpy_lock.reset)


@functools.cache
def _following_calls(kind: Any) -> Any:
    """A subclass of a bit generator that has the swapping lock. Older NumPy seeds and saves without any lock."""

    def get_state(self: Any) -> Any:
        with _numpy_lock:
            return kind.state.__get__(self)

    def set_state(self: Any, state: Any) -> None:
        with _numpy_lock:
            kind.state.__set__(self, state)

    def seed(self: Any, value: Any) -> None:
        with _numpy_lock:
            kind._legacy_seeding(self, value)

    def reduce(self: Any) -> Any:
        """A copy is an ordinary bit generator."""
        plain = kind(0)
        plain.state = self.state
        return plain.__reduce__()

    members = {"lock": _numpy_lock, "state": property(get_state, set_state), "_legacy_seeding": seed}
    # A saved state holds the name of the class.
    return type(kind.__name__, (kind,), {**members, "__reduce__": reduce, "follows_calls": True})
