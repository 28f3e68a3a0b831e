"""Lets a rank announce a name or a number, and see what other ranks have announced. No call waits for another."""

import contextlib
import hashlib
import os
import sys
from typing import Any, Protocol

from dataservice import linux
from dataservice.integrations.world import World

_announced: dict[tuple[World, str], object] = {}
"""What this process has announced, each with whatever keeps the announcement alive."""


class Announcements(Protocol):
    reach_others: bool
    """Whether any other rank can see them."""

    def add(self, name: str) -> None: ...

    def is_shared(self, name: str) -> bool:
        """For a name that this rank has added."""


class ValueAnnouncements(Announcements, Protocol):
    def publish(self, name: str, value: int) -> None: ...

    def published(self, name: str) -> dict[int, int]:
        """By rank, for a name that this rank has published."""

    def claim(self, name: str, text: str) -> str | None:
        """Stores the text unless the name has one. Returns the name's text, or None if the store has failed."""

    def claimed(self, name: str) -> str | None:
        """Empty if the name has no text yet. None if the store has failed."""

    @property
    def host(self) -> str:
        """Where the ranks have met. Empty if that is not known."""


class _InTorchStore:
    """The store fails once the rank that holds it has gone. Nothing can be told then."""

    reach_others = True

    def __init__(self, world: World, store: Any) -> None:
        self._world = world
        self._store = store

    def _key(self, name: str) -> str:
        return f"dataservice/{self._world.run}/{name}"

    def _count(self, name: str, more: int) -> int:
        with contextlib.suppress(RuntimeError):
            return int(self._store.add(self._key(name), more))
        return 0

    def add(self, name: str) -> None:
        if _announced.get((self._world, name)) is not self._store:
            _announced[self._world, name] = self._store
            self._count(name, 1)

    def is_shared(self, name: str) -> bool:
        return self._count(name, 0) > 1

    def publish(self, name: str, value: int) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.append(self._key(name), f"{self._world.rank}:{value} ")

    def published(self, name: str) -> dict[int, int]:
        with contextlib.suppress(RuntimeError):
            entries = (entry.split(b":") for entry in self._store.get(self._key(name)).split())
            return {int(rank): int(value) for rank, value in entries}
        return {}

    def claim(self, name: str, text: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            return str(self._store.compare_set(self._key(name), "", text).decode())
        return None

    def claimed(self, name: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            return self._store.get(self._key(name)).decode() if self._store.check([self._key(name)]) else ""
        return None

    @property
    def host(self) -> str:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return str(getattr(store, "host", "") or os.environ.get("MASTER_ADDR", ""))


class _InJaxStore:
    reach_others = True

    def __init__(self, world: World, client: Any) -> None:
        self._world = world
        self._client = client

    def add(self, name: str) -> None:
        self.publish(name, 1)

    def is_shared(self, name: str) -> bool:
        return len(self.published(name)) > 1

    def publish(self, name: str, value: int) -> None:
        self._client.key_value_set(f"dataservice/{name}/{self._world.rank}", str(value), allow_overwrite=True)

    def published(self, name: str) -> dict[int, int]:
        entries = self._client.key_value_dir_get(f"dataservice/{name}/")
        return {int(key.rpartition("/")[2]): int(value) for key, value in entries}

    def claim(self, name: str, text: str) -> str | None:
        with contextlib.suppress(RuntimeError):  # the name has a text already
            self._client.key_value_set(f"dataservice/{name}/text", text)
        return self.claimed(name) or None

    def claimed(self, name: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            return "".join(text for _, text in self._client.key_value_dir_get(f"dataservice/{name}/"))
        return None

    @property
    def host(self) -> str:
        return self._world.run.rpartition(":")[0].strip("[]")


class _OnThisMachine:
    """For ranks without a process group. An announcement is a name on this machine, which ends with its process."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._others = [rank for rank in range(world.size) if rank != world.rank] if world.run else []
        self.reach_others = bool(self._others) and len(world.neighbours) > 1

    def _name_of(self, name: str, rank: int) -> str:
        digest = hashlib.sha256(f"{os.getuid()} {self._world.run} {name} {rank}".encode()).hexdigest()[:32]
        return f"dataservice-rank-{digest}"

    def add(self, name: str) -> None:
        if self._others and (self._world, name) not in _announced:
            _announced[self._world, name] = linux.hold_name(self._name_of(name, self._world.rank))

    def is_shared(self, name: str) -> bool:
        return any(linux.is_name_held(self._name_of(name, rank)) for rank in self._others)


def announcements_of(world: World) -> Announcements:
    return value_announcements_of(world) or _OnThisMachine(world)


def value_announcements_of(world: World) -> ValueAnnouncements | None:
    """None for ranks without a process group."""
    torch: Any = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return _InTorchStore(world, torch.distributed_c10d._get_default_store())
    jax: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if jax is not None and jax.client is not None:
        return _InJaxStore(world, jax.client)
    return None
