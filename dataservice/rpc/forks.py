"""Keeps a fork safe while calls are under way, as when one of PyTorch's DataLoaders starts beside a loader.

gRPC's own fork handlers hang or abort about one such fork in a thousand. Without them the fork is safe, but the
child cannot use gRPC if its parent has.
"""

import os
import sys

_SWITCH = "GRPC_ENABLE_FORK_SUPPORT"

if "grpc" not in sys.modules:  # else it has read the variable already
    os.environ.setdefault(_SWITCH, "0")

_has_handlers = os.environ.get(_SWITCH, "1").lower() in ("1", "true")
_user: int | None = None

INHERITED = (
    "this process was forked from one that had used gRPC, so it cannot reach any server. "
    'Start it with "spawn", or before the first loader'
)


def note_use() -> None:
    global _user
    _user = _user or os.getpid()


def may_call() -> bool:
    return _has_handlers or _user in (None, os.getpid())
