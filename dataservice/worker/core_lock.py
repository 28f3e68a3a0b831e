"""Lets many threads deliver events to the core, and has its commands carried out in order, outside the lock."""

import threading
from collections.abc import Callable

from dataservice import last_error
from dataservice.worker.core.commands import Command
from dataservice.worker.core.supervisor import Supervisor


class CoreLock:
    """`with core_lock as supervisor:` gives one thread the core. The block must not do any I/O.

    After the block, that thread carries out the queued commands. If another thread is doing so already, it leaves them
    to that thread. So a slow command delays only the thread that carries it out, and the commands behind it.
    """

    def __init__(self, supervisor: Supervisor, carry_out: Callable[[Command], None]) -> None:
        self._supervisor = supervisor
        self._carry_out = carry_out
        self._state_lock = threading.Lock()
        self._command_lock = threading.Lock()

    def __enter__(self) -> Supervisor:
        self._state_lock.acquire()
        return self._supervisor

    def __exit__(self, *_: object) -> None:
        self._state_lock.release()
        try:
            self.carry_out_commands()
        except Exception as error:  # the command may belong to any thread's event, so this thread cannot handle it
            last_error.fail(error)

    def carry_out_commands(self) -> None:
        commands = self._supervisor.commands
        while commands and self._command_lock.acquire(blocking=False):
            try:
                while commands:
                    self._carry_out(commands.popleft())
            finally:
                self._command_lock.release()
