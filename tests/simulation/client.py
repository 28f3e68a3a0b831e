"""A training loop over the real readers. It checks each element as it receives it, and again when it lets go of it."""

import collections

from dataservice.client.read.driver import EpochReaders
from dataservice.client.read.epoch_chunks import RemoteEpoch
from dataservice.client.read.meter import Meter
from dataservice.client.read.undelivered import UndeliveredClaims
from dataservice.dataset.run.feeder import SkipLog
from dataservice.dataset.state.resume import Place, place_at, verify
from dataservice.dataset.state.split_log import SplitLog
from simulation.job import SimulatedJob
from simulation.pipelines import FAILED, PlantedError, plain
from simulation.world import Party

_END = object()
_STUCK_SECONDS = 1.0


class _Epoch:
    def __init__(self, client, origin):
        job = client.job
        plan = client.pipeline.plan
        self.origin = origin
        self.readers = EpochReaders(job.links, Meter(client.world.clock), client.world.clock)
        job.links.wakeups.add(self.readers.wakeup)
        self.position = origin.position
        """Of the next round. A loop that claims splits counts its elements here."""
        self.undelivered = UndeliveredClaims(lambda: self.position) if client.options.claiming else None
        self.log = SplitLog(plan, plan.address(origin.epoch), origin.position, origin.cursor)
        remote = RemoteEpoch(self.readers, job.client, plan, _STUCK_SECONDS, self.undelivered)
        self.chunks = remote.chunks(client.options, self.log, origin.position, SkipLog(quiet=True))
        self.counted = self.log.first_position
        self.elements = collections.deque()
        """This rank's next ones, each as its position, its chunk's content and its index there."""
        self.end = None
        """`_END`, or the error that follows the elements."""
        self._share = client.options.share
        self._links = job.links

    def pull(self):
        """Returns whether it got anywhere."""
        try:
            chunk = next(self.chunks, _END)
        except PlantedError:
            self.end = FAILED
            return True
        if chunk is _END:
            self.end = _END
        elif chunk is not None:
            self._admit(chunk)
        return chunk is not None

    def _admit(self, chunk):
        start = self.counted
        self.counted += chunk.count
        if start <= self.origin.position < self.counted and self.origin.position:
            verify(self.log, self.origin)
        for position in range(max(start, self.origin.position), self.counted):
            if position % self._share.consumers == self._share.index:
                self.elements.append((position, chunk.content, position - start))

    def close(self):
        self.chunks.close()
        self.elements.clear()
        self._links.wakeups.discard(self.readers.wakeup)


