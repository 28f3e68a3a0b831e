"""Reads, restores and seeds a random generator of `random`, NumPy or torch."""

import json
import random
import sys
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

from dataservice._native.keys import derive, expand

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)


class KeySequence(ISpawnableSeedSequence):
    """Seeds a bit generator five times faster than NumPy's SeedSequence."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        words = expand(self._key, n_words)
        return words if dtype is np.uint64 else words.astype(dtype)

    def spawn(self, n_children: int) -> list["KeySequence"]:
        self._spawned += n_children
        return [KeySequence(derive(self._key, n)) for n in range(self._spawned - n_children, self._spawned)]


def _is_torchs(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ()))


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def is_generator(value: Any) -> bool:
    kind = type(value)
    return (issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom)) or _is_torchs(kind)


def is_global(generator: Any) -> bool:
    torch_default = getattr(sys.modules.get("torch"), "default_generator", None)
    return generator is random._inst or generator is np.random.mtrand._rand or generator is torch_default


def state_of(generator: Any) -> Any:
    """The modules `random` and `numpy.random` count as generators here."""
    if _is_torchs(type(generator)):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        return _bits_of(generator).state
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()


def as_json(state: Any) -> str:
    return json.dumps(state, default=np.ndarray.tolist)


def set_state(generator: Any, state: Any) -> None:
    """Also takes a state that has been through JSON."""
    if _is_torchs(type(generator)):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        _bits_of(generator).state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def seed(generator: Any, key: int) -> None:
    """`key` has 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.RandomState):
        bits: Any = generator._bit_generator
        if isinstance(bits, np.random.MT19937):
            generator.seed(key >> 32)
        else:
            generator.set_state(np.random.RandomState(type(bits)(KeySequence(key))).get_state(legacy=False))
    elif isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        bits = _bits_of(generator)
        bits.state = type(bits)(KeySequence(key)).state
    else:
        generator.manual_seed(key)
