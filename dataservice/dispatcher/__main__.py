"""python -m dataservice.dispatcher"""

import argparse
import asyncio
import signal
import sys
from pathlib import Path

from dataservice import serving
from dataservice.cluster.local import REFUSAL
from dataservice.dispatcher.blob_store import MAX_BYTES
from dataservice.dispatcher.core import CLIENT_TIMEOUT, WORKER_TIMEOUT
from dataservice.dispatcher.server import DispatcherServer
from dataservice.dispatcher.work_dir import WorkDir
from dataservice.errors import DataServiceError
from dataservice.wire.messages import valid_text

_LAST_CALLS_SECONDS = 0.2


def _directory(text: str) -> Path:
    if not text:  # such as an unset shell variable
        raise argparse.ArgumentTypeError("the name of the directory is empty")
    return Path(text).absolute()


def _parse() -> argparse.Namespace:
    parser = serving.parser(
        "dispatcher",
        "Runs a dispatcher, which keeps a cluster's datasets and jobs and shares their splits among workers. "
        "Start workers with `python -m dataservice.worker --dispatcher HOST:PORT`, and read with "
        '`dataset.distribute("HOST:PORT")`.',
        port=5050,
    )
    parser.add_argument(
        "--work-dir",
        type=_directory,
        metavar="DIR",
        help="keep datasets, jobs and workers in this directory, and restart from it (default: keep them in memory)",
    )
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
    return parser.parse_args()


async def _serve(options: argparse.Namespace) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    shell = serving.Shell("dispatcher", options, lambda: loop.call_soon_threadsafe(stopped.set))
    loop.add_signal_handler(signal.SIGTERM, stopped.set)  # wakes the loop, whichever thread the signal lands in
    try:
        work_dir = None if options.work_dir is None else WorkDir(options.work_dir)
    except DataServiceError as error:
        if options.lifeline is None:
            sys.exit(f"dataservice dispatcher: {error}")
        shell.announce(REFUSAL + valid_text(str(error)))
        sys.exit(1)
    server = DispatcherServer(
        shell.gate, options.worker_timeout, options.client_timeout, options.max_blob_bytes, work_dir
    )
    if options.forget_workers:
        server.forget_workers()
    address = shell.bind(server.grpc)
    await server.grpc.start()
    running = asyncio.create_task(server.run())
    asked = asyncio.create_task(server.shut_down.wait())
    for task in (running, asked):
        task.add_done_callback(lambda _: stopped.set())
    shell.watch_lifeline()
    shell.announce(address)
    await stopped.wait()
    asked.cancel()
    await server.stop()
    await running
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:  # gRPC prints a traceback for each that is cancelled
        await asyncio.wait(calls, timeout=_LAST_CALLS_SECONDS)


if __name__ == "__main__":
    asyncio.run(_serve(_parse()))
