"""Chains of resumes within one epoch, where each leg may have another batch size, other ranks and another mix."""

import collections
import contextlib
import itertools
import json
import uuid
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dataservice import Dataset


def tagged(name, source):
    return source.map(lambda x: (name, x))


MEMBERS = {
    "indexed": tagged("indexed", Dataset.range(70).shuffle()),
    "plain": tagged("plain", Dataset.range(45)),
    "filtered": tagged("filtered", Dataset.range(90).shuffle().filter(lambda x: x % 4)),
    "stream": tagged("stream", Dataset.from_shards(range(6), lambda n: range(100 * n, 107 * n)).shuffle(11)),
}
# What follows the mix. The steps after the first two hold part of the mix, so no member may leave it.
AFTER = {
    "nothing": lambda d: d,
    "map": lambda d: d.map(tuple),
    "window": lambda d: d.shuffle(10),
    "filter": lambda d: d.filter(bool),
}


class Leg(NamedTuple):
    weights: dict
    size: int
    ranks: int
    steps: int | None


def legs(members):
    weights = st.dictionaries(st.sampled_from(members), st.integers(1, 4), min_size=1)
    sizes = st.sampled_from([1, 2, 3, 4, 8, 32, 50])
    return st.lists(st.builds(Leg, weights, sizes, st.integers(1, 4), st.integers(0, 6)), min_size=2, max_size=5)


def run_chain(build, chain, remainder, open_loader):
    """The batches of one epoch, in the order of the rounds. The last leg reads to the end."""
    state, received = None, []
    for number, leg in enumerate(chain):
        with contextlib.ExitStack() as stack:
            share = {"num_consumers": leg.ranks, "remainder": remainder, "job_name": f"leg {number}"}
            loaders = [
                stack.enter_context(open_loader(build(leg), consumer_index=rank, **share)) for rank in range(leg.ranks)
            ]
            if state is not None:
                for loader in loaders:
                    loader.load_state_dict(json.loads(json.dumps(state)))
                if loaders[0].epoch:
                    break
            iterators = list(map(iter, loaders))
            shares = [list(itertools.islice(one, None if leg is chain[-1] else leg.steps)) for one in iterators]
            if remainder != "uneven":
                assert len(set(map(len, shares))) == 1
            received += [batch for batches in itertools.zip_longest(*shares) for batch in batches if batch]
            state = loaders[0].state_dict()
            if len(shares[0]) > len(shares[-1]):
                break
    return received


def inline(dataset, job_name, **options):
    return dataset.distribute(executors=0, **options)


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


@settings(max_examples=2 * settings().max_examples)
@given(st.sampled_from(list(MEMBERS)), legs(["unused"]), st.sampled_from(["uneven", "pad", "drop"]))
@pytest.mark.filterwarnings("ignore:remainder")
def test_any_chain_of_batch_sizes_and_ranks_gives_the_samples_in_order(name, chain, remainder):
    samples = list(MEMBERS[name])
    received = flat(run_chain(lambda leg: MEMBERS[name].batch(leg.size, collate=list), chain, remainder, inline))
    most_in_a_round = max(leg.size * (leg.ranks - 1) for leg in chain)
    assert received[: len(samples)] == samples[: len(received)]
    assert abs(len(received) - len(samples)) <= (0 if remainder == "uneven" else most_in_a_round)
    if remainder == "pad":
        padding = received[len(samples) :]
        assert len(received) >= len(samples)
        assert padding == list(itertools.islice(itertools.cycle(samples), len(padding)))


def mixes(after, chain):
    """Members only ever join where a later step holds part of the mix."""
    if after in ("window", "filter"):
        so_far = itertools.accumulate((leg.weights for leg in chain), lambda before, now: before | now)
        chain = [leg._replace(weights=weights) for leg, weights in zip(chain, so_far, strict=True)]

    def build(leg):
        mix = Dataset.mix({name: MEMBERS[name] for name in leg.weights}, leg.weights, stop="all")
        return AFTER[after](mix).batch(leg.size, collate=list).with_options(split_size=8)

    return build, chain


def check_members(received, after, chain):
    for name in MEMBERS:
        own = [sample for sample in flat(received) if sample[0] == name]
        whole = list(MEMBERS[name])
        if all(name in leg.weights for leg in chain):
            assert len(own) == len(whole)
        if after == "window":
            assert collections.Counter(own) <= collections.Counter(whole)
        else:
            assert own == whole[: len(own)]


@given(st.sampled_from([["indexed", "plain"], list(MEMBERS)]).flatmap(legs), st.sampled_from(list(AFTER)))
def test_any_chain_of_mixes_batch_sizes_and_ranks_neither_loses_nor_repeats(chain, after):
    build, chain = mixes(after, chain)
    check_members(run_chain(build, chain, "uneven", inline), after, chain)


@settings(max_examples=settings().max_examples // 8, phases=[Phase.generate])
@given(
    st.sampled_from([["indexed", "plain"], list(MEMBERS)]).flatmap(legs),
    st.sampled_from(list(AFTER)),
    st.sampled_from(["uneven", "pad"]),
)
def test_workers_give_a_chain_the_batches_of_the_inline_run(cluster, chain, after, remainder):
    def on_workers(dataset, job_name, **options):
        return dataset.distribute(cluster, job_name=f"{job_name} of {run}", timeout=60, **options)

    run = uuid.uuid4()
    build, chain = mixes(after, chain)
    assert run_chain(build, chain, remainder, on_workers) == run_chain(build, chain, remainder, inline)
