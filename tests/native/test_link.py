import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processes import wait_until

from dataservice import errors
from dataservice._native.link import CRC_METHODS, Link, crc32c


def wire_bytes(head, payload):
    near, far = socket.socketpair()
    with far, ThreadPoolExecutor(1) as thread:
        link, data = Link(near), thread.submit(far.makefile("rb").read)
        link.send(head, payload)
        link.close()
        return data.result()


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def link_that_receives(data):
    near, far = socket.socketpair()
    with far:
        far.sendall(data)
    return Link(near)


def test_crc32c_matches_its_published_check_values():
    assert crc32c(b"123456789") == 0xE3069283
    assert crc32c(bytes(32)) == 0x8A9136AA


@given(st.integers(0, 40_000), st.integers(0, 40_000))
def test_crc32c_is_the_same_in_pieces_and_by_every_method(size, cut):
    data = np.random.default_rng(size).bytes(size)
    for method in CRC_METHODS:
        assert crc32c(data) == crc32c(data[cut:], crc32c(data[:cut], 0, method), method)


@pytest.mark.parametrize("method", CRC_METHODS[1:])
def test_crc32c_agrees_with_the_table_at_every_short_length_and_alignment(method):
    data = memoryview(np.random.default_rng(0).bytes(1400))
    for size in range(1300):
        piece = data[size % 67 :][:size]
        assert crc32c(piece, size, method) == crc32c(piece, size, "table")


@pytest.mark.parametrize("pair", [socket.socketpair, tcp_pair])
def test_messages_of_any_size_arrive_whole_and_in_order(pair):
    sender, receiver = map(Link, pair())
    sizes = [0, 1, 300_000, 290_000, 5, 3_000_000, 0, 1 << 18, 1 << 20, (1 << 20) + 1]
    payloads = [np.random.default_rng(size).bytes(size) for size in sizes]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: [sender.send(b"%d" % len(payload), payload) for payload in payloads])
        received = [receiver.receive(bytearray) for _ in sizes]
    assert [(int(head), bytes(payload or b"")) for head, payload in received] == list(zip(sizes, payloads, strict=True))


def test_a_message_may_come_one_byte_at_a_time():
    near, far = socket.socketpair()
    with far, ThreadPoolExecutor(1) as thread:
        message = thread.submit(Link(near).receive, bytearray)
        for byte in wire_bytes(b"head", b"payload"):
            far.send(bytes([byte]))
        assert message.result() == (b"head", b"payload")


def test_a_large_payload_that_trickles_in_shows_progress_and_holds_up_no_later_message():
    near, far = tcp_pair()
    link, data = Link(near), wire_bytes(b"head", bytes(3_000_000))
    with ThreadPoolExecutor(1) as thread, far:
        message = thread.submit(link.receive, bytearray)
        for start in range(0, 3000, 1000):
            before = link.progress
            far.sendall(data[start : start + 1000])
            wait_until(lambda before=before: link.progress > max(before, 1))
        far.sendall(data[3000:])
        assert message.result() == (b"head", bytes(3_000_000))
        message = thread.submit(link.receive)
        far.sendall(wire_bytes(b"next", None))
        assert message.result() == (b"next", None)


@pytest.mark.parametrize("end", ["cut", "closed", "damaged"])
def test_a_fault_within_a_large_payload_is_reported(end):
    near, far = tcp_pair()
    link, data = Link(near), wire_bytes(b"head", bytes(3_000_000))
    with ThreadPoolExecutor(1) as thread, far:
        message = thread.submit(link.receive, bytearray)
        far.sendall(data[:1000])
        wait_until(lambda: link.progress > 1)
        if end == "damaged":
            far.sendall(b"\1" + data[1001:])
        else:
            (far if end == "cut" else link).close()
        assert isinstance(message.exception(), errors.DataLoss if end == "damaged" else errors.Unavailable)


