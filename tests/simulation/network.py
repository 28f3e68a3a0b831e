"""Connections, which keep their order and may break, and calls, which may be lost, repeated and overtaken."""

import collections

from dataservice.errors import DeadlineExceeded, Unavailable

# The others lease splits or make a job client, and gRPC delivers a call at most once.
_REPEATABLE_CALLS = {"WorkerHeartbeat", "WorkerUpdate", "GetTasks", "JoinSession", "ClaimSplits"}


class Network:
    def __init__(self, world):
        self.world = world
        self.dispatcher = None
        self.workers = {}
        """By address."""
        self.connections = []
        self.is_faulty = True
        self.usual_delay = world.rng.choice([0.0002, 0.002, 0.01])
        self.loss = world.rng.choice([0, 0, 0.005, 0.03])
        self.repetition = world.rng.choice([0, 0.05])

    def delay(self):
        rng = self.world.rng
        if self.is_faulty and rng.random() < 0.02:
            return rng.random() * 0.4
        return rng.random() * self.usual_delay

    def repeats(self):
        return self.is_faulty and self.world.chance(self.repetition)

    def _loses(self):
        return self.is_faulty and self.world.chance(self.loss)

    def call(self, caller, method, request, timeout, done):
        """`done` gets the response or an error, once."""
        call = Call(self, caller, method, copy_of(request), done)
        caller.after(timeout, call.finish, DeadlineExceeded("the dispatcher did not answer in time"))
        if not self.dispatcher.is_alive or self._loses():
            call.fail()
            return call
        self.dispatcher.calls[call] = None
        self.dispatcher.after(self.delay(), self.dispatcher.receive, call)
        if method in _REPEATABLE_CALLS and self.repeats():
            repeated = Call(self, caller, method, copy_of(request), lambda _: None)
            self.dispatcher.after(self.delay(), self.dispatcher.receive, repeated)
        return call

    def answer(self, call, response):
        if self._loses():
            call.fail()
        else:
            call.caller.after(
                self.delay(), call.finish, response if isinstance(response, Exception) else copy_of(response)
            )


class Call:
    def __init__(self, network, caller, method, request, done):
        self._network = network
        self.caller = caller
        self.method = method
        self.request = request
        self._done = done

    def fail(self):
        self.caller.after(self._network.delay(), self.finish, Unavailable("cannot reach the dispatcher"))

    def finish(self, answer):
        done = self._done
        self._done = None
        if done is not None:
            self._network.world.note(self.caller, self.method, "answered", answer)
            done(answer)


class Pipe:
    """One direction of a connection."""

    def __init__(self, network, receiver, on_message, on_closed):
        self._network = network
        self._receiver = receiver
        self._on_message = on_message
        self._on_closed = on_closed
        self._under_way = collections.deque()
        self._last_arrival = 0.0
        self.is_closed = False

    def send(self, message, on_loss=None):
        if self.is_closed:
            if on_loss is not None:
                on_loss()
            return
        self._under_way.append((message, on_loss))
        self._schedule(self._network.delay(), self._deliver)

    def _schedule(self, delay, action):
        world = self._network.world
        self._last_arrival = max(self._last_arrival, world.now + delay)
        world.at(self._last_arrival, self._receiver, action)

    def _deliver(self):
        if self._under_way:
            self._on_message(self._under_way.popleft()[0])

    def close(self, noticed_after=0.0):
        """The receiver gets what is under way, and then notices."""
        if not self.is_closed:
            self.is_closed = True
            self._schedule(self._network.delay() + noticed_after, self._on_closed)

    def lose_messages(self, kept=0):
        while len(self._under_way) > kept:
            _, on_loss = self._under_way.pop()
            if on_loss is not None:
                on_loss()

    def cut(self):
        """The latest messages are lost, and the receiver may take long to notice."""
        rng = self._network.world.rng
        self.lose_messages(kept=rng.randrange(len(self._under_way) + 1))
        self.close(noticed_after=rng.choice([0, 0, 1.5]))


def copy_of(message):
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
