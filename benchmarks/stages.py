"""Measures pipelines of several stages: python benchmarks/stages.py [NAME ...]

The names are text, documents, boundary, padding, shards and memory. Each figure is the median of alternating rounds,
beside what it is compared with. Needs what examples/text_pipeline.py needs, and psutil.
"""

import argparse
import collections
import functools
import importlib.metadata
import itertools
import multiprocessing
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
DOCUMENT_CHARACTERS = 4000
DOCUMENTS_PER_SPLIT = 128  # the default for pack would be a whole pass over these corpora


def exhaust(elements):
    collections.deque(elements, maxlen=0)


def joined(read, files):
    """Each file's texts, joined into documents."""
    for path in files:
        document = ""
        for text in read([path]):
            document += f"{text}\n\n"
            if len(document) >= DOCUMENT_CHARACTERS:
                yield document
                document = ""
        yield document


def corpus(corpora=text_pipeline.CORPORA):
    return [text for files, read in corpora.values() for text in read(files()) if text_pipeline.is_prose(text)]


def _hold_corpus(tokenizer, corpora):
    global _texts, _tokenizer
    os.environ["RAYON_NUM_THREADS"] = "1"
    _texts, _tokenizer = corpus(corpora), text_pipeline.load_tokenizer(tokenizer)


def _tokenize_share(share):
    return sum(len(text_pipeline.tokenize(text, _tokenizer)) for text in _texts[share :: 8 * CORES])


def against_tokenizer(name, options, corpora, split_size=None):
    """The example's pipeline, against its tokenizer alone on every core, with the texts already in memory."""
    shares = list(range(8 * CORES)) * options.passes
    dataset = text_pipeline.build(options.tokenizer, options.passes, corpora=corpora)
    with (
        multiprocessing.get_context("spawn").Pool(CORES, _hold_corpus, [options.tokenizer, corpora]) as pool,
        dataset.with_options(split_size=split_size).distribute() as loader,
    ):
        counts = set()
        contenders = {
            "alone": lambda: counts.add(sum(pool.map(_tokenize_share, shares, 1))),
            "ours": lambda: counts.add(
                sum(np.count_nonzero(batch["segment_ids"]) for batch in from_a_standstill(loader))
            ),
        }
        alone, ours = seconds_of(contenders, options.rounds)
    (tokens,) = counts
    shares = [one / other for one, other in zip(alone, ours, strict=True)]
    print(
        f"{name} of {tokens / options.passes / len(corpus(corpora)):,.0f} tokens, "
        f"tokenizers {importlib.metadata.version('tokenizers')}: "
        f"alone {tokens / statistics.median(alone):,.0f} tokens/s, pipeline {tokens / statistics.median(ours):,.0f}: "
        f"{statistics.median(shares):.0%} (rounds from {min(shares):.0%} to {max(shares):.0%})"
    )


def text(options):
    """The example as it is: each paragraph and each fortune is a record."""
    against_tokenizer("short texts", options, text_pipeline.CORPORA)


def documents(options):
    """The same texts in records as long as web pages."""
    corpora = {name: (files, functools.partial(joined, read)) for name, (files, read) in text_pipeline.CORPORA.items()}
    against_tokenizer("documents", options, corpora, DOCUMENTS_PER_SPLIT)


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
    known = {run.__name__: run for run in (text, documents, boundary, padding, shards, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(known))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--passes", type=int, default=3, help="over the corpora, in an epoch of the text pipeline")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    for name in arguments.names:
        (known.get(name) or parser.error(f"{name!r} is not one of {', '.join(known)}"))(arguments)
