"""What the token and TLS cost: python benchmarks/security.py

Three services run on loopback, and each figure is the median of rounds that alternate between them. The one without a
token stands for no security at all. Between hosts, elements take "tcp" without TLS and "grpc" with it.
"""

import argparse
import contextlib
import functools
import os
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dataservice as ds
from dataservice.rpc import tokens

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.certificates import make_certificate
from support.processes import Servers

CALLS, CONNECTIONS = 500, 20
BATCHES, BATCH_BYTES = 100, 4 << 20


def start_services(servers, folder):
    token, token_file = secrets.token_hex(32), Path(folder, "token")
    token_file.write_text(token)
    authority = make_certificate(folder, "authority")
    certificate, key = make_certificate(folder, "own", authority)
    guarded = ["--token-file", token_file]
    encrypted = [*guarded, "--tls-ca", authority[0], "--tls-cert", certificate, "--tls-key", key, "--tls-mutual"]
    addresses = {}
    for name, flags in {"no token": ["--insecure"], "token": guarded, "token, mutual TLS": encrypted}.items():
        address = addresses[name] = servers.dispatcher(*flags).address
        servers.start("worker", "--dispatcher", address, "--executors", 1, *flags)
    tokens.remember(addresses["token"], token)
    os.environ.update(DATASERVICE_TLS_CA=authority[0], DATASERVICE_TLS_CERT=certificate, DATASERVICE_TLS_KEY=key)
    # With a token that the first service lacks, this process neither sends it proofs nor checks its signatures.
    os.environ.update(DATASERVICE_TOKEN=token, DATASERVICE_INSECURE="1")
    return addresses


def seconds_each(count, act):
    act()
    began = time.perf_counter()
    for _ in range(count):
        act()
    return (time.perf_counter() - began) / count


def call_microseconds(address):
    with ds.DispatcherClient(address) as client:
        return 1e6 * seconds_each(CALLS, client.get_workers)


def connection_milliseconds(address):
    def connect():
        with ds.DispatcherClient(address) as client:
            client.initialize()

    return 1e3 * seconds_each(CONNECTIONS, connect)


def gigabytes_per_second(transport, address):
    if transport == "tcp" and address.startswith("grpc+tls://"):
        return float("nan")
    data = ds.Dataset.range(BATCHES).map(lambda index: np.full(BATCH_BYTES, index, np.uint8)).with_options(split_size=1)
    with data.distribute(address, transport=transport, compression=None) as loader:
        return BATCHES * BATCH_BYTES / 1e9 / seconds_each(1, lambda: sum(1 for _ in loader))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    measures = {"a call, µs": call_microseconds, "connect and call, ms": connection_milliseconds}
    measures |= {f"{name}, GB/s": functools.partial(gigabytes_per_second, name) for name in ("shm", "tcp", "grpc")}
    with contextlib.ExitStack() as stack:
        folder = os.environ["XDG_STATE_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        addresses = start_services(stack.enter_context(Servers()), folder)
        print(f"{'':24}" + "".join(f"{name:>20}" for name in addresses))
        for title, measure in measures.items():
            figures = zip(*[list(map(measure, addresses.values())) for _ in range(rounds)], strict=True)
            print(f"{title:24}" + "".join(f"{statistics.median(one):20.2f}" for one in figures).replace("nan", "  -"))


if __name__ == "__main__":
    main()
