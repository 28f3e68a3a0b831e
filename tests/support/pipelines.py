"""Random pipelines of integers, each with the list that it must give.

The model uses plain lists and knows nothing of splits or stages. It never asks a dataset for an answer.
"""

import itertools
import random
import warnings
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from dataservice import Dataset, errors
from support import list_model as model_of
from support.list_model import chunks, in_turn

MAX_LENGTH = 1500


class Case(NamedTuple):
    dataset: Dataset
    model: list
    text: str
    indexed: bool = True
    shuffles: int = 0
    streamed: bool = False

    def __repr__(self):
        return self.text

    def then(self, dataset, model, text, **changes):
        return self._replace(dataset=dataset, model=list(model), text=f"{self.text}.{text}", **changes)


def digest(values):
    """An integer that depends on every value and on their order."""
    return hash(tuple(int(value) for value in values)) % 1_000_003


@st.composite
def sources(draw):
    kind = draw(st.sampled_from(["range", "sequence", "arrays", "shards", "generator"]))
    if kind == "shards":
        sizes = draw(st.lists(st.sampled_from([0, 1, 2, 7, 31, 32, 33, 90]), max_size=6))
        shards = [range(1000 * number, 1000 * number + size) for number, size in enumerate(sizes)]
        width = draw(st.integers(1, 4))
        dataset = Dataset.from_shards(shards, iter, interleave=width)
        return Case(dataset, list(in_turn(shards, width)), f"from_shards({sizes}, {width})", False, streamed=True)
    size = draw(st.sampled_from([0, 1, 5, 32, 33, 70, 150, 300]))
    values = [7 * index + 3 for index in range(size)]
    if kind == "generator":
        return Case(Dataset.from_generator(lambda: values), values, f"from_generator({size})", False, streamed=True)
    if kind == "range":
        return Case(Dataset.range(size), list(range(size)), f"range({size})")
    if kind == "sequence":
        return Case(Dataset.from_sequence(values), values, f"from_sequence({size})")
    return Case(Dataset.from_arrays(np.array(values)).map(int), values, f"from_arrays({size})")


def _fails_on_multiples(n):
    return lambda x: x + 1 if x % n else 1 // 0


def _cycled(data, count):
    """Where the input may be empty, the length that `take` promises is hidden. A wrong one would raise."""
    cycled = data.repeat().take(count)
    return cycled if data._step.indexed else cycled.with_options(length=count + 1).take(count)


def _cached(data, max_bytes=None):
    try:
        return data.cache(max_bytes)
    except errors.InvalidArgument:  # as straight after a stream
        return data


def _sampled(data, count, replace):
    if not (data._step.indexed and len(data)):
        return data
    return data.sample([(at + 1) % 4 for at in range(len(data))], count if replace else None, replace=replace)


def _plain_steps(n, small):
    """By name: the step, the same on a list, and whether elements keep their indices."""
    return {
        "map": (lambda d: d.map(lambda x: x * 3 + 1), lambda m: [x * 3 + 1 for x in m], True),
        "threaded": (lambda d: d.map(lambda x: x + 2, threads=3), lambda m: [x + 2 for x in m], True),
        "filter": (lambda d: d.filter(lambda x: x % small), lambda m: [x for x in m if x % small], False),
        "rare": (lambda d: d.filter(lambda x: x % 61 < 2), lambda m: [x for x in m if x % 61 < 2], False),
        "flat_map": (
            lambda d: d.flat_map(lambda x: range(x, x + x % 3)),
            lambda m: [y for x in m for y in range(x, x + x % 3)],
            False,
        ),
        "map_split": (lambda d: d.map_split(lambda xs: (x + 5 for x in xs)), lambda m: [x + 5 for x in m], False),
        "ignore_errors": (
            lambda d: d.map(_fails_on_multiples(n + 11)).ignore_errors(ZeroDivisionError),
            lambda m: [x + 1 for x in m if x % (n + 11)],
            False,
        ),
        "batch": (lambda d: d.batch(small).map(digest), lambda m: map(digest, chunks(m, small)), True),
        "collate": (
            lambda d: d.batch(n + 1, drop_remainder=True, collate=digest),
            lambda m: [digest(chunk) for chunk in chunks(m, n + 1) if len(chunk) == n + 1],
            True,
        ),
        "unbatch": (lambda d: d.batch(n + 1).unbatch().map(int), lambda m: m, False),
        "take": (lambda d: d.take(n), lambda m: m[:n], True),
        "skip": (lambda d: d.skip(n), lambda m: m[n:], True),
        "shard": (lambda d: d.shard(small, n % small), lambda m: m[n % small :: small], True),
        "enumerate": (lambda d: d.enumerate().map(digest), lambda m: map(digest, enumerate(m)), True),
        "padded": (
            lambda d: d.map(lambda x: [x % 50] * (x % 4)).padded_batch(small).map(lambda b: digest(b[0].flat)),
            lambda m: [digest(model_of.padded([[x % 50] * (x % 4) for x in rows])) for rows in chunks(m, small)],
            True,
        ),
        "windows": (
            lambda d: d.window(small, shift=n % 7 + 1).map(digest),
            lambda m: map(digest, model_of.windows(m, small, n % 7 + 1)),
            True,
        ),
        "slice": (lambda d: d[small : 4 * n : small], lambda m: m[small : 4 * n : small], True),
        "cache": (
            lambda d: _cached(d.map(lambda x: x + 4), 4096 if small % 2 else None),
            lambda m: [x + 4 for x in m],
            True,
        ),
        "resplit": (lambda d: d.resplit(small), lambda m: m, False),
    }


