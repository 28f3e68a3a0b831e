"""Times the start of a blend of 2 trillion tokens in Megatron's format: python benchmarks/token_blend.py [FILES ...]

The files are sparse, so they take almost no space. Their indexes have only the parts that fixed-length sequences need.
"""

import struct
import sys
import tempfile
import time

import dataservice as ds

TOKENS = 2 * 10**12
DOCUMENT_TOKENS = 1000
HEADER = struct.Struct("<9sQBQQ")


def write_pair(prefix, documents):
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * DOCUMENT_TOKENS * documents)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(HEADER.pack(b"MMIDIDX\0\0", 1, 8, documents, documents + 1))
        file.seek(HEADER.size + 4 * (documents - 1))
        file.write(struct.pack("<i", DOCUMENT_TOKENS))
        file.seek(HEADER.size + 4 * documents + 8 * (documents - 1))
        file.write(struct.pack("<q", 2 * DOCUMENT_TOKENS * (documents - 1)))
        file.truncate(HEADER.size + 20 * documents + 8)


def measure(folder, count):
    prefixes = [f"{folder}/{number}" for number in range(count)]
    for prefix in prefixes:
        write_pair(prefix, TOKENS // count // DOCUMENT_TOKENS)
    began = time.perf_counter()
    members = [ds.Dataset.from_tokens(prefix, 4097, overlap=1).shuffle().repeat() for prefix in prefixes]
    blend = ds.Dataset.mix(members, [1 + number % 7 for number in range(count)]).batch(8)
    built = time.perf_counter() - began
    with ds.LocalCluster(1, executors=1) as cluster, blend.distribute(cluster) as loader:
        next(iter(loader))
        print(f"{count:,} members: built in {built:.2f} s, first batch after {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or [20, 200, 1000]):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder, count)
