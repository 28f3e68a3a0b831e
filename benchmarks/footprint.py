"""What a loader costs apart from throughput: python benchmarks/footprint.py [SECTION ...]

Every measurement runs in a fresh process, with default options unless its line says otherwise. Memory is the PSS of
that process and all its descendants. Needs psutil.
"""

import argparse
import collections
import contextlib
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from alternating import from_a_standstill, seconds_of
from process_tree import process_tree, pss_megabytes

import dataservice as ds

STEP_SECONDS = 0.010

IMPORTS = """
import json, time
began = time.perf_counter()
import dataservice
bare = time.perf_counter() - began
dataservice.Dataset
print(json.dumps([bare, time.perf_counter() - began]))
"""

COLD_START = """
import json, time
import numpy as np
import dataservice as ds
data = ds.Dataset.range(60_000).shuffle().map(lambda index: np.full(784, index, np.float32)).batch(256)
began = time.perf_counter()
loader = data.distribute()
returned = time.perf_counter() - began
next(iter(loader))
print(json.dumps([returned, time.perf_counter() - began]))
"""


def python(*arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "DATASERVICE_CACHE": folder}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=folder, env=environment)
    return json.loads(done.stdout.splitlines()[-1])


def fresh(probe: Callable[..., Any], *arguments: Any) -> Any:
    """What `probe(*arguments)` returns in a new process."""
    return python(str(Path(__file__).resolve()), "--probe", json.dumps([probe.__name__, *arguments]))


def show(label: str, figures: str) -> None:
    print(f"  {label:52}{figures}", flush=True)


def exhaust(elements: Iterable[Any]) -> None:
    collections.deque(elements, maxlen=0)


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def warm_cluster(executors: int | None = None) -> None:
    """Starts the embedded cluster and its executors, which stay for the next loader."""
    with ds.Dataset.range(50_000).map(abs).batch(100).distribute(executors=executors) as loader:
        exhaust(loader)


def samples(kind: str, batches: int, filtered: bool = False) -> ds.Dataset:
    shape, size = {"rows": ((28, 28), 256), "bulk": ((3, 224, 224), 32)}[kind]
    ready = np.random.default_rng(0).random((8, *shape), np.float32)
    indices = ds.Dataset.range(batches * size).shuffle()
    loaded = indices.map(lambda index: {"id": index, "x": ready[index % 8]})
    return (loaded.filter(lambda sample: sample["id"] % 10) if filtered else loaded).batch(size)


def imports() -> None:
    """Importing, median of 7."""
    bare, usable = np.median([python("-c", IMPORTS) for _ in range(7)], axis=0)
    show("import dataservice", f"{bare * 1e3:.0f} ms")
    show("and dataservice.Dataset, which imports NumPy", f"{usable * 1e3:.0f} ms")


def cold() -> None:
    """From distribute() on a cold embedded cluster, median of 5."""
    returned, first = np.array([python("-c", COLD_START) for _ in range(5)]).T
    show("distribute() returns", f"{np.median(returned):.2f} s")
    show("the first batch arrives", f"{np.median(first):.2f} s ({first.min():.2f} to {first.max():.2f})")


def probe_epochs(kind: str) -> list[float]:
    if kind == "costly":  # 30 ms for a batch, so only a prefetch across the edge can deliver it sooner
        dataset = ds.Dataset.range(12 * 32).shuffle().map(lambda index: time.sleep(0.001) or index).batch(32)
    elif kind == "filtered":
        dataset = ds.Dataset.range(12 * 512).shuffle().filter(lambda index: index % 2).batch(256)
    else:
        dataset = samples(kind, 12)
    waits = []
    with dataset.distribute() as loader:
        for _ in range(6):
            began = time.perf_counter()
            for number, _ in enumerate(loader):
                if number == 0:
                    waits.append(time.perf_counter() - began)
                time.sleep(0.025)
    return waits[1:]


def epochs() -> None:
    """From the end of an epoch to the next one's first batch, with steps of 25 ms, over 5 edges."""
    for kind in "rows", "bulk", "costly", "filtered":
        waits = fresh(probe_epochs, kind)
        show(kind, f"median {statistics.median(waits) * 1e3:.1f} ms, longest {max(waits) * 1e3:.1f} ms")


