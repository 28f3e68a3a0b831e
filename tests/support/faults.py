"""A cluster of real processes, all behind faulty proxies, and the faults that can be done to it."""

import contextlib
import itertools
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from support.processes import free_port, wait_until
from support.proxy import OUTSIDE, Proxy

_ports_passed = itertools.count(100)


def _proxy():
    while True:
        with contextlib.suppress(OSError):  # another proxy has it
            return Proxy(free_port(next(_ports_passed)))


def _running_threads(process):
    """The ids of those that are running, apart from the main thread."""
    running = set()
    for thread in Path(f"/proc/{process.pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            state = (thread / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and thread.name != str(process.pid):
                running.add(thread.name)
    return running


def _await_receiving(ranks, seconds=2.0):
    """Returns once a rank's background thread is seen running twice in a row, as in a long copy, or after `seconds`."""
    deadline = time.monotonic() + seconds
    before = set()
    while time.monotonic() < deadline:
        running = set().union(*map(_running_threads, ranks))
        if running & before:
            return
        before = running
        time.sleep(0.001)


class Server:
    """It keeps its ports, and their proxies, from one life to the next."""

    def __init__(self, role, flags, log):
        self.proxies = [_proxy() for _ in range(1 + (role == "worker"))]
        ports = zip(("--port", "--data-port"), (proxy.port for proxy in self.proxies), strict=False)
        self._command = [sys.executable, "-m", f"dataservice.{role}", "--advertise", OUTSIDE, *flags]
        self._command += map(str, itertools.chain.from_iterable(ports))
        self.address, self._log, self.process = f"{OUTSIDE}:{self.proxies[0].port}", log, None

    def start(self):
        self.stop()
        self.process = psutil.Popen(self._command, stdout=subprocess.PIPE, stderr=self._log, cwd="/")
        self._ready = False

    def wait_until_ready(self):
        self._ready = self._ready or bool(self.process.stdout.readline())
        assert self._ready, f"{self._command} did not start"

    def stop(self):
        if self.process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.process.kill()
            self.process.wait()
            self.process.stdout.close()
            self.process = None

    def close(self):
        self.stop()
        for proxy in self.proxies:
            proxy.close()


class FaultyCluster(contextlib.ExitStack):
    """Each fault is a method that takes a random.Random. It may return a function that says whether it has struck."""

    def __init__(
        self, workers=3, executors=1, journal=False, timeout=2.0, log=None, worker_flags=(), client_timeout=None
    ):
        super().__init__()
        self._timeout, self._wakers = timeout, []
        self._client_timeout = client_timeout
        self.ranks = []
        """The processes that the faults of ranks stop. Those faults also need a `client_timeout`."""
        flags = ["--worker-timeout", str(timeout)]
        if client_timeout is not None:
            flags += ["--client-timeout", str(client_timeout)]
        flags += ["--work-dir", self.enter_context(tempfile.TemporaryDirectory())] * journal
        self.dispatcher = self.enter_context(contextlib.closing(Server("dispatcher", flags, log)))
        self.address = self.dispatcher.address
        flags = ["--dispatcher", self.address, "--executors", str(executors), *worker_flags]
        self.workers = [self.enter_context(contextlib.closing(Server("worker", flags, log))) for _ in range(workers)]
        self.callback(self._wake_all)
        self.dispatcher.start()
        self.dispatcher.wait_until_ready()
        self.mend()

    def mend(self):
        """Starts what has ended, and waits until it is up."""
        self._wake_all()
        servers = [self.dispatcher, *self.workers]
        for server in servers:
            for proxy in server.proxies:
                proxy.disarm()
            if server.process is None or server.process.poll() is not None:
                server.start()
        for server in servers:
            server.wait_until_ready()

    def _wake_all(self):
        while self._wakers:
            self._wakers.pop().join()

    def _freeze(self, process, seconds):
        def wake():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)

        process.send_signal(signal.SIGSTOP)
        self._wakers.append(threading.Timer(seconds, wake))
        self._wakers[-1].start()
        return lambda: not any(waker.is_alive() for waker in self._wakers)

    def kill_executor(self, rng):
        """Kills one executor, or one of the processes that fork executors."""
        worker = rng.choice(self.workers).process
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just ended by itself
            rng.choice(wait_until(lambda: worker.children(recursive=True))).kill()

    def kill_worker(self, rng):
        rng.choice(self.workers).stop()

    def kill_every_worker(self, rng):
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.start()

    def kill_dispatcher(self, rng):
        self.dispatcher.start()

    def freeze_worker(self, rng):
        return self._freeze(rng.choice(self.workers).process, rng.uniform(0.1, 1.6) * self._timeout)

    def freeze_dispatcher(self, rng):
        return self._freeze(self.dispatcher.process, rng.uniform(0.1, 1.3) * self._timeout)

    def _stop_ranks(self, ranks, seconds, meanwhile=lambda: None):
        """Waits for a moment at which a rank is receiving, since that is when it reads a worker's memory."""

        def stop_and_continue():
            _await_receiving(ranks)
            for rank in ranks:
                rank.send_signal(signal.SIGSTOP)
            meanwhile()
            time.sleep(seconds)
            for rank in ranks:
                rank.send_signal(signal.SIGCONT)

        thread = threading.Thread(target=stop_and_continue)
        self._wakers.append(thread)
        thread.start()
        return lambda: not thread.is_alive()

    def _past_client_timeout(self, rng):
        return rng.uniform(1.5, 2.5) * self._client_timeout

    def stop_rank(self, rng):
        return self._stop_ranks([rng.choice(self.ranks)], rng.uniform(0.1, 2.5) * self._client_timeout)

    def stop_every_rank(self, rng):
        """For less than the client timeout."""
        return self._stop_ranks(self.ranks, rng.uniform(0.1, 0.8) * self._client_timeout)

    def stop_every_rank_past_the_timeout(self, rng):
        """The dispatcher collects their job meanwhile, and the workers delete its tasks."""
        return self._stop_ranks(self.ranks, self._past_client_timeout(rng))

    def stop_every_rank_and_kill_dispatcher(self, rng):
        return self._stop_ranks(self.ranks, self._past_client_timeout(rng), self.dispatcher.start)

    def stop_every_rank_and_drain_worker(self, rng):
        """Another worker takes the place of the drained one before the ranks go on."""
        worker = rng.choice(self.workers)

        def replace():
            worker.process.terminate()
            worker.process.wait()
            worker.start()

        return self._stop_ranks(self.ranks, rng.uniform(0.1, 0.8) * self._client_timeout, replace)

    def drain_worker(self, rng):
        process = rng.choice(self.workers).process
        process.terminate()
        return lambda: process.poll() is not None

    def on_wire(self, fault, rng, port):
        """`port` is "control", or the transport that elements take."""
        server = self.dispatcher if port == "control" else rng.choice(self.workers)
        outward = rng.random() < 0.7
        least = 200 if outward and port != "control" else 1
        return server.proxies[port == "tcp"].arm(fault, rng.random(), outward, least).is_set
