"""The fake clock, the queue of events, and the processes that they happen in."""

import heapq
import itertools
import random


class Party:
    """A process. Its events are dropped once it is dead, and wait while it is frozen."""

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.is_alive = True
        self.frozen_until = 0.0

    def after(self, seconds, action, *arguments):
        self.world.at(self.world.now + seconds, self, action, *arguments)

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self.world.now + seconds)

    def after_event(self):
        """Checks invariants, and starts what the event has made possible."""


class World:
    def __init__(self, seed, trace=None):
        self.rng = random.Random(seed)
        self.now = 1000.0
        self.events = 0
        self.digest = 0
        """Of the time and the party of every event so far."""
        self._trace = trace
        self._queue = []
        self._order = itertools.count()

    def clock(self):
        return self.now

    def chance(self, probability):
        return self.rng.random() < probability

    def note(self, party, *what):
        if self._trace is not None:
            self._trace(f"{self.now:9.4f} {party.name:12}", *(" ".join(str(one).split())[:400] for one in what))

    def at(self, time, party, action, *arguments):
        heapq.heappush(self._queue, (time, next(self._order), party, action, arguments))

    def step(self):
        time, order, party, action, arguments = heapq.heappop(self._queue)
        if not party.is_alive:
            return
        if time < party.frozen_until:
            # Each keeps its place among the others that waited, so a connection's messages stay in order.
            heapq.heappush(
                self._queue,
                (party.frozen_until, (order - (1 << 60)) if order >= 0 else order, party, action, arguments),
            )
            return
        self.now = time
        self.events += 1
        self.digest = hash((self.digest, time, order))
        action(*arguments)
        party.after_event()