def test_a_link_knows_whether_bytes_wait_to_be_sent():
    sender, receiver = map(Link, tcp_pair())
    assert sender.unsent == 0
    with ThreadPoolExecutor(1) as thread:
        thread.submit(sender.send, b"head", bytes(50_000_000))
        wait_until(lambda: sender.unsent)
        receiver.receive(bytearray)
    assert sender.unsent == 0
    sender.close()
    assert sender.unsent == 0


def test_any_flipped_bit_is_noticed():
    data = wire_bytes(b"head", b"payload")
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(errors.DataLoss):
            link_that_receives(damaged).receive(bytearray)


def test_a_cut_at_any_byte_is_reported():
    data = wire_bytes(b"head", b"payload")
    for size in range(1, len(data)):
        with pytest.raises(errors.Unavailable, match="middle of a message"):
            link_that_receives(data[:size]).receive(bytearray)


def test_a_payload_is_refused_where_none_is_expected():
    with pytest.raises(errors.ResourceExhausted):
        link_that_receives(wire_bytes(b"head", b"payload")).receive()


def test_closing_ends_a_receive_in_another_thread():
    link, _peer = map(Link, socket.socketpair())
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(link.receive)
        link.close()
        assert isinstance(call.exception(10), errors.Unavailable)


def posting_pair(patience=60):
    near, far = socket.socketpair()
    return Link(near, patience), Link(far)


def heads_until_closed(link):
    heads = []
    with contextlib.suppress(errors.Unavailable):
        while True:
            heads.append(link.receive()[0])
    return heads


@given(st.lists(st.sampled_from(["part", "action", "send", "flush"]), max_size=60))
def test_what_is_posted_arrives_once_and_in_order_with_one_action_to_a_message(moves):
    near, far = posting_pair()
    posted = b""
    for number, move in enumerate(moves):
        if move in ("part", "action"):
            posted += (part := f"{move}{number} ".encode())
            assert near.post(part, move == "action")
        else:
            near.send(b"sent") if move == "send" else near.flush()
    near.close()
    heads = heads_until_closed(far)
    assert b"".join(head for head in heads if head != b"sent") == posted
    assert heads.count(b"sent") == moves.count("send")
    assert all(head.count(b"action") <= 1 for head in heads)
    assert not near.post(b"late")


def test_an_action_leaves_when_the_next_is_posted_with_the_parts_around_it():
    near, far = posting_pair()
    for part, is_action in (b"a", False), (b"B", True), (b"c", False), (b"D", True):
        near.post(part, is_action)
    assert far.receive()[0] == b"aBc"


@pytest.mark.parametrize(("patience", "parts"), [(0, [b"A"]), (60, [b"A", b"b"])])
def test_a_thread_that_waits_to_receive_sends_what_is_posted(patience, parts):
    near, far = posting_pair(patience)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(near.receive)
        for part in parts:
            near.post(part, part.isupper())
        far.send(far.receive()[0])
        assert answer.result()[0] == b"".join(parts)


def test_many_parts_are_cut_into_messages_of_a_bounded_size():
    near, far = posting_pair()
    with ThreadPoolExecutor(1) as thread:
        heads = thread.submit(heads_until_closed, far)
        for _ in range(50_000):
            near.post(bytes(20))
        near.flush()
        near.close()
        sizes = list(map(len, heads.result()))
    assert (sum(sizes), max(sizes) < 70_000) == (1_000_000, True)


def test_a_forked_child_neither_posts_nor_sends_what_its_parent_has_posted():
    near, far = posting_pair()
    near.post(b"once")
    if not (child := os.fork()):
        near.flush()
        os._exit(near.post(b"never"))
    assert os.waitpid(child, 0)[1] == 0
    near.close()
    assert heads_until_closed(far) == [b"once"]


def test_closing_does_not_wait_for_a_peer_that_reads_nothing():
    near, far = posting_pair()
    for _ in range(100):
        near.post(bytes(100_000))
    near.close()
    assert 0 < len(heads_until_closed(far)) < 100
