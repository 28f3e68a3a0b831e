"""Runs dataservice beside other loaders, and prints the results as Markdown.

docs/measurements/comparison.md has the method, and the command that fills its tables.

pip install -e '.[bench]' && apt-get install dataset-fashion-mnist fortunes iproute2 python3-doc
python -m benchmarks.compare --json results.json
python -m benchmarks.compare --workloads bulk,jpeg --loaders limit,dataloader,dataservice --rounds 5

Each run is a fresh process. The exit status is 1 if one failed.
"""

import argparse
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.compare import page
from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.losses import losses
from benchmarks.compare.plan import Plan
from benchmarks.compare.results import Results, combined
from benchmarks.compare.rounds import compare
from benchmarks.compare.tables import tables
from benchmarks.compare.workloads import WORKLOADS


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", type=_some_of(WORKLOADS), default=list(WORKLOADS), help=f"default: {','.join(WORKLOADS)}")
    add("--loaders", type=_some_of(ENTRANTS), help=f"some of {','.join(ENTRANTS)}")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--seconds", type=float, default=1.5, help="the least that is timed in each run (default: 1.5)")
    add("--load", type=float, default=0.75, help="the share of the limit that the accelerator needs, or 0 for none")
    add("--tokenizer", default="openai-community/gpt2", help="a Hugging Face name or a tokenizer.json")
    add("--json", type=Path, metavar="FILE", help="saves every run's figures")
    add("--from-json", type=Path, nargs="+", metavar="FILE", help="reports saved figures, and runs nothing")
    add("--chart", type=Path, metavar="FILE", help="draws a chart, as .svg or .png")
    add("--page", type=Path, metavar="FILE", help="fills the marked places of a Markdown file")
    return parser


def _check(options: argparse.Namespace) -> None:
    """Finds now what would otherwise fail after minutes of measuring."""
    if options.rounds < 1 or options.seconds <= 0 or options.load < 0:
        raise ValueError("--rounds and --seconds must be above 0, and --load must not be below it")
    for file in filter(None, [options.json, options.chart]):
        if not file.parent.is_dir():
            raise ValueError(f"there is no folder for {file}")
    if options.chart and options.chart.suffix not in (".png", ".svg"):
        raise ValueError(f"{options.chart} must end in .png or .svg")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib: pip install matplotlib")
    if options.page:
        page.check(options.page, ["tables", "losses", *(["chart"] if options.chart else [])])


def _report(results: Results, chart: Path | None, target: Path | None) -> None:
    parts = {"tables": tables(results), "losses": losses(results)}
    print("\n\n".join(filter(None, parts.values())))
    if chart:
        from benchmarks.compare.chart import draw

        draw(results, chart)
    if chart and target:
        parts["chart"] = f"![The rates and idle shares below, as bars]({os.path.relpath(chart, target.parent)})"
    if target:
        page.fill(target, parts)


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        _check(options)
        saved = [combined([json.loads(file.read_text()) for file in options.from_json])] if options.from_json else None
    except (OSError, ValueError) as error:
        parser.error(str(error))
    plan = Plan(options.workloads, options.loaders, options.rounds, options.seconds, options.load, options.tokenizer)
    record = None
    for record in saved or compare(plan):
        if options.json:
            options.json.write_text(json.dumps(record, indent=1) + "\n")
    if record is None:
        parser.error("none of these loaders can run any of these workloads")
    _report(Results(record), options.chart, options.page)
    return int(any("failed" in run for run in record["runs"]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the run in progress and its files go too
    sys.exit(main())
