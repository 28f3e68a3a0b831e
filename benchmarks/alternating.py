"""Times contenders in turn, so that the machine's drift falls on all alike."""

import collections
import time

SETTLE_SECONDS = 0.2


def from_a_standstill(loader):
    """Skips the epoch that the loader has begun while another contender was timed."""
    loader.set_epoch(loader.epoch + 1)
    return loader


def seconds_of(contenders, rounds):
    """Each contender's times, after one round to warm up."""
    times = collections.defaultdict(list)
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            time.sleep(SETTLE_SECONDS)  # for what the one before computes ahead
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    return [seconds[1:] for seconds in times.values()]
