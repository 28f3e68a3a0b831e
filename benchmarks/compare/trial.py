"""The program of one run: it measures one loader on one workload, and writes what it found to a file."""

import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.meter import Meter
from benchmarks.compare.workloads import WORKLOADS, Text
from benchmarks.process_tree import pss_megabytes


def measure(workload: str, loader: str, folder: str, seconds: float, step_seconds: float | None) -> dict[str, Any]:
    work, entrant = WORKLOADS[workload](folder), ENTRANTS[loader]
    checked = entrant.text_has_epochs or not isinstance(work, Text)
    began = time.perf_counter()
    meter = Meter(work, entrant.start(work), checked)
    meter.read()
    figures: dict[str, Any] = {"first_batch": time.perf_counter() - began}
    meter.warm_up(seconds / 4, entrant.warm_up_epochs)
    figures["rate"] = meter.rate(seconds)
    if step_seconds:
        figures["idle"] = meter.idle_share(seconds, step_seconds)
    meter.check()
    figures["memory"] = pss_megabytes()
    return figures | {"checked": checked, "whole_epochs": meter.whole_epochs}


def main() -> None:
    try:
        outcome = measure(**json.loads(sys.argv[1]))
    except Exception as error:
        traceback.print_exc()
        outcome = {"failed": f"{type(error).__name__}: {error}"}
    Path(sys.argv[2]).write_text(json.dumps(outcome))
    sys.stderr.flush()
    os._exit(0)  # the sandbox ends the loader's processes, which some loaders would take seconds to do


if __name__ == "__main__":
    main()
