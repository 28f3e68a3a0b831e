"""Reduces a record's runs to one figure for each workload and loader."""

import statistics
from typing import Any

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.workloads import WORKLOADS


def combined(records: list[dict[str, Any]]) -> dict[str, Any]:
    """Each workload comes whole from the last record that has it, so no ratio is taken across records."""
    record = records[0]
    for later in records[1:]:
        for key in "machine", "versions", "load":
            if later[key] != record[key]:
                raise ValueError(f"the results differ in their {key}: {record[key]} and {later[key]}")
        kept = [run for run in record["runs"] if run["workload"] not in later["step_seconds"]]
        record = later | {"step_seconds": record["step_seconds"] | later["step_seconds"], "runs": kept + later["runs"]}
    return record


class Results:
    def __init__(self, record: dict[str, Any]) -> None:
        self.record = record
        self.runs: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for run in record["runs"]:
            self.runs.setdefault((run["workload"], run["loader"]), []).append(run)
        self.workloads = [name for name in WORKLOADS if self.loaders([name])]
        self.steps: dict[str, float] = {name: step for name in self.workloads if (step := record["step_seconds"][name])}
        """The simulated accelerator's step in seconds, for the workloads that fed one."""

    def loaders(self, workloads: list[str]) -> list[str]:
        """Those that were entered for any of them."""
        return [loader for loader in ENTRANTS if any((name, loader) in self.runs for name in workloads)]

    def trouble(self, workload: str, loader: str) -> tuple[str, str] | None:
        """Whether it `failed` or was `missing`, and why. One such run takes away the figures of all its rounds."""
        runs = self.runs.get((workload, loader), [])
        return next(((kind, run[kind]) for kind in ("failed", "missing") for run in runs if kind in run), None)

    def values(self, workload: str, loader: str, figure: str = "rate") -> list[float]:
        runs = [] if self.trouble(workload, loader) else self.runs.get((workload, loader), [])
        return [run[figure] for run in runs if figure in run]

    def median(self, workload: str, loader: str, figure: str = "rate") -> float | None:
        values = self.values(workload, loader, figure)
        return statistics.median(values) if values else None

    def peers(self, workload: str, figure: str = "rate") -> dict[str, float]:
        """The median of each peer that has one."""
        medians = {name: self.median(workload, name, figure) for name, one in ENTRANTS.items() if one.role == "peer"}
        return {name: median for name, median in medians.items() if median is not None}

    def best_peer(self, workload: str) -> str | None:
        rates = self.peers(workload)
        return max(rates, key=rates.__getitem__, default=None)

    def ratio(self, workload: str, other: str | None) -> float | None:
        """The rate of dataservice against another's."""
        ours, theirs = self.median(workload, "dataservice"), self.median(workload, other) if other else None
        return ours / theirs if ours and theirs else None
