"""What a receiving thread does ahead of the loop, and what it leaves to the loop. One thread plays both here."""

import collections
import fractions

import pytest
from support.fake_job import FakeJob

from dataservice import Dataset
from dataservice.client.epoch import Epoch
from dataservice.client.prefetch.ready_ranges import ReadyRanges
from dataservice.client.ranks import Share
from dataservice.client.read.options import ReadOptions
from dataservice.dataset.dataset import plan_of
from dataservice.dataset.state.resume import Place

Taken = collections.namedtuple("Taken", "elements made_ahead took_slow_path")


class Loop:
    """It has received split 0 when it is made."""

    def __init__(self, dataset):
        plan = plan_of(dataset.with_options(split_size=2))
        self.job = FakeJob(plan)
        options = ReadOptions(parallel=False, ordered=True, prefetch_bytes=None, timeout=60, share=Share())
        epoch = Epoch(plan, Place(0), self.job, options)
        self._ranges = ReadyRanges(epoch, epoch.readers, lambda content, index: content[index], plan.ends_in_client)
        assert self.take() is None
        self.job.receive_frame(0)
        assert self.take().took_slow_path

    def take(self):
        slow_calls = []
        ready = self._ranges.take(lambda: slow_calls.append(None) or self._ranges.pull(block=False))
        if ready is None:
            return None
        made = list(ready.made)
        elements = made + [ready.content[index] for index in ready.indices[len(made) :]]
        return Taken(elements, len(made), bool(slow_calls))


def numbers():
    return Dataset.range(20).map(abs)


def test_frames_that_come_while_the_loop_is_busy_are_made_ready_in_order():
    loop = Loop(numbers())
    loop.job.receive_frame(2)
    loop.job.receive_frame(1)
    assert [loop.take(), loop.take(), loop.take()] == [Taken([2, 3], 2, False), Taken([4, 5], 2, False), None]


def test_a_frame_stays_in_the_budget_until_the_loop_comes_to_it():
    loop = Loop(numbers())
    loop.job.receive_frame(1)
    loop.job.receive_frame(2)
    assert loop.job.connection.acked == [0]
    loop.take()
    assert loop.job.connection.acked == [0, 1]


def test_a_stage_in_the_client_runs_ahead_too():
    loop = Loop(numbers().filter(lambda number: number != 4).batch(2))
    for split in 1, 2, 3:
        loop.job.receive_frame(split)
    assert [loop.take()[1:], loop.take()[1:]] == [(1, False), (1, False)]


def test_a_frame_with_a_skipped_error_is_left_to_the_loop(caplog):
    loop = Loop(numbers().map(lambda number: number + 0 // (number - 3)).ignore_errors())
    loop.job.receive_frame(1)
    assert not caplog.records
    assert loop.take() == Taken([2], 0, True)
    assert "skipped 1" in caplog.text


def test_a_pickled_element_is_left_to_the_loop():
    loop = Loop(numbers().map(lambda number: fractions.Fraction(number, 7) if number > 1 else number))
    loop.job.receive_frame(1)
    assert loop.take() == Taken([fractions.Fraction(2, 7), fractions.Fraction(3, 7)], 0, False)


@pytest.mark.parametrize("frames_first", [True, False])
def test_a_change_among_the_workers_is_left_to_the_loop(frames_first):
    loop = Loop(numbers())
    events = [lambda: loop.job.receive_frame(1), loop.job.links.changed]
    for event in events if frames_first else reversed(events):
        event()
    taken = loop.take()
    assert (taken.elements, taken.took_slow_path) == ([2, 3], True)
