"""How well the transports use a link: python benchmarks/network.py [loopback] [unshaped] [shaped] [delayed]

loopback  Batches of 19 MB over raw TCP and gRPC, beside a bare socket that sends one such buffer again and again.
unshaped  Each setting of `compression`, between two network namespaces.
shaped    The same, on a link of 1 Gbit/s.
delayed   That link, with and without a round trip of 20 ms.

The last three need root and iproute2. The trainer and the dispatcher are at one end, and a worker at the other. Each
figure is the median of rounds that alternate between the contenders, in MB/s of elements within one long epoch.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from namespaces import FAR, NEAR, joined_hosts

import dataservice as ds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.processes import Servers

SECTIONS = ("loopback", "unshaped", "shaped", "delayed")
DISPATCHER = f"{NEAR}:5050"
BATCH, IMAGE = 32, (3, 224, 224)
WARM_SECONDS = 0.5


def tokens(rng: np.random.Generator) -> np.ndarray:
    """int64 ids with the skew of words."""
    return rng.zipf(1.2, (512, 2048)) % 50_000


def pixels(rng: np.random.Generator) -> np.ndarray:
    """uint8 crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    corners = zip(rng.integers(0, 200, 64), rng.integers(0, 400, 64), strict=True)
    return np.stack([photos[at % 2][top : top + 224, left : left + 224] for at, (top, left) in enumerate(corners)])


def scaled(rng: np.random.Generator) -> np.ndarray:
    """Those pixels as float32, which shrink, but slowly. So the choice is closest here."""
    return pixels(rng).astype(np.float32) / 255


def noise(rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((256, 8192), np.float32)


def bulk(rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((2 * BATCH, *IMAGE), np.float32)


DATA = {make.__name__: make for make in (tokens, pixels, scaled, noise, bulk)}


@functools.cache
def dataset(name: str) -> ds.Dataset:
    samples = DATA[name](np.random.default_rng(0))
    return ds.Dataset.range(10**9).shuffle().map(lambda index: samples[index % len(samples)]).batch(BATCH)


def megabytes_per_second(batches: Iterator[np.ndarray], seconds: float) -> float:
    """It reads a value from every page, as a copy to a device would."""

    def read_for(seconds: float) -> float:
        size, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            batch = next(batches)
            batch.reshape(-1)[:: 4096 // batch.itemsize].max()
            size += batch.nbytes
        return size / elapsed / 1e6

    next(batches)
    read_for(WARM_SECONDS)
    return read_for(seconds)


def through_loader(name: str, service: str | ds.LocalCluster, seconds: float, **options: Any) -> float:
    with dataset(name).distribute(service, timeout=60, **options) as loader:
        return megabytes_per_second(iter(loader), seconds)


def answer_with_bytes(listener: socket.socket, size: int) -> None:
    payload = os.urandom(size)
    with listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv(1):
            connection.sendall(payload)


def through_bare_socket(seconds: float) -> float:
    """It computes nothing, checks nothing, and overwrites its one buffer."""
    batch = np.empty((BATCH, *IMAGE), np.float32)

    def batches(connection: socket.socket) -> Iterator[np.ndarray]:
        while connection.send(b"?") and connection.recv_into(batch, 0, socket.MSG_WAITALL):
            yield batch

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=answer_with_bytes, args=(listener, batch.nbytes))
        server.start()
        with socket.create_connection(listener.getsockname()) as connection:
            rate = megabytes_per_second(batches(connection), seconds)
    server.join()
    return rate


@contextlib.contextmanager
def across(**link: int) -> Iterator[Callable[..., float]]:
    """Gives `through_loader`, as run by a trainer whose worker is beyond such a link."""
    with joined_hosts(**link) as (near, far), Servers() as servers:
        servers.start("dispatcher", "--host", NEAR, prefix=near)
        servers.start("worker", "--host", FAR, "--dispatcher", DISPATCHER, prefix=far)
        command = [*near, sys.executable, __file__, "--trainer"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:

            def measure(name: str, seconds: float, **options: Any) -> float:
                print(json.dumps({"name": name, "seconds": seconds, **options}), file=trainer.stdin, flush=True)
                return float(trainer.stdout.readline())

            yield measure


def medians(contenders: Iterable[Callable[[], float]], rounds: int) -> list[float]:
    figures: dict[Callable[[], float], list[float]] = {measure: [] for measure in contenders}
    turns = list(figures)
    for _ in range(rounds):
        for measure in turns:
            figures[measure].append(measure())
        turns.append(turns.pop(0))
    return [statistics.median(rates) for rates in figures.values()]


def show(title: str, *cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in cells)
    print(f"{title:24}" + "".join(f"{text:>14}" for text in texts), flush=True)


def loopback(options: argparse.Namespace) -> None:
    show("loopback", "MB/s", "of the socket")
    with ds.LocalCluster(workers=1, executors=len(os.sched_getaffinity(0))) as cluster:
        contenders = {"a bare socket": functools.partial(through_bare_socket, options.seconds)}
        for name in ("tcp", "grpc"):
            contenders[name] = functools.partial(through_loader, "bulk", cluster, options.seconds, transport=name)
        rates = medians(contenders.values(), options.rounds)
    for name, rate in zip(contenders, rates, strict=True):
        show(name, rate, f"{rate / rates[0]:.0%}")


def compressions(title: str, options: argparse.Namespace, **link: int) -> None:
    show(title, "None", '"lz4"', '"auto"', "of the better")
    with across(**link) as measure:
        for name in options.data:
            one = functools.partial(measure, name, options.seconds, transport=options.transport)
            contenders = [functools.partial(one, compression=setting) for setting in (None, "lz4", "auto")]
            *fixed, auto = medians(contenders, options.rounds)
            show(name, *fixed, auto, f"{auto / max(fixed):.0%}")


def delayed(options: argparse.Namespace) -> None:
    show(f"{options.megabits:,} Mbit/s", "no delay", f"{options.round_trip_ms} ms", "kept")
    shaped = functools.partial(across, megabits=options.megabits)
    with shaped() as prompt, shaped(round_trip_ms=options.round_trip_ms) as late:
        for name in options.data:
            arguments = {"name": name, "seconds": options.seconds, "transport": options.transport}
            before, after = medians([functools.partial(one, **arguments) for one in (prompt, late)], options.rounds)
            show(name, before, after, f"{after / before:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=SECTIONS)
    parser.add_argument("--data", nargs="+", choices=DATA, default=["tokens", "pixels", "scaled", "noise"])
    parser.add_argument("--transport", choices=["tcp", "grpc"], default="tcp", help="between the namespaces")
    parser.add_argument("--megabits", type=int, default=1000)
    parser.add_argument("--round-trip-ms", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each measurement")
    parser.add_argument("--trainer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trainer:
        for line in sys.stdin:
            print(through_loader(service=DISPATCHER, **json.loads(line)), flush=True)
        return
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}. Choose from {', '.join(SECTIONS)}")
    if set(options.sections) != {"loopback"} and (os.geteuid() or not shutil.which("tc")):
        parser.error("every section but loopback needs root and iproute2")
    os.environ["DATASERVICE_TOKEN"] = secrets.token_hex(16)
    sections = {
        "loopback": lambda: loopback(options),
        "unshaped": lambda: compressions("unshaped", options),
        "shaped": lambda: compressions(f"{options.megabits:,} Mbit/s", options, megabits=options.megabits),
        "delayed": lambda: delayed(options),
    }
    for name in options.sections:
        sections[name]()
        print()


if __name__ == "__main__":
    main()
