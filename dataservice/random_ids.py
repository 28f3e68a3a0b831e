"""Ids for jobs, tasks and sessions. They are random, so an id that a restart has lost never names something else."""

import random

generator: random.Random = random.SystemRandom()
"""The simulation replaces it with a seeded one."""


def new_id() -> int:
    """Above 0, and small enough for JavaScript to hold exactly."""
    return generator.getrandbits(53) + 1
