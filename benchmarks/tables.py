"""Rows a second of shuffled batches from a table, inline: python benchmarks/tables.py [--rows N] [--groups N]"""

import argparse
import os
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataservice import Dataset


def tables(rows):
    rng = np.random.default_rng(0)
    yield "numbers", {f"c{n}": rng.integers(0, 1000, rows) if n % 2 else rng.random(rows, np.float32) for n in range(8)}
    text = pa.array(rng.integers(0, 2**62, rows)).cast(pa.string())
    tokens = pa.ListArray.from_arrays(np.arange(rows + 1) * 32, rng.integers(0, 50_000, rows * 32, np.int32))
    yield "text and 32 tokens", {"id": np.arange(rows), "text": text, "tokens": tokens}
    offsets = np.cumsum([0, *rng.integers(0, 64, rows)])
    ragged = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], np.int32))
    yield "ragged lists and nulls", {"score": pa.array(rng.random(rows), mask=rng.random(rows) < 0.1), "tokens": ragged}


def rates(build, rows):
    """Of the first and the second epoch, by the processor time of all threads."""
    began = time.process_time()
    dataset = build()
    for _ in range(2):
        sum(1 for _ in dataset)
        yield rows / (time.process_time() - began)
        began = time.process_time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()
    shuffles = {"shuffle()": {}, "shuffle(shards=4)": {"shards": 4}, "shuffle(10_000)": {"buffer_size": 10_000}}
    for name, columns in tables(options.rows):
        for label, shuffle in shuffles.items():
            if "ragged" in name and "buffer_size" in shuffle:
                continue  # such rows cannot be collated
            with tempfile.TemporaryDirectory() as folder:
                os.environ["DATASERVICE_CACHE"] = f"{folder}/cache"
                path = f"{folder}/table.parquet"
                pq.write_table(pa.table(columns), path, row_group_size=-(-options.rows // options.groups))

                def build(path=path, shuffle=shuffle):
                    return Dataset.from_parquet(path).shuffle(**shuffle).batch(options.batch)

                first, later = rates(build, options.rows)
            print(f"{name:24} {label:18} first epoch {first:11,.0f}   later {later:11,.0f}")


if __name__ == "__main__":
    main()
