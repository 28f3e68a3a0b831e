"""dataservice profile"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from dataservice import serving
from dataservice.client.loader import Loader
from dataservice.command import service, target
from dataservice.command.terminal import data_rate, percent, rate, table, tame
from dataservice.errors import InvalidArgument
from dataservice.wire.text import counted

_LAST_REPORT_SECONDS = 10.0
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def _output_aside() -> Iterator[None]:
    """What user code prints is no part of the result, here or on the workers that start meanwhile."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def _read(loader: Loader, seconds: float, step_seconds: float) -> dict[str, Any]:
    """Through as many epochs as fit, with the clock starting at the first element. Ctrl-C ends it early."""
    began = None
    later = 0
    try:
        while began is None or time.monotonic() - began < seconds:
            for _ in loader:
                began, later = (time.monotonic(), 0) if began is None else (began, later + 1)
                if later and time.monotonic() - began >= seconds:
                    break
                if step_seconds:
                    time.sleep(step_seconds)
            if began is None:
                raise InvalidArgument("the dataset is empty")
    except KeyboardInterrupt:
        if began is None:
            raise
    elapsed = time.monotonic() - began
    stats = loader.stats()
    deadline = time.monotonic() + _LAST_REPORT_SECONDS
    while not stats["step_seconds"] and time.monotonic() < deadline:  # the workers report once a second
        time.sleep(_POLL_SECONDS)
        stats = loader.stats()
    return stats | {"elements_per_second": later / elapsed, "bytes_per_second": stats["bytes"] / elapsed}


def _lines(stats: dict[str, Any], simulated: bool) -> list[str]:
    steps = stats["step_seconds"]
    busy = sum(stats["step_seconds"].values())
    rows = [(percent(seconds / busy), f"{seconds:.2f}", name) for name, seconds in steps.items()]
    return [
        f"{rate(stats['elements_per_second'])} elements/s, {data_rate(stats['bytes_per_second'])}, on "
        f"{counted(stats['executors'], 'executor')}. The first element took {stats['startup_seconds']:.2f} s.",
        "",
        *([*table((">SHARE", ">SECONDS", "STEP"), rows), ""] if rows else []),
        tame(stats["verdict"]),
        *([] if simulated else ["This loop only reads. With --step-time, it tells how many workers a trainer needs."]),
    ]


def main() -> None:
    parser = target.parser(
        "profile",
        "Reads a dataset on workers for a while, and prints the rate, the time in each step, and what limits the "
        "speed. After batch(), an element is a batch.",
    )
    parser.add_argument(
        "--seconds", type=serving.seconds, default=10.0, help="how long to read, from the first element (default: 10)"
    )
    parser.add_argument(
        "--step-time", type=serving.seconds, metavar="SECONDS", help="pause this long after each, as a trainer would"
    )
    parser.add_argument("--json", action="store_true", help="print loader.stats() and the rates as JSON")
    options = service.parse(parser)
    with _output_aside():
        dataset = target.load(options.dataset)
        with dataset.distribute(options.dispatcher, executors=options.executors, timeout=options.timeout) as loader:
            stats = _read(loader, options.seconds, options.step_time or 0)
    print(json.dumps(stats, indent=2) if options.json else "\n".join(_lines(stats, bool(options.step_time))))
