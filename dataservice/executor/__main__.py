"""The starter: python -m dataservice.executor LISTENER LIFELINE"""

import contextlib
import gc
import importlib
import socket
import sys

from dataservice import last_error, linux
from dataservice._native.link import Link
from dataservice._protos.executor_pb2 import Command
from dataservice.errors import Unavailable
from dataservice.executor import fork_server, new_interpreter, pickled_template
from dataservice.executor.serve import serve_as_executor
from dataservice.rpc import sealing
from dataservice.wire import environment


def _import_libraries(load: Command.Load) -> None:
    """Every template that this starter forks then has them at once. A failure is left for the template to meet."""
    if not load.dataset.environment.libraries:
        return
    with contextlib.suppress(Exception):
        sealing.unseal_secrets(load.secrets)
        environment.use_variables(load.dataset, load.secrets)
        environment.enter(load.dataset.environment)
        for name in load.dataset.environment.libraries:
            importlib.import_module(name)


def main() -> None:
    linux.keep_freed_memory()
    if (handed_request := new_interpreter.handed_request()) is not None:
        serve_as_executor(handed_request, None)
    lifeline = socket.socket(fileno=int(sys.argv.pop()))
    listener = socket.socket(fileno=int(sys.argv.pop()))
    for inherited in (lifeline, listener):
        inherited.set_inheritable(False)
    try:
        load = Command.FromString(Link(lifeline.dup()).receive()[0]).load
    except Unavailable:  # the worker has ended without a task for it
        return
    if linux.IS_LINUX:
        _import_libraries(load)
    del load
    gc.freeze()
    request = fork_server.serve(listener, lifeline.detach())
    if not linux.IS_LINUX:
        new_interpreter.become(request)
    if request.role == pickled_template.TEMPLATE:
        pickled_template.run(request)
    serve_as_executor(request, None)


if __name__ == "__main__":
    last_error.run(main)
