"""Lets the tasks of a training job meet, share small values, wait at barriers, and learn of each other's failures.

The names in `__all__` are public. Every module below this one is private. See docs/operations/coordination.md.
"""

from dataservice.coordination.agent import Agent
from dataservice.coordination.failure import GroupError

__all__ = ["Agent", "GroupError"]
