"""Seeds, for each split, the random generators that user code holds, such as `self.rng` or a module's `rng`.

Each executor has a copy of such a generator. Left alone, the copies would repeat one another's draws, and each epoch's.
So a generator is seeded from the split and from its *first state*: the state that it had before the pipeline first ran.
Generators with equal first states stay equal, as paired augmentations need.

A generator that appears later is made by `setup`, by `worker_init_fn` or by the first call. Its state may depend on the
executor, so it is given a first state that depends only on its path.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dataservice._native.keys import derive
from dataservice.dataset.plan.code_walk import CodeWalk
from dataservice.dataset.primitives import generators, seeding
from dataservice.dataset.primitives.addresses import Address
from dataservice.errors import ResourceExhausted

MAX_GENERATORS = 10_000


def _key_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8], "little")


class _Held(NamedTuple):
    generator: Any
    path: str
    first_state: Any
    key: int

    @classmethod
    def of(cls, generator: Any, path: str) -> "_Held":
        state = generators.state_of(generator)
        return cls(generator, path, state, _key_of(generators.as_json(state)))


class HeldGenerators:
    """Those of one stage. `code` has the code of its steps, each under a name that is the same in every process."""

    def __init__(self, code: Mapping[str, Any]) -> None:
        self._code = code
        self._held: dict[int, _Held] | None = None

    def __bool__(self) -> bool:
        return bool(self._held)

    def find(self) -> dict[int, _Held]:
        """Call it before any user code runs. Only the first call looks."""
        if self._held is None:
            self._held = {id(one): _Held.of(one, path) for path, one in _generators_in(self._code).items()}
        return self._held

    def first_states(self) -> dict[str, tuple[str, Any]]:
        return {held.path: (type(held.generator).__name__, held.first_state) for held in self.find().values()}

    def restore_first_states(self, states: Mapping[str, tuple[str, Any]]) -> None:
        """After unpickling. An import or a `__setstate__` may have made a generator anew, from the clock."""
        for path, generator in _generators_in(self._code).items() if states else ():
            kind, state = states.get(path, ("", None))
            if kind == type(generator).__name__:
                with contextlib.suppress(ValueError):  # it has another bit generator
                    generators.set_state(generator, state)

    def add_late(self, made_by_setup: Mapping[str, Any]) -> bool:
        """Call it after the first element. Returns whether it found any, so that the element must be made again."""
        held = self.find()
        first_paths: dict[str, str] = {}
        for path, generator in _generators_in({**self._code, **made_by_setup}).items():
            if id(generator) not in held:
                state = generators.as_json(generators.state_of(generator))
                generators.seed(generator, _key_of(first_paths.setdefault(state, path)))
                held[id(generator)] = _Held.of(generator, path)
        return bool(first_paths)

    @contextlib.contextmanager
    def entered(self, address: Address) -> Iterator[None]:
        """Meanwhile, seeding a split seeds these generators too. They then get back the states that they had."""
        held = self.find()
        before = {number: generators.state_of(one.generator) for number, one in held.items()}
        try:
            with seeding.entered(address, self._seed):
                yield
        finally:
            for number, one in held.items():
                generators.set_state(one.generator, before.get(number, one.first_state))

    def _seed(self, split_key: int) -> None:
        for held in self.find().values():
            generators.seed(held.generator, derive(seeding.HELD, split_key, held.key))


def _generators_in(code: Mapping[str, Any]) -> dict[str, Any]:
    found = CodeWalk(code).generators if code else {}
    if len(found) > MAX_GENERATORS:
        raise ResourceExhausted(
            f"the dataset holds more than {MAX_GENERATORS:,} random generators, such as {next(iter(found))}, and each "
            "would be seeded for every split. Let the samples share one"
        )
    return found
