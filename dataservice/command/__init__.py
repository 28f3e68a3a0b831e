"""The `dataservice` command. It imports only the subcommand that runs."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
import traceback

import dataservice
from dataservice.command.terminal import TameFormatter, tame_lines
from dataservice.errors import DataServiceError

_COMMANDS = {
    "dispatcher": ("dispatcher.__main__:main", "run a dispatcher, with its live page"),
    "worker": ("worker.__main__:main", "run a worker"),
    "status": ("command.status:main", "show a service's jobs, workers and GPUs"),
    "cancel": ("command.admin:cancel", "end a job"),
    "drain": ("command.admin:drain", "have a worker hand over its work and end"),
    "shutdown": ("command.admin:shutdown", "end a service's jobs, workers and dispatcher"),
    "profile": ("command.profile:main", "read a dataset for a while, and show where the time goes"),
    "inspect": ("command.inspect:main", "name the records of one step of a run, from its checkpoint"),
    "snapshot": ("command.snapshot:main", "fill a dataset's snapshots on workers"),
    "index": ("command.index:main", "index files on workers, for all machines"),
    "cache": ("command.cache:main", "show or empty this machine's cache of data"),
    "doctor": ("command.doctor:main", "print what a bug report needs, and what makes this machine slow"),
}
_TRACEBACK_VARIABLE = "DATASERVICE_TRACEBACK"
_SIGNALLED = 128


def _parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  {name:12}{summary}" for name, (_, summary) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        "dataservice",
        usage="%(prog)s [--version] COMMAND [ARGUMENTS]",
        description=f"Runs input pipelines on a pool of CPU workers.\n\ncommands:\n{listed}",
        epilog="`dataservice COMMAND --help` says more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {dataservice.__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def _describe(error: BaseException) -> str:
    if os.environ.get(_TRACEBACK_VARIABLE) == "1":
        return "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, DataServiceError):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    return "".join(traceback.format_exception_only(error)) + f"Set {_TRACEBACK_VARIABLE}=1 to see where."


def main() -> int:
    """Returns the exit status. A subcommand finds its own arguments in `sys.argv`."""
    name = _parser().parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    module, function = _COMMANDS[name][0].split(":")
    if module.startswith("command."):  # a server sets up its own
        logging.getLogger("dataservice").addHandler(handler := logging.StreamHandler())
        logging.getLogger("dataservice").propagate = False
        handler.setFormatter(TameFormatter(f"dataservice {name}: %(message)s"))
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        getattr(importlib.import_module(f"dataservice.{module}"), function)()
        print(end="", flush=True)
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except Exception as error:
        if isinstance(error, BrokenPipeError) and error.__cause__ is None:  # else it is a worker's user code's
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush again, and complain
            return _SIGNALLED + signal.SIGPIPE
        print(f"dataservice {name}: {tame_lines(_describe(error))}", file=sys.stderr)
        return 1
    return 0
