"""`threads="auto"`. The search is tested on models of servers, so no test depends on a clock."""

import random
import statistics
import threading

import pytest

from dataservice import Dataset, errors
from dataservice.dataset.primitives.concurrency import MOST_CALLS, ConcurrencySearch

SERVERS = {
    "without a limit": lambda calls: 0.02,
    "with a queue": lambda calls: 0.02 * max(1, calls / 24),
    "that takes one call at a time": lambda calls: 0.02 * calls,
    "that collapses": lambda calls: 0.02 * max(1, calls / 40) ** 2,
    "that collapses early": lambda calls: 0.02 * max(1, calls / 3) ** 2,
    "that slows down evenly": lambda calls: 0.02 + 0.001 * calls,
}


def search(duration, windows, rng, found=None, cpu_share=0.0):
    """Returns the search, and the calls a second in the later half of the windows."""
    found = found or ConcurrencySearch(0.0, 0.0)
    now, history = found._began_at, []
    for _ in range(windows):
        began, calls, is_over = now, 0, False
        while not is_over:
            seconds = duration(found.limit) * rng.uniform(0.8, 1.2)
            now += seconds / found.limit
            calls += 1
            is_over = found.call_ended(seconds, found.limit, now)
        found.end_window(now, cpu_share * now)
        history.append((calls, now - began))
    calls, seconds = map(sum, zip(*history[windows // 2 :], strict=True))
    return found, calls / seconds


def best_rate(duration):
    return max(calls / duration(calls) for calls in range(1, MOST_CALLS + 1))


@pytest.mark.parametrize("server", SERVERS)
def test_the_search_comes_within_a_tenth_of_the_best_fixed_number(server):
    rates = [search(SERVERS[server], 80, random.Random(seed))[1] for seed in range(9)]
    assert min(rates) > 0.85 * best_rate(SERVERS[server])
    assert statistics.median(rates) > 0.9 * best_rate(SERVERS[server])


def test_the_search_follows_a_server_that_changes():
    rng = random.Random(0)
    found, _ = search(SERVERS["that collapses early"], 60, rng)
    found, rate = search(SERVERS["that collapses"], 160, rng, found)
    assert rate > 0.85 * best_rate(SERVERS["that collapses"])


def test_calls_that_keep_the_core_busy_get_no_more_threads():
    found, _ = search(SERVERS["without a limit"], 40, random.Random(0), cpu_share=1.0)
    assert found.limit <= 8


def test_calls_run_at_once_and_in_order():
    together = threading.Barrier(4, timeout=60)

    def wait(x):
        if x < 4:
            together.wait()
        return x

    assert list(Dataset.range(500).map(wait, threads="auto")) == list(range(500))


def test_the_draws_are_the_same_inline_and_on_workers(cluster):
    def draw(x):
        return x, random.random()

    dataset = Dataset.range(300).map(draw).map(draw, threads="auto").map(draw).with_options(split_size=100)
    assert list(dataset.distribute(cluster)) == list(dataset) == list(dataset)
    assert "threads=auto" in dataset.explain()


def test_another_word_is_refused():
    with pytest.raises(errors.InvalidArgument, match='a number or "auto"'):
        Dataset.range(3).map(abs, threads="many")
