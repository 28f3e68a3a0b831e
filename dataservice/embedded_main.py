"""Runs a dispatcher and a worker in one process, for a small embedded cluster.

python -m dataservice.embedded_main dataservice.dispatcher FLAGS... dataservice.worker FLAGS...
"""

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable

from dataservice import last_error
from dataservice.worker import __main__ as worker


def main() -> None:
    arguments = sys.argv[1:]
    middle = arguments.index("dataservice.worker")
    starter = worker.first_starter(arguments)
    gc.disable()  # imports make no garbage, and the program waits for them
    from dataservice.dispatcher import __main__ as dispatcher

    gc.enable()
    serve = functools.partial(_run, dispatcher.main, arguments[1:middle])
    threading.Thread(target=serve, name="dispatcher", daemon=True).start()
    _run(functools.partial(worker.main, starter=starter), arguments[middle + 1 :])
    os._exit(0)  # the dispatcher keeps nothing, and the interpreter's own exit would race with its threads


def _run(server: Callable[[list[str]], None], flags: list[str]) -> None:
    """The program starts both again if this process ends, so neither may go on after the other has failed."""
    try:
        last_error.run(functools.partial(server, flags))
    except SystemExit as refusal:
        if refusal.code:
            print(refusal.code, file=sys.stderr, flush=True)
        os._exit(1)
    except BaseException as error:
        last_error.fail(error)


if __name__ == "__main__":
    last_error.run(main)
