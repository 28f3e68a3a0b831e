from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dataservice import errors
from dataservice._native.link import crc32c
from dataservice._protos.worker_pb2 import GetElementChunk
from dataservice.rpc.grpc_link import ServerLink, data_chunk, data_of

MEGABYTE = 1 << 20


@pytest.mark.parametrize("size", [1, 127, 128, 16_383, 16_384, MEGABYTE, 2 * MEGABYTE - 1, 2 * MEGABYTE])
def test_a_chunk_is_what_protobuf_would_write_and_is_read_without_a_copy(size):
    data = np.random.default_rng(size).bytes(size)
    chunk = data_chunk(memoryview(data))
    assert chunk == GetElementChunk(data=data, checksum=crc32c(data)).SerializeToString()
    assert data_of(chunk) == data
    assert data_of(chunk).obj is chunk


def test_a_chunk_in_another_layout_is_read_too():
    fields = GetElementChunk(checksum=crc32c(b"data")), GetElementChunk(data=b"data")
    assert data_of(b"".join(field.SerializeToString() for field in fields)) == b"data"


def test_any_flipped_bit_or_cut_in_a_chunk_is_noticed():
    chunk = data_chunk(memoryview(bytes(range(200))))
    number = int.from_bytes(chunk, "little")
    flipped = [(number ^ 1 << bit).to_bytes(len(chunk), "little") for bit in range(8 * len(chunk))]
    for damaged in flipped + [chunk[:size] for size in range(len(chunk))]:
        with pytest.raises(errors.DataLoss):
            data_of(damaged)


def test_a_send_lasts_until_its_payload_has_been_copied():
    link, payload = ServerLink(iter(())), bytearray(np.random.default_rng(0).bytes(2 * MEGABYTE + 5))
    chunks, expected = link.chunks(), bytes(payload)
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(link.send, b"head", memoryview(payload))
        first, parts = GetElementChunk.FromString(next(chunks)), [next(chunks), next(chunks)]
        early = sent.done()
        parts.append(next(chunks))
        sent.result()
    assert not early
    assert (first.response, first.payload_bytes) == (b"head", len(payload))
    assert b"".join(map(data_of, parts)) == expected


def test_no_more_of_a_payload_goes_out_once_its_send_has_failed():
    link = ServerLink(iter(()))
    chunks = link.chunks()
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(link.send, b"head", memoryview(bytes(3 * MEGABYTE)))
        next(chunks)
        link.close()
        assert isinstance(sent.exception(), errors.Unavailable)
    assert list(chunks) == []


def test_a_refusal_goes_out_although_the_link_is_closed_behind_it():
    link = ServerLink(iter(()))
    link.send(b"refusal")
    link.close()
    assert [GetElementChunk.FromString(chunk).response for chunk in link.chunks()] == [b"refusal"]
