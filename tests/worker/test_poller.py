"""The poller's delay for gathering messages, on real links and with a core that only counts."""

import contextlib
import socket
import types

import pytest

from dataservice._native.link import Link
from dataservice.worker import poller

LAST = b"for the link's own thread"


def core_with(busy_executors):
    tasks = types.SimpleNamespace(put_off_advancing=lambda: None, advance_put_off=lambda: None)
    return contextlib.nullcontext(types.SimpleNamespace(tasks=tasks, busy_executors=busy_executors))


@pytest.mark.parametrize(("busy_executors", "delays"), [(2, 0), (96, 1)])
def test_a_links_waiting_messages_are_delivered_before_any_delay(monkeypatch, busy_executors, delays):
    events = []
    monkeypatch.setattr(poller, "time", types.SimpleNamespace(sleep=lambda _: events.append("delay")))

    def deliver(_, message):
        events.append(message)
        return message != LAST

    sender, receiver = map(Link, socket.socketpair())
    messages = [b"ack %d" % number for number in range(50)] + [LAST]
    with contextlib.closing(sender), contextlib.closing(receiver):
        for message in messages:
            sender.send(message)
        with contextlib.closing(poller.Poller(core_with(busy_executors))) as running:
            assert running.receive(receiver, deliver) == LAST
    assert events[: len(messages)] == messages
    assert events.count("delay") == delays
