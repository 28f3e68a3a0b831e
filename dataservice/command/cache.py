"""dataservice cache"""

import argparse

from dataservice.command.terminal import data_size, tame
from dataservice.sources.cache import host_cache


def main() -> None:
    parser = argparse.ArgumentParser(
        "dataservice cache",
        description="Shows or empties this user's host cache, which holds remote, unpacked and decoded data. "
        "Running programs go on after `clear`, and fetch again what they need.",
    )
    parser.add_argument("action", choices=("status", "clear"))
    action = parser.parse_args().action
    cache = host_cache.shared()
    if action == "clear":
        cache.clear()
    sizes = [entry.size for entry in cache.stored()]
    print(f"{tame(cache.folder)}: {len(sizes):,} entries, {data_size(sum(sizes))} of at most {data_size(cache.limit)}")