def probe_source(executors: int, gigabytes: float) -> dict[str, float]:
    warm_cluster(executors)
    empty = pss_megabytes()
    source = np.ones((int(gigabytes * 1e9) // 65_536, 65_536), np.uint8)
    dataset = ds.Dataset.from_arrays(source).shuffle().map(np.max).batch(64)
    began = time.perf_counter()
    with dataset.distribute(executors=executors) as loader:
        next(batches := iter(loader))
        first = time.perf_counter() - began
        exhaust(batches)
        return {"growth": pss_megabytes() - empty - source.nbytes / 1e6, "first": first}


def source() -> None:
    """An epoch over 2,000 MB in from_arrays: growth beyond a warm cluster and the program's own array."""
    for executors in 1, 4:
        result = fresh(probe_source, executors, 2)
        show(f"executors={executors}", "{growth:+,.0f} MB, first batch in {first:.1f} s".format(**result))


def probe_length(length: int) -> dict[str, float]:
    warm_cluster()
    began = time.perf_counter()
    with ds.Dataset.range(length).shuffle().map(abs).batch(256).distribute() as loader:
        next(batches := iter(loader))
        first = time.perf_counter() - began
        exhaust(itertools.islice(batches, 2000))
        return {"first": first * 1e3, "memory": pss_megabytes()}


def huge() -> None:
    """range(n).shuffle() on a warm cluster, with the memory after 2,000 batches."""
    for power in 6, 10:
        result = fresh(probe_length, 10**power)
        show(f"n = 10**{power}", "first batch in {first:.0f} ms, {memory:.0f} MB".format(**result))


def probe_scale(what: str, count: int) -> dict[str, float]:
    if what == "files":
        for number in range(count):
            Path(f"{number}.txt").write_text("a line of text\n" * 100)
    warm_cluster()
    began = time.perf_counter()
    if what == "files":
        dataset, batches = ds.Dataset.from_text("*.txt").map(len).batch(100), count
    elif what == "elements":
        dataset, batches = ds.Dataset.range(count).shuffle().map(abs).batch(250), count // 250
    else:  # the filter makes the dispatcher keep a count for each split
        splits = ds.Dataset.range(count).with_options(split_size=1)
        dataset, batches = splits.filter(lambda _: True).batch(100), count // 100
    with dataset.distribute() as loader:
        exhaust(itertools.islice(rest := iter(loader), batches * 9 // 10))
        seconds = time.perf_counter() - began
        memory = pss_megabytes()  # before the epoch's end frees its state
        assert sum(1 for _ in rest) == batches - batches * 9 // 10
    return {"each": seconds / (0.9 * count) * 1e6, "memory": memory}


def scale() -> None:
    """Nine tenths of an epoch on a warm cluster, at one size and at ten times that."""
    for what, count in ("elements", 200_000), ("files", 200), ("splits", 5_000):
        for size in count, 10 * count:
            show(f"{size:,} {what}", "{each:,.2f} µs each, {memory:.0f} MB".format(**fresh(probe_scale, what, size)))


def probe_gather(rows: int, width: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    table, labels = rng.integers(0, 256, (rows, width), np.uint8), np.arange(rows)
    dataset = ds.Dataset.from_arrays((table, labels)).shuffle().batch(256)

    def by_numpy() -> Iterator[Any]:
        order = rng.permutation(rows)
        for start in range(0, rows, 256):
            chosen = order[start : start + 256]
            yield table[chosen], labels[chosen]

    with dataset.distribute() as loader:
        contenders = {
            "NumPy": lambda: exhaust(by_numpy()),
            "inline": lambda: exhaust(dataset),
            "distribute()": lambda: exhaust(from_a_standstill(loader)),
        }
        times = seconds_of(contenders, 3)
    return {name: rows / statistics.median(seconds) for name, seconds in zip(contenders, times, strict=True)}


def gather() -> None:
    """from_arrays().shuffle().batch(256) beside NumPy's fancy indexing, in rows a second, median of 3."""
    for rows, width in (2_000_000, 64), (500_000, 784):
        rates = fresh(probe_gather, rows, width)
        figures = (f"{name} {rate:,.0f} ({rate / rates['NumPy']:.2f}x)" for name, rate in rates.items())
        show(f"{rows:,} rows of {width} bytes", ", ".join(figures))


def probe_next(kind: str, filtered: bool, options: dict[str, str]) -> list[list[float]]:
    pause, count = {"rows": (0.005, 300), "bulk": (0.025, 80)}[kind]
    waits = []
    with samples(kind, 10_000, filtered).distribute(**options) as loader:
        batch = next(batches := iter(loader))
        time.sleep(0.3)
        for _ in range(count):
            time.sleep(pause)
            began = time.perf_counter()
            following = next(batches)
            taken = time.perf_counter()
            batch = following
            waits.append([taken - began, time.perf_counter() - taken])
        del batch
    return waits


def ready() -> None:
    """next() in a loop that sleeps for longer than a batch takes to make, and then letting go of the batch before."""
    cases = [(False, {}), (False, {"framework": "torch"}), (False, {"transport": "tcp"}), (True, {})]
    for kind, (filtered, options) in itertools.product(["rows", "bulk"], cases):
        if "framework" not in options or importlib.util.find_spec(options["framework"]):
            (median, release), (tail, _) = np.percentile(fresh(probe_next, kind, filtered, options), [50, 99], 0) * 1e6
            label = ", ".join([kind, *["after a filter"] * filtered, *(f"{k}={v}" for k, v in options.items())])
            show(label, f"median {median:,.0f} µs, p99 {tail:,.0f} µs, and {release:,.0f} µs to let go")


def count_to(number: int) -> None:
    total = 0
    for value in range(number):
        total += value


def thread_seconds(path: str | Path = "/proc/thread-self/schedstat") -> tuple[float, float]:
    """How long a thread has run, and how long it has waited for a core."""
    running, queued, _ = Path(path).read_text().split()
    return int(running) / 1e9, int(queued) / 1e9


def train(batches: Iterator[Any], work: int, steps: int) -> dict[str, float]:
    """Where the loop's wall time went, as shares of its steps' CPU time, so that the machine's drift cancels out."""
    in_steps = 0.0
    queued, process, thread, wall = thread_seconds()[1], time.process_time(), time.thread_time(), time.perf_counter()
    for _ in itertools.islice(batches, steps):
        began = time.thread_time()
        count_to(work)
        in_steps += time.thread_time() - began
    wall, thread = time.perf_counter() - wall, time.thread_time() - thread
    process, queued = time.process_time() - process, thread_seconds()[1] - queued
    seconds = {
        "ours": wall - queued - in_steps,
        "next": thread - in_steps,
        "blocked": wall - queued - thread,
        "queued": queued,
        "threads": process - thread,
    }
    return {name: value / in_steps for name, value in seconds.items()}


def probe_loop(kind: str | None, transport: str | None) -> dict[str, float]:
    began = time.thread_time()
    count_to(1_000_000)
    step = 3 * STEP_SECONDS if kind == "bulk" else STEP_SECONDS
    work = int(1_000_000 * step / (time.thread_time() - began))
    with contextlib.ExitStack() as stack:
        batches: Iterator[Any] = itertools.repeat(None)
        if kind:
            batches = endless(stack.enter_context(samples(kind, 10_000).distribute(transport=transport)))
            train(batches, work, int(0.5 / step))
        stretches = [train(batches, work, round(0.3 / step)) for _ in range(15)]
    # The median, since a virtual machine's own stalls count as blocked.
    return sorted(stretches, key=lambda shares: shares["ours"])[len(stretches) // 2]


def loop() -> None:
    """The slowdown of a pure-Python loop with steps of 10 ms (30 ms on bulk), against those steps' own CPU time."""
    layout = (
        "{ours:.1%} = {next:.1%} in next() + {blocked:.1%} blocked; "
        "apart from that, {queued:.1%} waiting for a core; other threads ran {threads:.1%}"
    )
    show("without a loader", layout.format(**fresh(probe_loop, None, None)))
    for kind, transport in ("rows", "auto"), ("bulk", "auto"), ("rows", "tcp"):
        show(f"{kind}, transport={transport}", layout.format(**fresh(probe_loop, kind, transport)))


def busy_share(seconds: float) -> float:
    def ran() -> dict[Path, float]:  # by thread, since a process's own counters tick only every 10 ms
        times = {}
        for path in [path for one in processes for path in Path(f"/proc/{one.pid}/task").glob("*/schedstat")]:
            with contextlib.suppress(OSError):
                times[path] = thread_seconds(path)[0]
        return times

    processes = process_tree()
    before = ran()
    time.sleep(seconds)
    measuring = str(os.getpid())  # this thread
    return sum(now - before.get(path, 0) for path, now in ran().items() if path.parent.name != measuring) / seconds


def probe_idle() -> list[float]:
    with samples("rows", 1000).distribute() as loader:
        exhaust(itertools.islice(batches := iter(loader), 100))
        time.sleep(3)
        paused = busy_share(6)
        del batches
    time.sleep(1)
    return [paused, busy_share(6)]


def idle() -> None:
    """The share of one core that the program and its cluster use, over 6 s."""
    paused, closed = fresh(probe_idle)
    show("paused in an epoch", f"{paused:.2%}")
    show("with no loader open", f"{closed:.2%}")


SECTIONS = {one.__name__: one for one in (imports, cold, epochs, source, huge, scale, gather, ready, loop, idle)}


def main() -> None:
    listing = "\n".join(f"  {name:9}{section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"sections:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    parser.add_argument("--probe", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.probe:
        name, *arguments = options.probe
        print(json.dumps(globals()[name](*arguments)))
        return
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(sorted(unknown))}: choose from {', '.join(SECTIONS)}")
    for name in options.sections or SECTIONS:
        print(f"{name}: {SECTIONS[name].__doc__}", flush=True)
        SECTIONS[name]()


if __name__ == "__main__":
    main()
