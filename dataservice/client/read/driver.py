"""The shell around the readers of one epoch. It gives them events and the time, and carries out their commands.

The thread that pulls an epoch's chunks does all of that. Other threads only fill inboxes and set the wake-up.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple, cast

from dataservice.client.read.core import commands
from dataservice.client.read.core.commands import Command
from dataservice.client.read.core.policy import ReadPolicy
from dataservice.client.read.core.reader import ReaderSettings, State, StreamReader
from dataservice.client.read.links import Inbox, Links
from dataservice.client.read.meter import Meter
from dataservice.client.read.wakeup import Wakeup
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks
from dataservice.rpc.connection import Connection

logger = logging.getLogger("dataservice")


class DeferredAck(NamedTuple):
    """`post(message, True)` sends it. The loop calls that itself, to save a call of its own."""

    post: Callable[[bytes, bool], object]
    message: bytes


class EpochReaders:
    """The readers of one epoch that are running. A stage that runs in the client has one for each of its inputs."""

    def __init__(self, links: Links, meter: Meter, clock: Callable[[], float]) -> None:
        self.links = links
        self.meter = meter
        self.clock = clock
        self.wakeup = Wakeup()
        self.drivers: list[ReaderDriver] = []
        self.is_early = False
        """Whether the loop is still in the epoch before."""
        self._has_lost_early_work = False
        self.is_running_ahead = False
        """Whether chunks are pulled ahead of the loop. Readers then only take frames, and their acks are deferred."""
        self.deferred_acks: list[DeferredAck] = []
        self.unflushed: dict[Connection, None] = {}
        self.saw_pickles = False
        """Whether reading an element of any frame so far may run user code."""
        self.bytes = 0
        self.stuck: dict[str, bool] = {}
        """Where the workers last said that executors are, and whether that is in setup()."""

    def read(self, policy: ReadPolicy, settings: ReaderSettings) -> Chunks:
        """The chunks of one stream, with None wherever the caller would have to wait."""
        reader = StreamReader(policy, settings, self.is_early)
        driver = ReaderDriver(reader, self, acks_at_once=bool(settings.budget))
        self.drivers = [*self.drivers, driver]  # a new list, since another thread may be reading the former
        try:
            while not reader.has_ended:
                # In a list, so that this generator does not keep the frame's memory lent while it is suspended.
                taken = [driver.poll()]
                if taken[0] is not None or not reader.has_ended:
                    yield taken.pop()
            reader.finish()
        finally:
            self.drivers = [other for other in self.drivers if other is not driver]
            driver.close()
            self._has_lost_early_work |= reader.has_lost_early_work

    @property
    def are_subscribed(self) -> bool:
        drivers = self.drivers
        return bool(drivers) and all(driver.reader.state is State.READING for driver in drivers)

    @property
    def see_their_ends(self) -> bool:
        drivers = self.drivers
        return bool(drivers) and all(driver.reader.sees_its_end for driver in drivers)

    @property
    def are_steady(self) -> bool:
        return all(driver.is_steady for driver in self.drivers)

    @property
    def have_plain_chunk(self) -> bool:
        return any(driver.reader.has_plain_chunk for driver in self.drivers)

    def deliver_frames(self) -> bool:
        """Returns whether the inboxes held nothing else."""
        return all(driver.deliver_frames() for driver in self.drivers)

    def deliver_events(self) -> None:
        for driver in self.drivers:
            driver.deliver_events()

    def flush_acks(self) -> None:
        """Before a wait, since the workers may need the acks to go on."""
        while self.unflushed:
            self.unflushed.popitem()[0].flush()

    # Early work

    def begin(self) -> None:
        """The loop has come to an epoch that was opened early. It may use no chunk until `is_early_work_valid`."""
        self.is_early = False
        for driver in self.drivers:
            driver.begin()

    def is_early_work_valid(self) -> bool | None:
        """None until every worker has answered."""
        try:
            self.deliver_events()
        except Exception:  # a new reading raises it at its place
            return False
        readers = [driver.reader for driver in self.drivers]
        if self._has_lost_early_work or any(reader.has_lost_early_work for reader in readers):
            return False
        return None if any(reader.is_confirming_early_work for reader in readers) else True


class ReaderDriver:
    """With `acks_at_once`, an ack is sent without delay, since it may free the only room that a worker has."""

    def __init__(self, reader: StreamReader, epoch: EpochReaders, acks_at_once: bool) -> None:
        self.reader = reader
        self._epoch = epoch
        self._links = epoch.links
        self._acks_at_once = acks_at_once
        self._inbox = Inbox(epoch.wakeup)
        self._links_version: object = None

    @property
    def is_steady(self) -> bool:
        """Whether `deliver_events` has nothing to deliver but replies."""
        return self._links.version is self._links_version and self.reader.is_steady(self._epoch.clock())

    def poll(self) -> Chunk | None:
        """The next chunk, if it is here."""
        epoch = self._epoch
        if not epoch.is_running_ahead:
            self.deliver_events()
        now = epoch.clock()
        chunk = self.reader.take(now, only_plain=epoch.is_running_ahead)
        if chunk is None and not (epoch.is_early or epoch.is_running_ahead):
            self.reader.on_waiting(now)
        self._carry_out_commands()
        return chunk

    def deliver_frames(self) -> bool:
        """Empties the inbox as far as it has only frames. Returns whether it is empty."""
        replies = self._inbox.replies
        while replies:
            connection, (response, frame) = replies[0]
            if not self.reader.is_frame_of_stream(response, frame):
                return False
            replies.popleft()
            if frame is not None:
                size = len(frame.data)
                self._epoch.saw_pickles |= not frame.is_plain
                self._epoch.bytes += size
                self._epoch.meter.received(size, connection.transport)
            self.reader.on_frame(connection, response, frame)
        return True

    def deliver_events(self) -> None:
        """Tells the reader all that has happened: replies, changes among the workers, and the time."""
        reader = self.reader
        now = self._epoch.clock()
        # The view is taken first, so the inbox already holds every reply of a connection that the view lacks.
        version = self._links.version
        view = None if version is self._links_version else self._links.view()
        while not reader.has_failed and not self.deliver_frames():
            connection, (response, frame) = self._inbox.replies.popleft()
            reader.on_message(connection, response, frame, now)
            self._carry_out_commands()
        if view is not None and not reader.has_failed:
            self._links_version = version
            retired = [key for key in reader.subscriptions if cast(Connection, key).retired]
            reader.on_workers_changed(view, retired, now)
        reader.tick(now)
        self._carry_out_commands()

    def begin(self) -> None:
        self.reader.begin()
        self._carry_out_commands()

    def close(self) -> None:
        self.reader.close()
        self._carry_out_commands()

    def _carry_out_commands(self) -> None:
        queued = self.reader.commands
        while queued:
            self._carry_out(queued.pop(0))

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, commands.Ack):
            self._ack(cast(Connection, command.connection), command.message)
        elif isinstance(command, commands.Send):
            cast(Connection, command.connection).send(command.request)
        elif isinstance(command, commands.FlushAcks):
            cast(Connection, command.connection).flush()
        elif isinstance(command, commands.Open):
            self._links.inboxes[command.session] = self._inbox
        elif isinstance(command, commands.Close):
            self._links.inboxes.pop(command.session, None)
            self._inbox = Inbox(self._epoch.wakeup)
        elif isinstance(command, commands.Call):
            self._links.call(command, self._epoch.wakeup)
        elif isinstance(command, commands.ReportStuck):
            self._epoch.stuck[command.text] = command.in_setup
        elif isinstance(command, commands.Log):
            logger.log(command.level, "%s", command.text)
        else:
            self._epoch.wakeup.set()

    def _ack(self, connection: Connection, message: bytes) -> None:
        post = connection.post_at_once if self._acks_at_once else connection.post
        self._epoch.unflushed[connection] = None
        if self._epoch.is_running_ahead:
            self._epoch.deferred_acks.append(DeferredAck(post, message))
        else:
            post(message, True)
