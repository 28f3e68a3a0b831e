import collections
import contextlib
import enum
import pickle
import struct
import threading

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.elements import elements
from support.equality import assert_same
from support.frames import ADDRESS, decode, encode, new_writer

from dataservice import errors
from dataservice._native.collate import Collator
from dataservice._native.frame import Frame
from dataservice._native.link import crc32c

MANY = settings(max_examples=4 * settings().max_examples)
SAMPLE = [{"id": 7, "text": "héllo", "x": np.arange(600.0).reshape(2, -1), "more": (None, [1.5, b"ab"])}, np.int8(3)]


@MANY
@given(st.lists(elements, max_size=3))
def test_elements_come_back_bit_for_bit(values):
    frame = encode(values)
    assert_same(decode(frame), values)
    assert frame.address == ADDRESS
    assert [frame.origin(index) for index in range(len(values))] == list(range(100, 100 + len(values)))


@given(st.lists(elements, min_size=1, max_size=4), st.data())
def test_a_selection_holds_those_elements(values, data):
    indices = data.draw(st.lists(st.integers(0, len(values) - 1), max_size=5))
    selected = encode(values).select(9, indices, b"notes", bytearray)
    assert_same(decode(selected), [values[index] for index in indices])
    assert (selected.first_split, selected.notes) == (9, b"notes")


class Colour(enum.IntEnum):
    RED = 1


class Tagged(np.ndarray):
    pass


def test_other_leaves_and_subclasses_keep_their_types():
    values = [
        Colour.RED,
        collections.OrderedDict(a=1),
        np.arange(3).view(Tagged),
        np.array([{"a": 1}, None]),
        np.ones(3000, ml_dtypes.bfloat16),
        np.zeros(2, "U0"),
        np.str_("a"),
        np.zeros(3, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    ]
    if hasattr(np.dtypes, "StringDType"):
        values.append(np.array(["a", "bc"], "T"))
    assert_same(decode(encode(values)), values)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    base = torch.arange(24_000.0).reshape(4, -1)
    values = [base.T, base.bfloat16(), base[0, 0], base > 3, torch.tensor([1 + 2j]).conj(), torch.empty(0, 3)]
    assert_same(decode(encode(values)), values)
    assert decode(encode([torch.ones(2, requires_grad=True)]))[0].requires_grad


def test_large_leaves_are_views_and_small_ones_are_copies():
    frame = encode([{"image": np.zeros(4_000_000, np.uint8), "labels": np.zeros(8192), "id": np.zeros(4)}])
    (element,) = decode(frame)
    memory = np.frombuffer(frame.data, np.uint8)
    assert {key: np.shares_memory(leaf, memory) for key, leaf in element.items()} == {
        "image": True,
        "labels": False,
        "id": False,
    }
    assert all(leaf.flags.writeable for leaf in element.values())


def test_a_batch_that_was_collated_in_the_arena_is_not_copied_again():
    writer, arena = new_writer()
    rows = [{"a": np.full(300_000, row, np.uint8), "b": np.full(900_000, row, np.uint8)} for row in range(4)]
    writer.add(Collator(4, arena).fill(iter(rows)), 0)
    writer.end_split()
    assert 4_800_000 < writer.finish() < 4_801_000
    assert_same(decode(Frame(arena.view())), [{key: np.stack([row[key] for row in rows]) for key in "ab"}])


def test_a_leaf_that_cannot_be_pickled_is_named_and_leaves_the_frame_valid():
    writer, arena = new_writer()
    writer.add(1, 0)
    with pytest.raises(errors.InvalidArgument, match=r"field \['a'\]\[1\] is a lock"):
        writer.add({"a": [np.zeros(999), threading.Lock()]}, 1)
    writer.end_split()
    writer.finish()
    assert decode(Frame(arena.view())) == [1]


def test_an_element_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(errors.InvalidArgument, match="more than 64 levels"):
        encode([loop])


def test_an_element_past_the_frame_limit_is_refused_with_advice():
    with pytest.raises(errors.ResourceExhausted, match=r"4 GiB.*split_size.*from_shards"):
        encode([np.broadcast_to(np.uint8(0), 5 << 30)])


def test_every_truncation_is_refused():
    data = bytes(encode(SAMPLE).data)
    for size in range(len(data)):
        with pytest.raises(errors.DataLoss):
            Frame(data[:size])


def test_a_frame_of_another_version_is_refused_by_name():
    data = bytearray(encode(SAMPLE).data)
    data[4] = 2
    with pytest.raises(errors.FailedPrecondition, match="version 2"):
        Frame(data)


HEADER_BYTES = 96


def index_offset(data):
    return struct.unpack_from("<Q", data, HEADER_BYTES - 16)[0]


def test_any_flipped_bit_of_the_header_or_index_is_noticed():
    data = bytearray(encode(SAMPLE).data)
    for place in [*range(HEADER_BYTES), *range(index_offset(data), len(data))]:
        data[place] ^= 16
        with pytest.raises((errors.DataLoss, errors.FailedPrecondition)):
            Frame(data)
        data[place] ^= 16


def test_forged_lengths_are_refused_and_never_followed():
    original, rng, refused = bytes(encode(SAMPLE).data), np.random.default_rng(0), 0
    index = index_offset(original)
    tags = struct.unpack_from("<Q", original, index)[0]
    for _ in range(20_000):
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            data[rng.integers(*[(12, HEADER_BYTES), (tags, len(data))][rng.integers(2)])] = rng.choice(
                [0, 1, 9, 12, 127, 255]
            )
        struct.pack_into("<I", data, 8, crc32c(data[index:], crc32c(data[12:HEADER_BYTES])))
        refused += 1
        # A forged tag can send bytes to the unpickler, which has errors of its own.
        with contextlib.suppress(errors.DataLoss, errors.FailedPrecondition, EOFError, pickle.UnpicklingError):
            frame = Frame(data)
            decode(frame)
            decode(frame.select(0, list(range(len(frame))), b"", bytearray))
            refused -= 1
    assert 5000 < refused < 20_000


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (SAMPLE, True),
        (pickle.loads(pickle.dumps(np.zeros(3, np.float32))), True),
        (np.zeros(3, ">f4"), False),
        (np.zeros(3, np.dtype("f4", metadata={"unit": "m"})), False),
        (np.zeros(3, np.dtype(("i4", [("low", "i2"), ("high", "i2")]))), False),
        ([1, {2}], False),
    ],
)
def test_a_frame_says_whether_its_elements_hold_pickles(value, plain):
    frame = encode([0, value])
    assert frame.is_plain == frame.select(7, [1], b"", bytearray).is_plain == plain
    if isinstance(value, np.ndarray):
        dtype = decode(frame)[1].dtype
        assert (dtype, dtype.names, dtype.metadata) == (value.dtype, value.dtype.names, value.dtype.metadata)
