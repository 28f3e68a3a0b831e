"""python -m dataservice.dispatcher"""

import argparse
import asyncio
import contextlib
import logging
import signal
import socket
import sys
from pathlib import Path

from dataservice import last_error, serving
from dataservice.cluster.local import REFUSAL
from dataservice.dispatcher.blob_store import MAX_BYTES
from dataservice.dispatcher.core import CLIENT_TIMEOUT, WORKER_TIMEOUT
from dataservice.dispatcher.server import DispatcherServer
from dataservice.dispatcher.work_dir import WorkDir
from dataservice.errors import DataServiceError
from dataservice.rpc.addresses import join_address
from dataservice.wire.text import valid_text

logger = logging.getLogger("dataservice.dispatcher")

_PORT = 5050
_PAGE_PORT = 5080
_LAST_CALLS_SECONDS = 0.2


def _directory(text: str) -> Path:
    if not text:  # such as an unset shell variable
        raise argparse.ArgumentTypeError("the name of the directory is empty")
    return Path(text).absolute()


def _parse(flags: list[str] | None) -> argparse.Namespace:
    parser = serving.parser(
        "dispatcher",
        "Runs a dispatcher, which keeps a cluster's datasets and jobs and shares their splits among workers. "
        "Start workers with `python -m dataservice.worker --dispatcher HOST:PORT`, and read with "
        '`dataset.distribute("HOST:PORT")`.',
        port=_PORT,
    )
    parser.add_argument(
        "--work-dir",
        type=_directory,
        metavar="DIR",
        help="keep datasets, jobs and workers in this directory, and restart from it (default: keep them in memory)",
    )
    page = parser.add_mutually_exclusive_group()
    page.add_argument(
        "--page-port",
        type=serving.whole_number(0, 65535),
        metavar="PORT",
        help=f"for the live page and /metrics, whose address is logged; 0 picks a free one "
        f"(default: {_PAGE_PORT} if that is free and --port is {_PORT}, or else 0)",
    )
    page.add_argument("--no-page", action="store_true", help="serve neither the page nor the metrics")
    # For a cluster whose workers always end with it.
    parser.add_argument("--forget-workers", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--worker-timeout",
        type=serving.seconds,
        default=WORKER_TIMEOUT,
        metavar="SECONDS",
        help="drop a worker that has been silent this long (default: %(default)g)",
    )
    parser.add_argument(
        "--client-timeout",
        type=serving.seconds,
        default=CLIENT_TIMEOUT,
        metavar="SECONDS",
        help="collect a job whose clients have been silent this long (default: %(default)g)",
    )
    parser.add_argument(
        "--max-blob-bytes",
        type=serving.whole_number(0, 1 << 60),
        default=MAX_BYTES,
        metavar="BYTES",
        help="for the arrays of all datasets, which it holds in memory (default: 3/4 of this machine's, %(default)s)",
    )
    return parser.parse_args(flags)


def _page_listener(shell: serving.Shell, options: argparse.Namespace) -> socket.socket:
    if options.page_port is None and options.port == _PORT:
        with contextlib.suppress(OSError):
            return shell.try_listen(_PAGE_PORT)
    return shell.listen(options.page_port or 0)


async def _show_page(shell: serving.Shell, listener: socket.socket, server: DispatcherServer) -> None:
    from dataservice.dispatcher.monitor import Monitor  # a LocalCluster has no page, and starts sooner without this

    place = join_address(shell.advertised, listener.getsockname()[1])
    logger.info("the live page is at %s://%s/", "https" if shell.uses_tls else "http", place)
    try:
        await Monitor(shell.auth, server.overview, listener, shell.uses_tls).run()
    except Exception:  # the jobs matter more
        logger.exception("the live page has stopped")


async def _serve(options: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    stopped = asyncio.Event()
    shell = serving.Shell("dispatcher", options, lambda: loop.call_soon_threadsafe(stopped.set))
    if shell.has_signals:
        loop.add_signal_handler(signal.SIGTERM, stopped.set)  # wakes the loop, whichever thread the signal lands in
    try:
        work_dir = None if options.work_dir is None else WorkDir(options.work_dir)
    except DataServiceError as error:
        if options.parent_pipe is None:
            sys.exit(f"dataservice dispatcher: {error}")
        shell.announce(REFUSAL + valid_text(str(error)))
        sys.exit(1)
    server = DispatcherServer(
        shell.auth, options.worker_timeout, options.client_timeout, options.max_blob_bytes, work_dir
    )
    if options.forget_workers:
        server.forget_workers()
    address = shell.bind(server.grpc)
    has_page = options.parent_pipe is None and not options.no_page
    page = [asyncio.create_task(_show_page(shell, _page_listener(shell, options), server))] if has_page else []
    await server.grpc.start()
    running = asyncio.create_task(server.run())
    asked = asyncio.create_task(server.wind_down_when_asked())
    for task in (running, asked):
        task.add_done_callback(lambda _: stopped.set())
    shell.watch_parent_pipe()
    shell.announce(address)
    await stopped.wait()
    for task in (asked, *page):
        task.cancel()
    await server.stop()
    await running
    with contextlib.suppress(asyncio.CancelledError):
        await asked  # raises if that is how it ended
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:  # gRPC prints a traceback for each that is cancelled
        await asyncio.wait(calls, timeout=_LAST_CALLS_SECONDS)


def main(flags: list[str] | None = None) -> None:
    asyncio.run(_serve(_parse(flags)))


if __name__ == "__main__":
    last_error.run(main)
