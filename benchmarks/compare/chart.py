"""Draws the results: a panel of bars for each workload, and for the accelerator's idle share."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.results import Results
from benchmarks.compare.workloads import WORKLOADS

COLUMNS = 2
INK, FAINT = "#1f2937", "#6b7280"
STYLE: Any = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "compare", "text.color": INK, "ytick.color": INK}


def _look(loader: str) -> dict[str, str]:
    if loader == "limit":
        return {"color": "white", "edgecolor": FAINT}
    if ENTRANTS[loader].role == "peer":
        return {"color": "#b4bac4"}
    return {"color": "#1d5fd1" if loader == "dataservice" else "#9dbdf2"}


def _panel(axes: Any, results: Results, workload: str, figure: str, heading: str, caption: str) -> None:
    # Ours first, and each group in the order of its speed.
    def rank(loader: str) -> tuple[int, float]:
        return ("limit", "ours", "peer").index(ENTRANTS[loader].role), -(results.median(workload, loader) or 0)

    loaders = sorted(results.loaders([workload]), key=rank)
    longest = max((value for loader in loaders for value in results.values(workload, loader, figure)), default=1)
    for row, loader in enumerate(loaders):
        values, median = results.values(workload, loader, figure), results.median(workload, loader, figure)
        if median is None:
            kind, _ = results.trouble(workload, loader) or ("", "")
            axes.annotate(kind, (0, row), va="center", color=FAINT, style="italic")
            continue
        axes.barh(row, median, 0.72, linewidth=0.8, **_look(loader))
        axes.plot([min(values), max(values)], [row, row], color=INK, linewidth=0.8)
        label = f"{median:.0%}" if figure == "idle" else f"{median:,.0f}"
        weight = "bold" if loader == "dataservice" else "normal"
        axes.annotate(label, (max(values), row), (4, 0), textcoords="offset points", va="center", weight=weight)
    axes.set_yticks(range(len(loaders)), [ENTRANTS[loader].title for loader in loaders])
    axes.set(xlim=(0, 1.15 if figure == "idle" else longest * 1.28), ylim=(len(loaders) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(heading, loc="left", weight="bold", fontsize=10, pad=16)
    axes.annotate(caption, (0, 1), (0, 3), xycoords="axes fraction", textcoords="offset points", color=FAINT)


def draw(results: Results, path: Path) -> None:
    panels = [
        (name, "rate", f"{name}: {WORKLOADS[name].summary}", f"{WORKLOADS[name].unit} a second, more is better")
        for name in results.workloads
    ]
    for name, step in results.steps.items():
        panels.append((name, "idle", f"idle accelerator on {name}", f"steps of {step * 1e3:.1f} ms, less is better"))
    rows = math.ceil(len(panels) / COLUMNS)
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 2.35 * rows + 0.3), layout=ConstrainedLayoutEngine(hspace=0.06))
        for place, panel in enumerate(panels, 1):
            _panel(figure.add_subplot(rows, COLUMNS, place), results, *panel)
        footer = f"Bars are medians, and lines span the rounds. {results.record['machine']}."
        figure.supxlabel(footer, fontsize=8, color=FAINT)
        figure.savefig(path, dpi=110, metadata={"Date": None} if path.suffix == ".svg" else None)
