"""Turns a fork of the starter into a new Python, on macOS.

The system's libraries there may abort in a process that has been forked and has not called exec. That is why
`multiprocessing` and PyTorch spawn their processes on macOS. The process keeps its id, so the starter still kills and
reaps it.
"""

import os
import sys
from typing import NoReturn

from dataservice.executor import fork_server, orphans
from dataservice.rpc import tokens
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE

_MARK = "--forked"
_STARTER_ARGUMENTS = 2


def become(request: fork_server.Request) -> NoReturn:
    """Runs the starter's command again, with the request in place of its arguments."""
    for descriptor in request.descriptors:
        os.set_inheritable(descriptor, True)
    command = [sys.executable, *sys.orig_argv[1:-_STARTER_ARGUMENTS]]
    arguments = [_MARK, str(os.getppid()), request.role, *map(str, request.descriptors)]
    token = {} if tokens.handed is None else {HANDED_TOKEN_VARIABLE: tokens.handed.reveal()}
    os.execve(sys.executable, command + arguments, {**os.environ, **token})


def handed_request() -> fork_server.Request | None:
    """In the new Python. None in a starter."""
    if sys.argv[1] != _MARK:
        return None
    parent, role, *numbers = sys.argv[2:]
    del sys.argv[1:]
    orphans.die_with(int(parent))
    descriptors = list(map(int, numbers))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return fork_server.Request(role, descriptors)
