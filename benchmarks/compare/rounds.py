"""Runs the rounds, and gathers their outcomes into one record that can be saved as JSON."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.plan import Plan
from benchmarks.compare.results import Results
from benchmarks.compare.sandbox import run_trial
from benchmarks.compare.workloads import CORES, WORKLOADS, Samples, Unavailable, Workload

_DISTRIBUTIONS = [
    "numpy",
    "pillow",
    "tokenizers",
    "torch",
    "grain",
    "spdl",
    "ray",
    "tensorflow",
    "tensorflow-cpu",
    "datasets",
]


def _versions() -> dict[str, str]:
    import dataservice

    versions = {"Python": platform.python_version(), "dataservice": dataservice.__version__}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.setdefault(name, importlib.metadata.version(name))
    return versions


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{CORES} cores of {model[1] if model else platform.machine()}"


def _prepare(work: Workload, tokenizer: str) -> str | None:
    """Why the workload cannot run, if so."""
    try:
        work.prepare(tokenizer)
    except (Unavailable, ImportError, OSError) as error:
        return str(error)
    return None


def _step_seconds(name: str, work: Workload, plan: Plan) -> float | None:
    """The step at which an accelerator asks for `plan.load` times what the limit delivers."""
    if not (plan.load and work.feeds_accelerator and isinstance(work, Samples) and work.batch_size):
        return None
    outcome = run_trial(name, "limit", work.folder, plan.seconds, None)
    return work.batch_size / (plan.load * outcome["rate"]) if "rate" in outcome else None


def _not_installed(loader: str) -> str | None:
    absent = [package for package in ENTRANTS[loader].packages if not importlib.util.find_spec(package)]
    return f"{absent[0]} is not installed" if absent else None


def compare(plan: Plan) -> Iterator[dict[str, Any]]:
    """Yields the record after each run, so that an interrupted comparison keeps what it has."""
    runs: list[dict[str, Any]] = []
    steps: dict[str, float | None] = {}
    record = {"machine": _machine(), "versions": _versions(), "load": plan.load, "step_seconds": steps, "runs": runs}
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(plan.entrants, plan.workloads):
            work = WORKLOADS[name](folder)
            obstacle = _prepare(work, plan.tokenizer)
            steps[name] = None if obstacle else _step_seconds(name, work, plan)
            for number in range(plan.rounds):
                entrants = plan.repeated(name, Results(record)) if number else plan.entrants(name)
                for loader in random.sample(entrants, len(entrants)):
                    began = time.perf_counter()
                    outcome: dict[str, Any] = {"missing": obstacle or _not_installed(loader)}
                    if not outcome["missing"]:
                        outcome = run_trial(name, loader, folder, plan.seconds, steps[name])
                    took = time.perf_counter() - began
                    runs.append({"workload": name, "loader": loader, "round": number, "took": took, **outcome})
                    news = outcome.get("missing") or outcome.get("failed") or f"{outcome['rate']:,.0f} {work.unit}/s"
                    print(f"{name}, round {number + 1}, {loader}: {news} ({took:.1f} s)", file=sys.stderr, flush=True)
                    yield record
