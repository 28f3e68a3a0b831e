from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dispatcher.locality import Preference


class Loop:
    def __init__(self):
        self.preference, self._sums = Preference(), pb.JobOverview()

    def run(self, waiting, busy_executors, near_executors=4):
        """For one window. Returns whether only the near workers get work now."""
        self._sums.usage.running_seconds += 2
        self._sums.usage.waited_seconds += 2 * waiting
        self._sums.busy_seconds += 2 * busy_executors
        self.preference.observe(pb.JobOverview.FromString(self._sums.SerializeToString()), 1, near_executors)
        return self.preference.near_only


def test_near_workers_get_all_the_work_only_while_they_suffice():
    loop = Loop()
    assert not loop.run(waiting=0.5, busy_executors=1)
    assert not loop.run(waiting=0, busy_executors=3)
    assert loop.run(waiting=0, busy_executors=2)
    assert not loop.run(waiting=0, busy_executors=2, near_executors=0)


def test_each_failed_try_doubles_the_time_to_the_next():
    loop, near_only, tries = Loop(), False, []
    for window in range(40):
        near_only = loop.run(waiting=0.2 if near_only else 0, busy_executors=1)
        tries += [window] * near_only
    assert tries == [0, 3, 8, 17, 34]
