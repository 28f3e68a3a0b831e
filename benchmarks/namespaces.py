"""Two network namespaces, joined to each other and to nothing else by a link with a given rate and delay.

Not every kernel has netem, so a delayed link is a TUN device at each end, and a process that holds each packet back.
TCP sees that delay as it would a real one. Run as a program, this file is that process.
"""

import collections
import contextlib
import fcntl
import itertools
import os
import select
import struct
import subprocess
import sys
import time
from collections.abc import Iterator

NEAR, FAR = "10.77.0.1", "10.77.0.2"

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_FLAGS = 0x0001 | 0x1000 | 0x4000  # IFF_TUN | IFF_NO_PI | IFF_VNET_HDR
_OFFLOADS = 0x01 | 0x02  # TUN_F_CSUM | TUN_F_TSO4: packets of 64 KiB, as on veth, which Python can keep up with
_PACKET_BYTES = 1 << 17

_numbers = itertools.count()


def _run(*command: str) -> None:
    subprocess.run(command, check=True)


@contextlib.contextmanager
def joined_hosts(megabits: int | None = None, round_trip_ms: int = 0) -> Iterator[list[list[str]]]:
    """Gives the command prefixes that run a program at NEAR and at FAR."""
    number = next(_numbers)
    names = {end: f"dataservice-{os.getpid()}-{number}-{end}" for end in ("near", "far")}
    prefixes = [["ip", "netns", "exec", name] for name in names.values()]
    with contextlib.ExitStack() as stack:
        for name in names.values():
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
        if round_trip_ms:
            command = [*prefixes[0], sys.executable, __file__, str(round_trip_ms / 2000)]
            relay = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if not (relay.stdout and relay.stdout.readline()):
                raise SystemExit("a delayed link needs /dev/net/tun")
        else:
            _run("ip", "-n", names["near"], "link", "add", "near", "type", "veth", "peer", "name", "far")
        _run("ip", "-n", names["near"], "link", "set", "far", "netns", names["far"])
        for (end, name), address in zip(names.items(), (NEAR, FAR), strict=True):
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", end)
            _run("ip", "-n", name, "link", "set", end, "up")
            _run("ip", "-n", name, "link", "set", "lo", "up")
            if megabits:
                bucket = ["rate", f"{megabits}mbit", "burst", "512kb", "latency", "50ms"]
                _run("tc", "-n", name, "qdisc", "replace", "dev", end, "root", "tbf", *bucket)
        yield prefixes


def _open_tun(name: bytes) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name, _TUN_FLAGS))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _OFFLOADS)
    return device


def _relay(seconds: float) -> None:
    """Ends when its standard input does."""
    near, far, stdin = _open_tun(b"near"), _open_tun(b"far"), sys.stdin.fileno()
    print("ready", flush=True)
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        for source in select.select([near, far, stdin], [], [], wait)[0]:
            if source == stdin:
                return
            with contextlib.suppress(BlockingIOError):
                while True:
                    packet = os.read(source, _PACKET_BYTES)
                    held.append((time.monotonic() + seconds, far if source == near else near, packet))
        while held and held[0][0] <= time.monotonic():
            _, target, packet = held.popleft()
            with contextlib.suppress(OSError):  # that end is not up yet
                os.write(target, packet)


if __name__ == "__main__":
    _relay(float(sys.argv[1]))
