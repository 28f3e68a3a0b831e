"""dataservice status"""

import json
import shutil
import time
from typing import Any

from dataservice.client.stats import counted
from dataservice.command import service
from dataservice.command.terminal import data_rate, is_terminal, percent, rate, table, tame
from dataservice.dispatcher.activity import Activity
from dataservice.errors import DeadlineExceeded, Unavailable

_WATCH_SECONDS = 1.0
_JOB_HEADS = "JOB", "NAME", ">EPOCH", ">POSITION", ">ELEMENTS/S", ">DATA", ">WAITING", ">CLIENTS", "PIPELINE"
# The cursor goes home, and long lines are cut instead of wrapped.
_BEGIN_SCREEN = "\x1b[H\x1b[?7l"
_END_LINE = "\x1b[K\n"
_END_SCREEN = "\x1b[J\x1b[?7h"


def _job_row(job: dict[str, Any]) -> list[object]:
    position = f"{job['position']:,}" + (f"/{job['length']:,}" if job["length"] else "")
    speed = rate(job["elements_per_second"]), data_rate(job["bytes_per_second"]), percent(job["wait_share"])
    return [job["id"], job["name"] or "-", job["epoch"], position, *speed, job["clients"], job["pipeline"]]


def _worker_table(workers: list[dict[str, Any]], watching: bool) -> list[str]:
    """One look cannot tell how busy they are."""

    def row(worker: dict[str, Any]) -> list[object]:
        gpus = f"{sum(gpu['granted'] for gpu in worker['gpus'])} of {len(worker['gpus'])} granted"
        state = "draining" if worker["draining"] else "serving"
        busy = [percent(worker["busy_share"])] * watching
        return [worker["address"], state, worker["executors"], *busy, worker["tasks"], gpus if worker["gpus"] else "-"]

    return table(["WORKER", "STATE", ">EXECUTORS", *[">BUSY"] * watching, ">JOBS", "GPUS"], map(row, workers))


def _lines(address: str, activity: Activity, watching: bool) -> list[str]:
    counts = (counted(activity.summary[f"{noun}s"], noun) for noun in ("job", "worker", "executor"))
    lines = [f"{address}: {', '.join(counts)}"]
    if activity.jobs:
        lines += ["", *table(_JOB_HEADS, map(_job_row, activity.jobs))]
    if activity.workers:
        lines += ["", *_worker_table(activity.workers, watching)]
    return lines


def _json(address: str, activity: Activity, indent: int | None) -> str:
    status = {"address": address, "summary": activity.summary, "jobs": activity.jobs, "workers": activity.workers}
    return json.dumps(status, indent=indent)


def _redraw(lines: list[str]) -> None:
    room = max(2, shutil.get_terminal_size().lines - 1)
    if len(lines) > room:
        lines = [*lines[: room - 1], f"and {len(lines) - room + 1} more lines"]
    print(_BEGIN_SCREEN + "".join(line + _END_LINE for line in lines), end=_END_SCREEN, flush=True)


def _watch(dispatcher: service.Service, activity: Activity, as_json: bool) -> None:
    """Outlasts a restart of the dispatcher."""
    trouble = None
    while True:
        if as_json:
            print(json.dumps({"error": trouble}) if trouble else _json(dispatcher.address, activity, None), flush=True)
        else:
            lines = [f"{tame(trouble)}. Still trying"] if trouble else _lines(dispatcher.address, activity, True)
            if is_terminal():
                _redraw(lines)
            else:
                print(*lines, "", sep="\n", flush=True)
        time.sleep(_WATCH_SECONDS)
        try:
            activity.observe(dispatcher.overview(), time.monotonic())
            trouble = None
        except (Unavailable, DeadlineExceeded) as error:
            trouble = str(error)


def main() -> None:
    parser = service.parser(
        "status",
        "Shows a service's jobs, workers and GPUs. Rates and waits are averages over each job's life. With --watch "
        "they are those of the last seconds, and it also shows how busy each worker is.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    parser.add_argument("--watch", action="store_true", help="show it again every second, until Ctrl-C")
    options = service.parse(parser)
    activity = Activity()
    with service.Service(options) as dispatcher:
        activity.observe(dispatcher.overview(), time.monotonic())
        if options.watch:
            _watch(dispatcher, activity, options.json)
        elif options.json:
            print(_json(dispatcher.address, activity, 2))
        else:
            print(*_lines(dispatcher.address, activity, False), sep="\n")
