"""python -m dataservice.coordination"""

import argparse
import asyncio
import contextlib
import signal
import time

from dataservice import last_error, serving
from dataservice.coordination.server import CoordinationService
from dataservice.rpc.health import Health
from dataservice.rpc.servers import async_server

_COLLECT_SECONDS = 0.5
_STOP_SECONDS = 0.3


def _parse() -> argparse.Namespace:
    return serving.parser(
        "coordination",
        "Runs the coordination service without a dispatcher. Tasks join it with "
        '`dataservice.coordination.Agent("HOST:PORT", group, task=..., num_tasks=...)`.',
        port=5051,
        exposure="read, change and fail any group",
    ).parse_args()


async def _serve(options: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    stopped = asyncio.Event()
    shell = serving.Shell("coordination", options, lambda: loop.call_soon_threadsafe(stopped.set))
    loop.add_signal_handler(signal.SIGTERM, stopped.set)  # wakes the loop, whichever thread the signal lands in
    service = CoordinationService()
    server = async_server(shell.auth, Health(["Coordination"], stopped.is_set))
    server.add_generic_rpc_handlers(service.handlers)
    address = shell.bind(server)
    await server.start()
    shell.watch_parent_pipe()
    shell.announce(address)
    while not stopped.is_set():
        started = time.monotonic()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stopped.wait(), _COLLECT_SECONDS)
        # After a pause of our own, heartbeats are still waiting to be read.
        if time.monotonic() - started < 2 * _COLLECT_SECONDS:
            service.collect()
    service.stop()
    await server.stop(_STOP_SECONDS)


if __name__ == "__main__":
    last_error.run(lambda: asyncio.run(_serve(_parse())))
