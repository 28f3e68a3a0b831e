"""Runs a dispatcher and a worker in one process, for a small embedded cluster.

python -m dataservice.together dataservice.dispatcher FLAGS... dataservice.worker FLAGS...
"""

import os
import sys
import threading

from dataservice.dispatcher import __main__ as dispatcher
from dataservice.worker import __main__ as worker


def main() -> None:
    arguments = sys.argv[1:]
    middle = arguments.index("dataservice.worker")
    threading.Thread(target=_dispatch, args=(arguments[1:middle],), name="dispatcher", daemon=True).start()
    worker.main(arguments[middle + 1 :])
    sys.stderr.flush()
    os._exit(0)  # the dispatcher keeps nothing, and the interpreter's own exit would race with its threads


def _dispatch(flags: list[str]) -> None:
    """The program starts both again if this process ends, so it must not go on without its dispatcher."""
    try:
        dispatcher.main(flags)
    except SystemExit as refusal:
        print(refusal, file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
