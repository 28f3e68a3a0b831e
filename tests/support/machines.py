"""Several machines as network namespaces on one bridge. Use it only within `run_offline`, which removes them all."""

import contextlib
import os
import subprocess
import sys

import psutil

BRIDGE = "10.78.0.254"
"""The address at which the machines reach the program that has made them."""

_PORT = 29500


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Machines:
    def __init__(self, count):
        links = subprocess.run(["ip", "-brief", "link", "show", "up"], capture_output=True, text=True, check=True)
        assert [line.split()[0] for line in links.stdout.splitlines()] == ["lo"], "this process is not sealed"
        self.addresses = [f"10.78.0.{number + 1}" for number in range(count)]
        self._runs = 0
        _ip("link", "add", "bridge0", "type", "bridge")
        _ip("address", "add", f"{BRIDGE}/24", "dev", "bridge0")
        _ip("link", "set", "bridge0", "up")
        for number, address in enumerate(self.addresses):
            name = f"machine{number}"
            _ip("netns", "add", name)
            _ip("link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name)
            _ip("link", "set", name, "master", "bridge0", "up")
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            _ip("-n", name, "link", "set", "eth0", "up")
            _ip("-n", name, "link", "set", "lo", "up")

    def start(self, number, command, variables=(), **options):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "CUDA_VISIBLE_DEVICES": ""} | dict(variables)
        command = ["ip", "netns", "exec", f"machine{number}", *map(str, command)]
        return subprocess.Popen(command, env=environment, **options)

    def start_ranks(self, launcher, machines, each, arguments, **options):
        """`launcher` is "torchrun", or "srun" for Slurm's variables alone. Returns the processes."""
        self._runs += 1
        host = self.addresses[0]
        port = _PORT + self._runs
        if launcher == "torchrun":
            command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={machines}"]
            command += [f"--nproc-per-node={each}", f"--master-addr={host}", f"--master-port={port}"]
            return [self.start(n, [*command, f"--node-rank={n}", *arguments], **options) for n in range(machines)]
        processes = []
        for rank in range(machines * each):
            first = rank - rank % each
            variables = {
                "MASTER_ADDR": host,
                "MASTER_PORT": str(port),
                "SLURM_PROCID": str(rank),
                "SLURM_NTASKS": str(machines * each),
                "SLURM_GTIDS": ",".join(map(str, range(first, first + each))),
            }
            processes.append(self.start(rank // each, [sys.executable, *arguments], variables, **options))
        return processes

    def set_link(self, number, state):
        """With "down", the others lose the machine without a word. "up" brings it back."""
        _ip("link", "set", f"machine{number}", state)

    def allow_only_port(self, number, source, port):
        """The machine then sends nothing to `source`'s ports but this one, as a firewall might have it."""
        target = self.addresses[source]
        rule = ["-n", f"machine{number}", "rule", "add", "to", target, "ipproto", "tcp"]
        _ip(*rule, "dport", str(port), "priority", "10", "table", "main")
        _ip(*rule, "priority", "20", "prohibit")

    def block_open_ports(self, number, source):
        """The machine then sends nothing to the ports on which `source` listens now."""
        listing = subprocess.check_output(["ip", "netns", "exec", f"machine{source}", "ss", "-ltnH"], text=True)
        for port in {line.split()[3].rpartition(":")[2] for line in listing.splitlines()}:
            _ip("-n", f"machine{number}", "rule", "add", "to", self.addresses[source], "dport", port, "prohibit")

    @property
    def next_port(self):
        """Of the next run's rendezvous."""
        return _PORT + self._runs + 1

    def servers(self, number, role):
        """The machine's "dispatcher" or "worker" processes that listen beyond loopback."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if {f"dataservice.{role}", f"--host={self.addresses[number]}"} <= set(process.cmdline()):
                    found.append(process)
        return found
