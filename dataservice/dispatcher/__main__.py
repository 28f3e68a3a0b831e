"""python -m dataservice.dispatcher"""

import argparse
import asyncio
import signal

from dataservice import serving
from dataservice.dispatcher.core import CLIENT_TIMEOUT, WORKER_TIMEOUT
from dataservice.dispatcher.server import DispatcherServer


def _parse() -> argparse.Namespace:
    parser = serving.parser(
        "dispatcher",
        "Runs a dispatcher, which keeps a cluster's datasets and jobs and shares their splits among workers. "
        "Start workers with `python -m dataservice.worker --dispatcher HOST:PORT`, and read with "
        '`dataset.distribute("HOST:PORT")`.',
        port=5050,
    )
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
    return parser.parse_args()


async def _serve(options: argparse.Namespace) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    shell = serving.Shell("dispatcher", options, lambda: loop.call_soon_threadsafe(stopped.set))
    loop.add_signal_handler(signal.SIGTERM, stopped.set)  # wakes the loop, whichever thread the signal lands in
    server = DispatcherServer(options.worker_timeout, options.client_timeout)
    address = shell.bind(server.grpc)
    await server.grpc.start()
    collector = asyncio.create_task(server.collect_forever())
    collector.add_done_callback(lambda _: stopped.set())
    shell.watch_lifeline()
    shell.announce(address)
    await stopped.wait()
    await server.stop()
    if collector.done():
        collector.result()


if __name__ == "__main__":
    asyncio.run(_serve(_parse()))