class SimulatedClient(Party):
    """`outputs` checks what the loop receives. `before_epoch` is called with the number of each further epoch."""

    def __init__(self, world, network, scenario, name, options, origin):
        super().__init__(world, name)
        self.pipeline = scenario.pipeline
        self.options = options
        self.job = SimulatedJob(network, self, self.pipeline.definition, scenario.creation(), options.claiming)
        self.is_done = False
        self.saved = origin
        """Where the loop would resume."""
        self._scenario = scenario
        self._step_seconds = world.rng.choice([0, 0.002, 0.02])
        self._runs_ahead = not options.claiming and world.chance(0.5)
        self._epoch = None
        self._upcoming = None
        self._confirm_by = None
        self._kept = collections.deque()
        self._most_kept = world.rng.choice([0, 2, 1000])
        self._wait_number = 0
        self._is_waiting = True

    def after_event(self):
        if not self._is_waiting or self.is_done or not self.is_alive:
            return
        if self._epoch is None and self.job.has_tasks:
            self._epoch = _Epoch(self, self.saved)
            self._go_on(self._wait_number)
        elif self._epoch is not None and self._epoch.readers.wakeup.is_set:
            self._schedule(0)

    def _schedule(self, seconds, is_waiting=False):
        self._wait_number += 1
        self._is_waiting = is_waiting
        self.after(seconds, self._go_on, self._wait_number)

    def _go_on(self, wait_number):
        if wait_number != self._wait_number or self.is_done:
            return
        epoch = self._epoch
        epoch.readers.wakeup.is_set = False
        if self._confirm_by is not None and not self._confirm():
            self._schedule(0.05, is_waiting=True)
            return
        epoch = self._epoch
        if not epoch.elements:
            self._post_deferred_acks()
        while not epoch.elements and epoch.end is None:
            if not epoch.pull():
                self._schedule(self.world.rng.choice([0.05, 0.15]), is_waiting=True)
                return
        if epoch.elements:
            self._receive_some()
            self._work_ahead()
            self._schedule(self._step_seconds * self.world.rng.random())
        else:
            self._end_epoch()

    def _receive_some(self):
        epoch = self._epoch
        for _ in range(min(len(epoch.elements), self.world.rng.choice([1, 4, 99]))):
            position, content, index = epoch.elements.popleft()
            value = plain(content[index])
            self.world.note(self, "receives", position, value)
            self._scenario.outputs.check(epoch.origin.epoch, position, value)
            epoch.position += self.options.share.consumers
            self._kept.append((content, index, value))
        self._let_go(self._most_kept)

    def _let_go(self, most_kept):
        while len(self._kept) > most_kept:
            content, index, value = self._kept.popleft()
            assert plain(content[index]) == value, "an element changed while the loop kept it"

    # Ahead of the loop

    def _work_ahead(self):
        epoch = self._epoch
        readers = epoch.readers
        if self._runs_ahead and epoch.end is None and readers.are_steady and readers.deliver_frames():
            readers.is_running_ahead = True
            while readers.have_plain_chunk and len(epoch.elements) < 8 and epoch.end is None and epoch.pull():
                pass
            readers.is_running_ahead = False
        if readers.see_their_ends:
            self._open_next_early()

    def _post_deferred_acks(self):
        acks = self._epoch.readers.deferred_acks
        while acks:
            post, message = acks.pop(0)
            post(message, True)

    def _open_next_early(self):
        following = self._epoch.origin.epoch + 1
        if following == self._scenario.epochs:
            return
        if self._upcoming is None:
            self._upcoming = _Epoch(self, Place(following))
            self._upcoming.readers.is_early = True
        upcoming = self._upcoming
        if not (upcoming.readers.are_subscribed or upcoming.elements or upcoming.end):
            upcoming.pull()

    # Between epochs

    def _end_epoch(self):
        epoch = self._epoch
        self._scenario.outputs.check_end(epoch.origin.epoch, epoch.counted, epoch.end is FAILED)
        self._open_next_early()
        epoch.close()
        self.saved = Place(epoch.origin.epoch + 1)
        if self.saved.epoch == self._scenario.epochs:
            self._let_go(0)
            self.is_done = True
            return
        self._epoch = self._upcoming
        self._upcoming = None
        self.after(self.world.rng.choice([0, 0.05, 0.3]), self._begin_epoch)
        self._wait_number += 1
        self._is_waiting = False

    def _begin_epoch(self):
        self._scenario.before_epoch(self.saved.epoch)
        self._epoch.readers.begin()
        self._confirm_by = self.world.now + 2
        self._schedule(0)

    def _confirm(self):
        """Returns False while the workers have yet to answer."""
        is_valid = self._epoch.readers.is_early_work_valid()
        if is_valid is None and self.world.now < self._confirm_by:
            return False
        self._confirm_by = None
        if not is_valid or self._epoch.end is FAILED:
            self._epoch.close()
            self._epoch = _Epoch(self, self.saved)
        return True

    # Faults

    def kill(self):
        """Returns the place of its latest checkpoint."""
        epoch = self._epoch
        place = self.saved
        if epoch is not None and epoch.origin.position < epoch.position < epoch.counted:
            place = place_at(epoch.log, epoch.position, epoch.origin)
        self.is_alive = False
        for connection in self.job.connections:
            connection.reader_died()
        return place

    def leave_epoch(self):
        """A client that claims splits hands back those that it has not delivered."""
        self.is_done = True
        self._let_go(0)
        if self._epoch is not None:
            unread = self._epoch.undelivered.release()
            self._epoch.close()
            self.job.client.member.hand_back(unread)
