"""Measures pipelines of several stages: python benchmarks/stages.py [NAME ...]

The names are boundary, padding, shards and memory. A boundary's cost is the median of alternating rounds.
Needs what examples/text_pipeline.py needs, and psutil.
"""

import argparse
import collections
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from alternating import from_a_standstill, seconds_of
from process_tree import pss_megabytes

import dataservice as ds

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
import text_pipeline

CORES = len(os.sched_getaffinity(0))


def exhaust(elements):
    collections.deque(elements, maxlen=0)


def corpus():
    corpora = text_pipeline.CORPORA.values()
    return [text for files, read in corpora for text in read(files()) if text_pipeline.is_prose(text)]


def boundary(options):
    """The same two maps, with and without a stage boundary between them."""
    block = np.zeros(1 << 18, np.uint8)
    for name, count, make in (("int", 400_000, abs), ("256 KiB", 16_000, lambda _: block)):
        source = ds.Dataset.range(count).map(make)
        with (
            source.map(np.size).batch(32).distribute() as whole,
            source.resplit(32).map(np.size).batch(32).distribute() as cut,
        ):
            contenders = {1: lambda: exhaust(from_a_standstill(whole)), 2: lambda: exhaust(from_a_standstill(cut))}
            one, two = map(statistics.median, seconds_of(contenders, options.rounds))
        added = (two - one) / count * CORES
        per_byte = f", {added / block.nbytes * 1e9:.2f} ns per byte" * (name != "int")
        print(f"boundary, {name}: {one:.2f} s -> {two:.2f} s, {added * 1e6:.1f} core-µs per element{per_byte}")


def padding(options):
    """The share of the slots that hold no token, for the example's texts cut to 1,024 tokens."""
    tokenizer = text_pipeline.load_tokenizer(options.tokenizer)
    examples = [{"tokens": text_pipeline.tokenize(text, tokenizer)[:1024]} for text in corpus()]
    tokens, source = sum(len(one["tokens"]) for one in examples), ds.Dataset.from_sequence(examples).shuffle()
    for name, dataset in {
        "padded_batch(32)": source.padded_batch(32),
        "bucket_by_length, 8 buckets": source.bucket_by_length(
            lambda one: len(one["tokens"]), [32, 48, 64, 96, 128, 192, 384], 32
        ),
        'pack(1024, mode="fit")': source.pack(1024, mode="fit"),
        "pack(1024)": source.pack(1024),
    }.items():
        print(f"padding, {name}: {1 - tokens / sum(batch['tokens'].size for batch in dataset):.1%}")


def shards(options):
    """The cost of a shard, where it holds next to nothing."""
    for count in (10_000, 100_000):
        with ds.Dataset.from_shards(range(count), lambda n: range(n % 3)).shuffle(1000).distribute() as loader:
            began = time.perf_counter()
            exhaust(loader)
        print(f"shards, {count:,}: {(time.perf_counter() - began) / count * 1e3:.2f} ms each")


def memory(options):
    """All processes together, on the example's pipeline without end."""
    with text_pipeline.build(options.tokenizer).repeat().distribute() as loader:
        batches, sizes = iter(loader), []
        for _ in range(8):
            exhaust(itertools.islice(batches, 1500))
            sizes.append(int(pss_megabytes()))
    print(f"memory, MB (PSS) after each 1,500 batches: {sizes}")


if __name__ == "__main__":
    known = {run.__name__: run for run in (boundary, padding, shards, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(known))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    for name in arguments.names:
        (known.get(name) or parser.error(f"{name!r} is not one of {', '.join(known)}"))(arguments)
