"""python -m dataservice.worker"""

import argparse
import contextlib
import logging
import queue
import sys
import time

from dataservice import executor_count, last_error, serving
from dataservice.errors import DataServiceError
from dataservice.rpc import tokens
from dataservice.rpc.addresses import join_address, split_address, uses_tls
from dataservice.worker import starters

_CACHE_BYTES = 1 << 30


def _names_resolver(text: str) -> bool:
    return ("://" in text or ":" not in text) and not uses_tls(text) and not text.startswith("grpc://")


def _dispatcher(text: str) -> str:
    if not _names_resolver(text):
        return serving.address(text)
    from dataservice.cluster.resolve import resolver_named  # it would slow down every embedded start

    try:
        resolver_named(text)
    except DataServiceError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _resolve(text: str, stopped: "queue.SimpleQueue[None]") -> str:
    if not _names_resolver(text):
        return text
    from dataservice.cluster.resolve import resolve_dispatcher

    return resolve_dispatcher(text, lambda seconds: _is_told(stopped, seconds) and sys.exit())


def _parse(flags: list[str] | None) -> argparse.Namespace:
    parser = serving.parser(
        "worker",
        "Runs a worker, which computes the splits of a dispatcher's jobs in a pool of executor processes and "
        "serves them to training programs. It may start before its dispatcher, and join in mid-epoch.",
        port=0,
    )
    parser.add_argument(
        "--dispatcher",
        type=_dispatcher,
        default="127.0.0.1:5050",
        metavar="HOST:PORT",
        help="the dispatcher to work for, or a resolver that finds it: slurm[://PORT], torchrun[://PORT], tf-config, "
        "ray[://NAME] or kubernetes[://SELECTOR] (default: %(default)s)",
    )
    parser.add_argument(
        "--executors",
        type=serving.whole_number(1, 4096),
        default=executor_count.for_machine(ranks=0),
        metavar="N",
        help="how many processes run user code at once (default: as its cores and its memory limit allow, %(default)s)",
    )
    parser.add_argument(
        "--gpus",
        metavar="LIST",
        help="the indices or UUIDs of the GPUs that it may grant to map(gpus=...), such as 2,3; '' for none "
        "(default: all that CUDA_VISIBLE_DEVICES allows)",
    )
    parser.add_argument(
        "--data-port",
        type=serving.whole_number(0, 65535),
        default=0,
        metavar="PORT",
        help="for elements over raw TCP; 0 picks a free one (default: %(default)s)",
    )
    parser.add_argument(
        "--cache-bytes",
        type=serving.whole_number(0, 1 << 50),
        default=_CACHE_BYTES,
        metavar="BYTES",
        help="for batches that one trainer or rank has read, and another has yet to (default: %(default)s)",
    )
    parser.add_argument(
        "--drain-timeout",
        type=serving.seconds,
        default=20.0,
        metavar="SECONDS",
        help="on SIGTERM, the longest wait for readers to use up what only this worker has (default: %(default)g)",
    )
    parser.add_argument("--forked-programs", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args(flags)


def _is_told(stopped: "queue.SimpleQueue[None]", seconds: float) -> bool:
    with contextlib.suppress(queue.Empty):
        stopped.get(timeout=seconds)
        return True
    return False


def first_starter(flags: list[str]) -> starters.Starter | None:
    """For a worker that a program has started and waits for. The starter's imports then overlap with the server's.

    With `--forked-programs`, the loaders bring their own templates.
    """
    return None if tokens.handed is None or "--forked-programs" in flags else starters.start_early(tokens.handed)


def main(flags: list[str] | None = None, starter: starters.Starter | None = None) -> None:
    options = _parse(flags)
    starter = starter or first_starter(sys.argv if flags is None else flags)
    from dataservice.worker.server import WorkerServer

    stopped: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
    shell = serving.Shell("worker", options, lambda: stopped.put(None))
    if uses_tls(options.dispatcher) and not shell.uses_tls:
        sys.exit("dataservice worker: its dispatcher uses TLS, so it needs --tls-cert and --tls-key too")
    if shell.uses_tls and options.data_port:
        sys.exit("dataservice worker: with TLS, elements go through --port. Leave out --data-port")
    try:
        dispatcher = _resolve(options.dispatcher, stopped)
        if tokens.handed is None:
            starter = starters.start_early(shell.auth.token)
        server = WorkerServer(shell, options.data_port, options.executors, options.cache_bytes, options.gpus, starter)
    except DataServiceError as error:
        sys.exit(f"dataservice worker: {error}")
    if options.parent_pipe is None:
        shell.warn_if_out_of_reach(dispatcher)
        server.look_for_gpus()
    else:
        dispatcher = shell.read_parent_pipe()
    server.start(join_address(*split_address(dispatcher), shell.uses_tls), lambda: shell.announce(server.address))
    shell.watch_parent_pipe()
    # A signal that lands in another thread is handled only when this one wakes.
    while not (server.refusal or server.told_to_leave or _is_told(stopped, 0.25)):
        pass
    deadline = time.monotonic() + options.drain_timeout
    orderly = shell.terminated or server.told_to_leave
    if orderly:
        logging.getLogger("dataservice.worker").info("draining, on %s", "SIGTERM" if shell.terminated else "request")
    while orderly and not server.drain() and time.monotonic() < deadline and not _is_told(stopped, 0.02):
        pass
    server.stop()
    if server.refusal is not None:
        sys.exit(f"dataservice worker: {server.refusal}")


if __name__ == "__main__":
    last_error.run(main)