def _drawn_steps(n, small):
    """Steps whose output no list predicts. The inline run is their model."""
    return {
        "random_map": lambda d: d.random_map(lambda x, rng: x + int(rng.integers(100)), threads=small % 2 + 1),
        "global": lambda d: d.map(lambda x: x + random.randrange(9) + int(np.random.randint(9))),
        "coin": lambda d: d.filter(lambda x: random.random() < 0.7),
        "window": lambda d: d.shuffle(n + 1, reshuffle=True),
        "repeat": lambda d: d.repeat(2),
        "cycle": lambda d: _cycled(d, 3 * n),
        "fail": lambda d: d.map(_fails_on_multiples(40 + n)),
        "limit": lambda d: d.map(_fails_on_multiples(small + 5)).ignore_errors(limit=n % 9),
        "late_catch": lambda d: d.ignore_errors(),
        "pack": lambda d: (
            d.map(lambda x: [x % 50] * (x % 9))
            .pack(8 + small, mode=("concat", "fit")[n % 2])
            .map(lambda row: digest(np.concatenate(list(row.values()))))
        ),
        "bucket": lambda d: d.bucket_by_length(
            lambda x: x % 10, [3, 7], [small, 2, 3], group=n % 3 + 1, collate=digest
        ),
        "sample": lambda d: _sampled(d, 2 * n, replace=small % 2),
        "cached": _cached,
        "by_size": lambda d: d.batch_by_size(
            lambda x: x % 10, 9 * small, window=n + 3, group=n % 3 + 1, collate=digest
        ),
        "by_key": lambda d: d.group_by(lambda x: x % 3, small, collate=digest),
        "sums": lambda d: d.map_split(lambda xs: [digest(itertools.islice(xs, n))]),
    }


@st.composite
def _step(draw, case, modelled, depth):
    n, small, data, model = draw(st.sampled_from([0, 1, 3, 10, 40, 100])), draw(st.integers(1, 5)), *case[:2]
    plain, drawn = _plain_steps(n, small), {} if modelled else _drawn_steps(n, small)
    joins = ["zip", "concatenate", "mix"] if depth else []
    name = draw(st.sampled_from([*plain, *drawn, *joins, "shuffle", "shuffle", "repeat", "cycle"]))
    text = f"{name}(n={n}, small={small})"
    if name in drawn:
        keeps = ("random_map", "global", "window", "repeat", "cycle", "fail", "sample", "cached")
        indexed = case.indexed and name in keeps
        return case.then(drawn[name](data), model * (1 + (name == "repeat")), text, indexed=indexed)
    if name in plain:
        step, on_list, keeps = plain[name]
        return case.then(step(data), on_list(model), text, indexed=case.indexed and keeps)
    if name == "shuffle":
        if case.streamed:  # so that the shards stay in their order
            data = data.skip(0)
        window = None if case.indexed and small % 2 else n + 1
        shuffled = data.shuffle(window, seed=small, reshuffle=False)
        order = model_of.shuffle(model, window, small, rank=case.shuffles + 1)
        return case.then(shuffled, order, f"shuffle({window}, {small})", shuffles=case.shuffles + 1)
    if name == "repeat":
        return case.then(data.repeat(small - 1), model * (small - 1), text)
    if name == "cycle":
        return case.then(_cycled(data, 3 * n), itertools.islice(itertools.cycle(model), 3 * n), text)
    other = draw(pipelines(modelled, depth - 1, 3))
    flags = {"indexed": case.indexed and other.indexed, "shuffles": max(case.shuffles, other.shuffles)}
    text = f"{name}({other}, {small})"
    if name == "zip":
        return case.then(
            data.zip(other.dataset).map(digest), map(digest, zip(model, other.model, strict=False)), text, **flags
        )
    if name == "concatenate":
        return case.then(data.concatenate(other.dataset), model + other.model, text, **flags)
    weights, stop = [small, 2], draw(st.sampled_from(["first", "all"]))
    mixed = Dataset.mix([data, other.dataset], weights, stop=stop)
    return case.then(mixed, model_of.mix([model, other.model], weights, stop), f"{text}[{stop}]", **flags)


@st.composite
def pipelines(draw, modelled=True, depth=2, steps=6):
    """Without `modelled`, steps may draw, regroup and fail, and `model` means nothing."""
    return _continued(draw, draw(sources()), modelled, depth, steps)


def _continued(draw, case, modelled, depth, steps):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of short splits before `pack`
        for _ in range(draw(st.integers(0, steps))):
            if len(case.model) < MAX_LENGTH:
                case = draw(_step(case, modelled, depth))
    return case


continued = st.composite(_continued)
split_sizes = st.sampled_from([None, None, 1, 3, 8, 50])
