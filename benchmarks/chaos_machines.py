"""Does seeded faults to a service that ranks have formed, and compares every batch with the inline run.

    python benchmarks/chaos_machines.py [--rounds 3] [--seed 0]

Three machines are network namespaces, with one rank each. A round does every fault once, in a random order. A machine
is lost by taking its link down, so that no packet says so. Its own rank goes on, as after a partition. After each
fault, all ranks must come back to the service. At the end, one machine loses its way to a worker for good, and
must go on alone. Exits with status 1 on any difference or error. Needs torch and psutil.
"""

import argparse
import collections
import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import chaos
import psutil
from offline import offline_environment, sealed
from support.machines import Machines

from dataservice.client.rank_service import PATIENCE_SECONDS

MACHINES = 3
BATCHES_AFTER = 1200  # over an epoch, since most of one may have been computed ahead
RETURN_SECONDS = 180
SHORT_LOSS_SECONDS = 6
LONG_LOSS_SECONDS = 2 * PATIENCE_SECONDS + 10


def serve_rank(pipe: Connection) -> None:
    """As `chaos.serve_rank`. "service" is answered with whether the loader reads from the ranks' service."""
    import torch.distributed

    logging.basicConfig(level=pipe.recv(), format=f"%(asctime)s rank {os.environ['RANK']}: %(message)s")
    loader = chaos.streamed().distribute(num_consumers="auto", remainder="uneven", executors=1, timeout=120)
    torch.distributed.init_process_group("gloo")
    digests: Iterator[bytes] = iter(())
    while True:
        request = pipe.recv()
        if request == "next":
            pipe.send(next(digests, None))
        elif request == "service":
            pipe.send(not loader._job.links.dispatcher.address.startswith("127.") and len(loader._job.links.tasks()))
        else:
            loader.set_epoch(request)
            digests = map(chaos.digest, loader)


class RankOnMachine(chaos.RankProcess):
    def __init__(self, machines: Machines, number: int) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        variables = {"RANK": number, "WORLD_SIZE": MACHINES, "MASTER_ADDR": machines.addresses[0], "MASTER_PORT": 29500}
        with theirs:
            command = [sys.executable, __file__, "--serve-rank", theirs.fileno()]
            texts = {name: str(value) for name, value in variables.items()}
            self.process = machines.start(number, command, texts, pass_fds=[theirs.fileno()])
        self._pipe.send(logging.getLogger().level)

    def workers_of_service(self) -> int:
        self._pipe.send("service")
        return self._pipe.recv()


class Faults:
    """Each method strikes, and returns what says that the fault is over."""

    def __init__(self, machines: Machines, rng: random.Random) -> None:
        self._machines = machines
        self._rng = rng
        (self._leader,) = [number for number in range(MACHINES) if machines.servers(number, "dispatcher")]

    def _other(self) -> int:
        return self._rng.choice([number for number in range(MACHINES) if number != self._leader])

    def _worker(self, number: int) -> psutil.Process:
        return self._machines.servers(number, "worker")[0]

    def _lose(self, number: int, seconds: float) -> Callable[[], bool]:
        self._machines.set_link(number, "down")
        timer = threading.Timer(seconds, self._machines.set_link, (number, "up"))
        timer.start()
        return lambda: not timer.is_alive()

    def kill_dispatcher(self) -> None:
        self._machines.servers(self._leader, "dispatcher")[0].kill()

    def kill_worker(self) -> None:
        self._worker(self._rng.randrange(MACHINES)).kill()

    def kill_node_daemon_of_another_machine(self) -> None:
        self._worker(self._other()).parent().kill()

    def kill_all_servers_of_the_dispatchers_machine(self) -> None:
        daemon = self._worker(self._leader).parent()
        for process in [daemon, *daemon.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def block_a_workers_ports(self) -> None:
        self._machines.block_open_ports(self._leader, self._other())

    def lose_another_machine_briefly(self) -> Callable[[], bool]:
        return self._lose(self._other(), SHORT_LOSS_SECONDS)

    def lose_another_machine_for_long(self) -> Callable[[], bool]:
        return self._lose(self._other(), LONG_LOSS_SECONDS)

    def lose_the_dispatchers_machine_briefly(self) -> Callable[[], bool]:
        return self._lose(self._leader, SHORT_LOSS_SECONDS)

    def lose_the_dispatchers_machine_for_long(self) -> Callable[[], bool]:
        return self._lose(self._leader, LONG_LOSS_SECONDS)


def read_until(batches: Iterator[bool], is_over: Callable[[], bool]) -> tuple[float, int]:
    """Returns the longest wait for a batch, and the number of differences."""
    stall, differences, deadline = 0.0, 0, time.monotonic() + RETURN_SECONDS
    while True:
        for _ in range(BATCHES_AFTER):
            asked = time.perf_counter()
            differences += not next(batches)
            stall = max(stall, time.perf_counter() - asked)
        if is_over():
            return stall, differences
        if time.monotonic() > deadline:
            raise SystemExit("the ranks have not come back to the service")


def run(names: list[str], rounds: int, seed: int) -> int:
    rng, machines, stalls, differences = random.Random(seed), Machines(MACHINES), collections.defaultdict(list), 0
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(contextlib.closing(RankOnMachine(machines, n))) for n in range(MACHINES)]
        batches = chaos.compared(ranks, chaos.streamed)

        def is_whole() -> bool:
            has_servers = all(machines.servers(number, "worker") for number in range(MACHINES))
            return has_servers and all(rank.workers_of_service() == MACHINES for rank in ranks)

        differences += read_until(batches, is_whole)[1]
        faults = Faults(machines, rng)
        for name in itertools.chain.from_iterable(rng.sample(names, len(names)) for _ in range(rounds)):
            results = [read_until(batches, getattr(faults, name)() or (lambda: True)), read_until(batches, is_whole)]
            stalls[name].append(max(stall for stall, _ in results))
            differences += sum(found for _, found in results)
            logging.info("%s: %.2f s, %d differences so far", name, stalls[name][-1], differences)
        faults.block_a_workers_ports()
        stall, found = read_until(batches, lambda: not all(rank.workers_of_service() for rank in ranks))
        stalls["block_a_workers_ports_for_good"].append(stall)
        differences += found + read_until(batches, lambda: True)[1]
    print("| Fault | Count | Median stall, s | Longest |\n|---|--:|--:|--:|")
    for name, seconds in sorted(stalls.items()):
        print(f"| {name.replace('_', ' ')} | {len(seconds)} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |")
    print(f"{rounds * len(names) + 1} faults, {differences} differences")
    return differences


if __name__ == "__main__":
    every_fault = [name for name in vars(Faults) if name.startswith(("kill", "lose"))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="+", choices=every_fault, default=every_fault, metavar="NAME")
    parser.add_argument("--verbose", action="store_true", help="show each fault, and the ranks' logs")
    parser.add_argument("--sealed", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--serve-rank", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve_rank is not None:
        serve_rank(Connection(arguments.serve_rank))
    if not arguments.sealed:
        with tempfile.TemporaryDirectory() as home:
            sys.exit(subprocess.call([*sealed(), sys.executable, *sys.argv, "--sealed"], env=offline_environment(home)))
    logging.basicConfig(level=logging.INFO if arguments.verbose else logging.ERROR, format="%(asctime)s %(message)s")
    sys.exit(bool(run(arguments.faults, arguments.rounds, arguments.seed)))
