"""Runs many schedules, and lists the seeds that fail."""

import argparse
import collections
import gc
import sys
import time

from simulation import scenario

parser = argparse.ArgumentParser(
    description=sys.modules["simulation"].__doc__, formatter_class=argparse.RawTextHelpFormatter
)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--schedules", type=int, default=1000)
parser.add_argument("--trace", action="store_true", help="print every message, and stop at the first failure")
arguments = parser.parse_args()

gc.freeze()
began = time.process_time()
faults = collections.Counter()
events = failures = digest = 0
for seed in range(arguments.first, arguments.first + arguments.schedules):
    try:
        done = scenario.run(seed, print if arguments.trace else None)
    except AssertionError as error:
        if arguments.trace:
            raise
        failures += 1
        print(error, flush=True)
        continue
    faults += done.faults
    events += done.world.events
    digest = hash((digest, done.world.digest))
print(f"{arguments.schedules:,} schedules, {events:,} events, {faults.total():,} faults, {failures} failures")
print(f"{time.process_time() - began:.0f} s. Digest {digest:x}.", dict(faults))
sys.exit(bool(failures))
