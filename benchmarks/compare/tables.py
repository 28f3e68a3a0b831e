"""Writes the results as Markdown tables."""

import statistics
from collections.abc import Iterator

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.compare.results import Results
from benchmarks.compare.workloads import WORKLOADS

NOTHING, TIMES = "\N{EN DASH}", "\N{MULTIPLICATION SIGN}"


def table(rows: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---|" + "--:|" * (len(rows[0]) - 1), *body])


def _figures(results: Results, title: str, labels: dict[str, str], figure: str, layout: str) -> list[list[str]]:
    def cell(workload: str, loader: str) -> str:
        if trouble := results.trouble(workload, loader):
            return trouble[0]
        median = results.median(workload, loader, figure)
        return NOTHING if median is None else format(median, layout)

    loaders = results.loaders(list(labels))
    rows = [[label, *(cell(name, loader) for loader in loaders)] for name, label in labels.items()]
    return [[title, *(ENTRANTS[loader].title for loader in loaders)], *rows]


def _rates(results: Results, unit: str, workloads: list[str]) -> str:
    labels = {name: f"{name}: {WORKLOADS[name].summary}" for name in workloads}
    rows = _figures(results, f"{unit.capitalize()} a second", labels, "rate", ",.0f")
    rows[0] += ["Against the best peer", "Of the limit"]
    for name, row in zip(workloads, rows[1:], strict=True):
        peer = results.best_peer(name)
        lead, share = results.ratio(name, peer), results.ratio(name, "limit")
        row.append(f"{lead:.2f}{TIMES} {ENTRANTS[peer].title}" if lead and peer else NOTHING)
        row.append(f"{share:.0%}" if share else NOTHING)
    return table(rows)


def _notes(results: Results) -> Iterator[str]:
    unfinished, once, spreads = [], [], []
    for name in results.workloads:
        for loader in results.loaders([name]):
            who, runs = f"{ENTRANTS[loader].title} on {name}", results.runs[name, loader]
            if trouble := results.trouble(name, loader):
                kind, reason = trouble
                yield f"{who} {'failed' if kind == 'failed' else 'is missing'}: {' '.join(reason.split())[:300]}"
                continue
            if not all(run["checked"] for run in runs):
                yield f"{who} has no epochs, so what it delivered was not checked."
            elif not any(run["whole_epochs"] for run in runs):
                unfinished.append(who)
            if len(rates := results.values(name, loader)) > 1:
                spreads.append(((max(rates) - min(rates)) / statistics.median(rates), who))
            else:
                once.append(who)
    if unfinished:
        yield f"Stopped within the first epoch, and so checked only for repeats: {', '.join(unfinished)}."
    if once and spreads:
        yield f"One round only: {', '.join(once)}."
    if spreads:
        (usual, _), (widest, who) = sorted(spreads)[len(spreads) // 2], max(spreads)
        yield f"A loader's rounds usually span {usual:.0%} of their median, and at most {widest:.0%} ({who})."


def tables(results: Results) -> str:
    record, parts = results.record, []
    for unit in dict.fromkeys(WORKLOADS[name].unit for name in results.workloads):
        parts.append(_rates(results, unit, [name for name in results.workloads if WORKLOADS[name].unit == unit]))
    if results.steps:
        labels = {name: f"{name}, steps of {step * 1e3:.1f} ms" for name, step in results.steps.items()}
        title = f"Idle share of an accelerator that needs {record['load']:.0%} of the limit"
        parts.append(table(_figures(results, title, labels, "idle", ".1%")))
    names = {name: name for name in results.workloads}
    parts.append(table(_figures(results, "First batch, s", names, "first_batch", ".2f")))
    parts.append(table(_figures(results, "Memory, MB (PSS)", names, "memory", ",.0f")))
    parts.append("\n".join(f"- {note}" for note in _notes(results)))
    rounds = max(map(len, results.runs.values()))
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    parts.append(f"{f'Medians of {rounds} rounds' if rounds > 1 else 'One round'} on {record['machine']}. {versions}.")
    return "\n\n".join(filter(None, parts))
