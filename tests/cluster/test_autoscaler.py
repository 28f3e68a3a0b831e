import itertools

from hypothesis import given
from hypothesis import strategies as st

from dataservice.cluster.autoscaler import CALM_WINDOWS, Autoscaler, Reading

WINDOW, EXECUTORS = 10, 4


class World:
    """A trainer that needs `demand` workers to run without waiting, on a scheduler with `room` for so many."""

    def __init__(self, fewest=1, most=64, room=1000):
        self.now = self.waited = self.worked = 0.0
        self.room, self.workers, self._ids = room, {}, itertools.count()
        self.scaler = Autoscaler(fewest, most, WINDOW, lambda: self.now)

    def run(self, windows, demand, stalled=0.0):
        """`stalled` is the share of the time in which the trainer waits for something other than executors."""
        history = []
        for _ in range(2 * windows):
            count = min(self.scaler.wanted, self.room)
            while len(self.workers) < count:
                self.workers[next(self._ids)] = EXECUTORS
            while len(self.workers) > count:
                self.workers.popitem()
            self.now += WINDOW / 2
            self.waited += WINDOW / 2 * max(stalled, 1 - count / demand if demand else 0)
            self.worked += WINDOW / 2 * min(count, demand) * EXECUTORS
            self.scaler.observe(Reading({1: (self.waited, self.now, self.worked)}, dict(self.workers)))
            history.append(self.scaler.wanted)
        return history


@given(st.lists(st.floats(0, 80), min_size=1, max_size=3), st.integers(1, 8), st.integers(0, 60))
def test_it_settles_within_its_bounds_on_enough_workers_and_not_many_more(demands, fewest, more):
    world = World(fewest, fewest + more)
    for demand in demands:
        history = [world.scaler.wanted, *world.run(70, demand)]
        assert all(fewest <= wanted <= fewest + more for wanted in history)
        assert history in (sorted(history), sorted(history, reverse=True))
        assert all(before / 2 <= after <= before * 2 for before, after in itertools.pairwise(history))
        assert min(fewest + more, 0.949 * demand) <= history[-1] <= max(fewest, demand / 0.7 + 1.001)


def test_a_pause_shorter_than_the_calm_windows_drains_nobody():
    world = World()
    assert world.run(20, demand=8.3)[-1] == 8
    for _ in range(5):
        assert set(world.run(CALM_WINDOWS - 1, demand=0) + world.run(2, demand=8.3)) == {8}
    assert world.run(CALM_WINDOWS + 1, demand=0)[-1] == 4


def test_it_adds_none_while_the_executors_are_not_what_the_trainer_waits_for():
    assert set(World(fewest=2).run(20, demand=0.4, stalled=0.9)) == {2}


def test_requests_do_not_pile_up_without_room_and_are_withdrawn_when_the_need_ends():
    world = World(room=3)
    assert max(world.run(20, demand=50)) == 6
    assert world.run(40, demand=0)[-1] == 1


def wanted_after(jobs, workers=1, foreign=0):
    times = iter([0, 0, WINDOW])
    scaler = Autoscaler(1, 99, WINDOW, lambda: next(times))
    for totals in ({1: (50, 100, 100)}, jobs):
        scaler.observe(Reading(totals, dict.fromkeys(range(workers), 1), foreign))
    return scaler.wanted


def test_the_job_that_waits_most_decides_unless_it_ran_for_a_moment_only():
    assert wanted_after({1: (50, 900, 105), 2: (2, 10, 5)}) == 2
    assert wanted_after({1: (50, 110, 110), 2: (0.2, 0.2, 0)}) == 1
    assert wanted_after({1: (52, 180, 110)}) == 1  # eight ranks that each waited a little
    assert wanted_after({1: (0, 3, 3)}) == 1  # the dispatcher has restarted


def test_it_counts_only_its_own_workers():
    assert wanted_after({1: (60, 110, 150)}, workers=5, foreign=3) == 4
