import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataservice import errors
from dataservice._native.link import Link, crc32c


def wire_bytes(head, payload):
    near, far = socket.socketpair()
    with far:
        link = Link(near)
        link.send(head, payload)
        link.close()
        return far.makefile("rb").read()


def link_that_receives(data):
    near, far = socket.socketpair()
    with far:
        far.sendall(data)
    return Link(near)


def test_crc32c_matches_its_published_check_values():
    assert crc32c(b"123456789") == 0xE3069283
    assert crc32c(bytes(32)) == 0x8A9136AA


@given(st.integers(0, 40_000), st.integers(0, 40_000))
def test_crc32c_is_the_same_in_pieces_and_without_the_instruction(size, cut):
    data = np.random.default_rng(size).bytes(size)
    assert crc32c(data) == crc32c(data[cut:], crc32c(data[:cut])) == crc32c(data, portable=True)


def test_messages_of_any_size_arrive_whole_and_in_order():
    sender, receiver = map(Link, socket.socketpair())
    sizes = [0, 1, 300_000, 290_000, 5, 3_000_000, 0, 1 << 18]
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
