import gzip
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from support.equality import assert_same
from support.record_files import SequenceExample, example, tfrecord

import dataservice as ds
from dataservice._native.example import parse

VALUES = st.one_of(
    st.lists(st.binary(max_size=9), max_size=3),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4).map(lambda numbers: np.array(numbers, np.int64)),
    st.lists(st.floats(width=32, allow_nan=False), max_size=4).map(lambda numbers: np.array(numbers, np.float32)),
)
FEATURES = st.dictionaries(st.text("aé", max_size=2), VALUES, max_size=3)
LISTS = st.dictionaries(st.text("xy", min_size=1, max_size=2), st.lists(VALUES, max_size=3), max_size=2)


@given(examples=st.lists(st.tuples(FEATURES, LISTS, st.booleans()), max_size=4))
def test_examples_read_as_they_were_written(write, small_blocks, examples):
    data = tfrecord(example(*one) for one in examples)
    for stored in (data, gzip.compress(data)):
        assert_same(list(ds.Dataset.from_tfrecord(write(stored))), [{**one[0], **one[1]} for one in examples])


def by_protobuf(payload):
    """What it holds, or None, and whether protobuf would write it just so."""

    def values(feature):
        kind = feature.WhichOneof("kind") or "bytes_list"
        found = list(getattr(feature, kind).value)
        return found if kind == "bytes_list" else np.array(found, np.float32 if kind == "float_list" else np.int64)

    try:
        message = SequenceExample.FromString(payload)
    except DecodeError:
        return None, False
    message.DiscardUnknownFields()
    features = {entry.key: values(entry.value) for entry in message.context.feature}
    lists = {entry.key: list(map(values, entry.value.feature)) for entry in message.feature_lists.feature_list}
    return {**features, **lists}, message.SerializeToString() == payload and not features.keys() & lists.keys()


def test_damaged_payloads_are_refused_or_read_as_protobuf_reads_them():
    rng = random.Random(0)
    features = {"i": np.array([1, -1, 300]), "f": np.float32([0.5, 2]), "b": [b"ab", b""]}
    seeds = [example(features, {"s": list(features.values())}, packed) for packed in (True, False)]
    accepted = 0
    for _ in range(20_000):
        payload = bytearray(rng.choice(seeds) * rng.randint(1, 2))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(payload))
            payload[at : at + rng.choice([0, 1, 1, 1, 2])] = [rng.choice([rng.randrange(256), rng.randrange(32)])]
        expected, canonical = by_protobuf(bytes(payload))
        try:
            found = parse(bytes(payload))
        except ValueError:
            assert not canonical
        else:
            accepted += 1
            assert repr(found) == repr(expected)
    assert accepted > 1000


def test_a_feature_that_comes_in_parts_is_merged():
    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    parts = field(2, field(1, field(1, b"dropped")) + field(3, b"\x08\x01")) + field(2, field(3, field(1, b"\x02")))
    payload = field(1, field(1, parts + field(1, b"n")))
    assert_same(parse(payload), {"n": np.array([1, 2])})
    assert_same(parse(payload), by_protobuf(payload)[0])


def test_a_name_for_both_a_feature_and_a_list_is_refused():
    with pytest.raises(ValueError, match="'a' names both"):
        parse(example({"a": [b"x"]}, {"a": [[b"y"]]}))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_any_damaged_byte_costs_its_record_and_no_other(write, small_blocks, pack):
    payloads = [b"first", b"2" * 40, b"", b"last"]
    starts = [len(tfrecord(payloads[:count])) for count in range(5)]
    for at in range(starts[-1]):
        data, hit = bytearray(tfrecord(payloads)), sum(start <= at for start in starts) - 1
        data[at] ^= 0x10
        dataset = ds.Dataset.from_tfrecord(path := write(pack(data)), parse=False)
        with pytest.raises(ds.errors.DataLoss, match=f"{path}, offset {starts[hit]}: .* fails its checksum"):
            list(dataset)
        assert list(dataset.ignore_errors(limit=1)) == payloads[:hit] + payloads[hit + 1 :]


@pytest.mark.parametrize("size", [22, 33, 36, 40])
def test_a_truncated_file_gives_its_whole_records_and_says_so(write, size):
    elements = iter(ds.Dataset.from_tfrecord(write(tfrecord([b"first", b"last"])[:size]), parse=False))
    assert next(elements) == b"first"
    with pytest.raises(ds.errors.DataLoss, match=r"offset 21: .* truncated"):
        next(elements)


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_length_that_looks_like_compression_is_not_taken_for_it(write, length):
    assert ds.Dataset.from_tfrecord(write(tfrecord([bytes(length), b"x"])), parse=False)[1] == b"x"
