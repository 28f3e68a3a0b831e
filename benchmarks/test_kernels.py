"""Times the native kernels, beside what would otherwise do their job: pytest benchmarks"""

import os
import pickle
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dataservice import linux, pickling
from dataservice._native.collate import Collator
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.keys import permute
from dataservice._native.link import Link, crc32c
from dataservice._native.memory import MAX_FRAME_BYTES, Arena
from dataservice._native.planes import to_planes
from dataservice.dataset.primitives.addresses import Address
from dataservice.wire.buffers import BufferPool
from dataservice.wire.compression import Compressor, expand_block
from dataservice.wire.messages import elements_of

RNG = np.random.default_rng(0)
TINY = [{"id": index, "x": np.full(16, index, np.float32)} for index in range(1000)]
SAMPLES = {
    "256 rows": [{"id": index, "x": RNG.random((28, 28), np.float32)} for index in range(256)],
    "32 images": [{"id": index, "x": RNG.random((3, 224, 224), np.float32)} for index in range(32)],
}
TENSORS = {"tokens": RNG.integers(0, 50_000, 1 << 19), "noise": RNG.integers(0, 256, 1 << 22, np.uint8)}


@pytest.fixture(scope="module")
def arena():
    descriptor = linux.memory_file("benchmark")
    os.ftruncate(descriptor, MAX_FRAME_BYTES)
    return Arena(descriptor, 0)


def encode(arena, elements):
    writer = FrameWriter(arena, Address(), 0, pickling.dumps)
    for element in elements:
        writer.add(element, 0)
    writer.end_split()
    writer.finish()
    return Frame(arena.view())


def decode(frame):
    elements = elements_of(frame)
    return [elements[index] for index in range(len(frame))]


def compare(benchmark, group, contender, calls):
    benchmark.group = group
    return benchmark(calls[contender])


both = pytest.mark.parametrize("contender", ["ours", "peer"])


@both
@pytest.mark.parametrize("name", SAMPLES)
def test_collate(benchmark, arena, name, contender):
    rows = SAMPLES[name]

    def ours():
        arena.reset()
        return Collator(len(rows), arena).fill(iter(rows))

    calls = {"ours": ours, "peer": lambda: {key: np.stack([row[key] for row in rows]) for key in rows[0]}}
    assert (compare(benchmark, f"collate {name}; peer: np.stack", contender, calls)["x"][-1] == rows[-1]["x"]).all()


@both
def test_encode(benchmark, arena, contender):
    calls = {"ours": lambda: encode(arena, TINY).data, "peer": lambda: pickle.dumps(TINY, 5)}
    assert len(compare(benchmark, "encode 1,000 small elements; peer: pickle", contender, calls)) > 64_000


@both
def test_decode(benchmark, arena, contender):
    frame, pickled = encode(arena, TINY), pickle.dumps(TINY, 5)
    calls = {"ours": lambda: decode(frame), "peer": lambda: pickle.loads(pickled)}
    assert compare(benchmark, "decode 1,000 small elements; peer: pickle", contender, calls)[-1]["id"] == 999


@both
def test_byte_shuffle(benchmark, contender):
    data = TENSORS["tokens"].view(np.uint8)
    planes = np.empty_like(data)
    calls = {
        "ours": lambda: to_planes(data, planes, 8),
        "peer": lambda: np.copyto(planes.reshape(8, -1), data.reshape(-1, 8).T),
    }
    compare(benchmark, "byte shuffle 4 MiB; peer: a NumPy transpose", contender, calls)
    assert (planes[: len(data) // 8] == data[::8]).all()


@both
def test_checksum(benchmark, contender):
    calls = {"ours": lambda: crc32c(TENSORS["noise"]), "peer": lambda: zlib.crc32(TENSORS["noise"])}
    assert compare(benchmark, "checksum 4 MiB; peer: zlib.crc32", contender, calls) == calls[contender]()


@both
def test_permute(benchmark, contender):
    positions = np.arange(100_000)
    calls = {"ours": lambda: permute(positions, 100_000, 100_000, 0), "peer": lambda: RNG.permutation(100_000)}
    assert compare(benchmark, "permute 100,000; peer: a stored permutation", contender, calls).sum() == positions.sum()


@pytest.mark.parametrize("name", TENSORS)
def test_compress(benchmark, arena, name):
    frame, pool = encode(arena, [TENSORS[name]]), BufferPool()
    benchmark.group = "compress 4 MiB"
    packed = benchmark(frame.compress, Compressor(always=True).compress_block, pool.allocate)
    assert packed.compressed == (name == "tokens")


def test_expand(benchmark, arena):
    packed, pool = encode(arena, [TENSORS["tokens"]]).compress(Compressor(True).compress_block, bytearray), BufferPool()
    benchmark.group = "expand 4 MiB"
    assert (decode(benchmark(packed.expand, expand_block, pool.allocate))[0] == TENSORS["tokens"]).all()


def test_send_and_receive(benchmark):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        sender, receiver = Link(socket.create_connection(listener.getsockname())), Link(listener.accept()[0])
        pool = BufferPool()

        def exchange():
            thread.submit(sender.send, b"", TENSORS["noise"])
            return receiver.receive(pool.allocate)[1]

        benchmark.group = "send 4 MiB over loopback TCP, with checksums"
        assert benchmark(exchange) == TENSORS["noise"].data
