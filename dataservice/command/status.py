"""dataservice status"""

import json
import shutil
import textwrap
import time
from collections.abc import Callable
from typing import Any

from dataservice.command import service
from dataservice.command.terminal import data_rate, is_terminal, percent, rate, table, tame
from dataservice.dispatcher.activity import Activity
from dataservice.errors import DeadlineExceeded, Unavailable
from dataservice.wire.text import counted

_WATCH_SECONDS = 1.0
_LISTED_JOBS = 5
_LISTED_EVENTS = 10
_LISTED_STUCK = 3
_TEXT_WIDTH = 118
_JOB_HEADS = "JOB", "NAME", ">EPOCH", ">POSITION", ">ELEMENTS/S", ">DATA", ">WAITING", ">CLIENTS", "PIPELINE"
_ENDED_HEADS = "ENDED JOB", "NAME", "OUTCOME", ">AGO", ">EPOCH", ">POSITION", ">WAITING", "PIPELINE"
# The cursor goes home, and long lines are cut instead of wrapped.
_BEGIN_SCREEN = "\x1b[H\x1b[?7l"
_END_LINE = "\x1b[K\n"
_END_SCREEN = "\x1b[J\x1b[?7h"


def _position(job: dict[str, Any]) -> str:
    return f"{job['position']:,}" + (f"/{job['length']:,}" if job["length"] else "")


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _indented(text: str | None) -> list[str]:
    """An error or a stack. None of its lines can pass for a row of a table."""
    return [f"  | {tame(line)}" for line in text.split("\n")] if text else []


def _with_notes(lines: list[str], notes: list[list[str]]) -> list[str]:
    """Puts each row's notes below it, in the lines of a table."""
    head, *rows = lines
    return [head, *(line for row, below in zip(rows, notes, strict=True) for line in (row, *below))]


def _job_table(jobs: list[dict[str, Any]]) -> list[str]:
    def row(job: dict[str, Any]) -> list[object]:
        speed = rate(job["elements_per_second"]), data_rate(job["bytes_per_second"]), percent(job["wait_share"])
        return [job["id"], job["name"] or "-", job["epoch"], _position(job), *speed, job["clients"], job["pipeline"]]

    def notes(job: dict[str, Any]) -> list[str]:
        sentences = [job["verdict"]]
        if job["steps"]:
            shares = ", ".join(f"{step['label']} {percent(step['share'])}" for step in job["steps"])
            sentences.append(f"The executors' time in the last {_duration(job['verdict_seconds'])}: {shares}")
        wrapped = [f"  {line}" for sentence in sentences for line in textwrap.wrap(tame(sentence), _TEXT_WIDTH)]
        return wrapped + _indented(job["error"])

    return _with_notes(table(_JOB_HEADS, map(row, jobs)), [notes(job) for job in jobs])


def _stuck_table(stuck: list[dict[str, Any]]) -> list[str]:
    def row(one: dict[str, Any]) -> list[object]:
        job = one["job_name"] or one["job_id"]
        return [job, one["place"], _duration(one["seconds"]), one["executors"], ", ".join(one["workers"])]

    lines = table(["STUCK JOB", "WHERE", ">FOR", ">EXECUTORS", "WORKERS"], map(row, stuck))
    return _with_notes(lines, [_indented(one["stack"]) for one in stuck])


def _ended_table(jobs: list[dict[str, Any]]) -> list[str]:
    def row(job: dict[str, Any]) -> list[object]:
        end = job["outcome"], _duration(job["age_seconds"]), job["epoch"], _position(job), percent(job["wait_share"])
        return [job["id"], job["name"] or "-", *end, job["pipeline"]]

    return _with_notes(table(_ENDED_HEADS, map(row, jobs)), [_indented(job["error"]) for job in jobs])


def _event_table(events: list[dict[str, Any]]) -> list[str]:
    lines = table([">AGO", "EVENT"], ([_duration(event["age_seconds"]), event["text"]] for event in events))
    stacks = [_indented(event["detail"]) if event["kind"] == "executor_crashed" else [] for event in events]
    return _with_notes(lines, stacks)


def _first_of(
    rows: list[dict[str, Any]], count: int, lay_out: Callable[[list[dict[str, Any]]], list[str]]
) -> list[str]:
    more = [f"and {len(rows) - count:,} more, which --json lists"] if len(rows) > count else []
    return ["", *lay_out(rows[:count]), *more] if rows else []


def _worker_table(workers: list[dict[str, Any]], watching: bool) -> list[str]:
    """One look cannot tell how busy they are."""

    def row(worker: dict[str, Any]) -> list[object]:
        gpus = f"{sum(gpu['granted'] for gpu in worker['gpus'])} of {len(worker['gpus'])} granted"
        state = "draining" if worker["draining"] else "serving"
        if worker["stuck_executors"]:
            state += f", {worker['stuck_executors']} stuck"
        busy = [percent(worker["busy_share"])] * watching
        return [worker["address"], state, worker["executors"], *busy, worker["tasks"], gpus if worker["gpus"] else "-"]

    return table(["WORKER", "STATE", ">EXECUTORS", *[">BUSY"] * watching, ">JOBS", "GPUS"], map(row, workers))


def _lines(address: str, activity: Activity, watching: bool) -> list[str]:
    counts = (counted(activity.summary[f"{noun}s"], noun) for noun in ("job", "worker", "executor"))
    lines = [f"{address}: {', '.join(counts)}"]
    if activity.jobs:
        span = "the last 6 s" if watching else "each job's life"
        lines += [f"Rates and waits are over {span}. An element is what a loop receives, usually a batch."]
        lines += ["", *_job_table(activity.jobs)]
    lines += _first_of(activity.stuck, _LISTED_STUCK, _stuck_table)
    if activity.workers:
        lines += ["", *_worker_table(activity.workers, watching)]
    lines += _first_of(activity.ended_jobs, _LISTED_JOBS, _ended_table)
    lines += _first_of(activity.events, _LISTED_EVENTS, _event_table)
    return lines


def _json(address: str, activity: Activity, indent: int | None) -> str:
    status = {
        "address": address,
        "summary": activity.summary,
        "jobs": activity.jobs,
        "workers": activity.workers,
        "stuck": activity.stuck,
        "ended_jobs": activity.ended_jobs,
        "events": activity.events,
    }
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
            activity.observe(dispatcher.overview(explained=True), time.monotonic())
            trouble = None
        except (Unavailable, DeadlineExceeded) as error:
            trouble = str(error)


def main() -> None:
    parser = service.parser(
        "status",
        "Shows a service's jobs and what limits each, its workers and GPUs, and what has happened lately. "
        "Rates and waits are averages over each job's life. With --watch "
        "they are those of the last seconds, and it also shows how busy each worker is.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    parser.add_argument("--watch", action="store_true", help="show it again every second, until Ctrl-C")
    options = service.parse(parser)
    activity = Activity()
    with service.Service(options) as dispatcher:
        activity.observe(dispatcher.overview(explained=True), time.monotonic())
        if options.watch:
            _watch(dispatcher, activity, options.json)
        elif options.json:
            print(_json(dispatcher.address, activity, 2))
        else:
            print(*_lines(dispatcher.address, activity, False), sep="\n")
