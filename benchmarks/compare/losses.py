"""Lists every figure in which a peer does better than dataservice."""

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.results import Results
from benchmarks.compare.tables import table

FIGURES = {
    "rate": ("Rate", "{:,.0f}/s"),
    "idle": ("Idle accelerator", "{:.1%}"),
    "first_batch": ("First batch", "{:.2f} s"),
    "memory": ("Memory", "{:,.0f} MB"),
}


def losses(results: Results) -> str:
    rows = []
    for figure, (title, layout) in FIGURES.items():
        sign = -1 if figure == "rate" else 1  # so that less is better
        for workload in results.workloads:
            ours = results.median(workload, "dataservice", figure)
            if ours is None:
                continue
            peers = sorted(results.peers(workload, figure).items(), key=lambda peer: sign * peer[1])
            ahead = [f"{ENTRANTS[name].title} {layout.format(one)}" for name, one in peers if sign * one < sign * ours]
            if ahead:
                rows.append([f"{title} on {workload}", layout.format(ours), ", ".join(ahead)])
    return table([["Where dataservice loses", "dataservice", "Peers that do better"], *rows]) if rows else ""
