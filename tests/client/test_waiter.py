"""Only the time in which the program ran counts as a wait."""

from types import SimpleNamespace

import pytest
from support.fake_job import FakeJob

from dataservice import Dataset, errors
from dataservice.client import waiter
from dataservice.dataset.dataset import plan_of


def test_a_suspension_brings_neither_the_timeout_nor_a_warning(monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0)
    sleeps = [3600]

    def sleep(seconds):
        clock.now += sleeps.pop() if sleeps else seconds

    monkeypatch.setattr(waiter, "time", SimpleNamespace(monotonic=lambda: clock.now))
    waiting = waiter.Waiter(FakeJob(plan_of(Dataset.range(9))), timeout=10)
    waiting.readers.wakeup = SimpleNamespace(wait=sleep)
    with pytest.raises(errors.DeadlineExceeded):
        waiting.until(lambda: None)
    assert clock.now == pytest.approx(3610, abs=0.1)
    assert not caplog.records
