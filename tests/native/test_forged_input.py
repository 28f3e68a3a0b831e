"""Input whose checksums hold and whose contents make no sense, of the kinds that fuzz/run has found."""

import dataclasses
import gzip
import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from support.equality import assert_same
from support.frames import decode, encode

import dataservice as ds
from dataservice._native import example
from dataservice._native.frame import Frame
from dataservice._protos.journal_pb2 import Update
from dataservice.dispatcher import journal_format
from dataservice.errors import DataLoss, InvalidArgument

STR, BYTES, LIST, DICT, ARRAY, SCALAR = (bytes([tag]) for tag in (5, 6, 8, 9, 12, 13))


@dataclasses.dataclass(slots=True)
class Slotted:
    field: int


def forged(element, old, new):
    data = bytes(encode([element]).data)
    assert (data.count(old), len(old)) == (1, len(new))
    return decode(Frame(data.replace(old, new)))


@pytest.mark.parametrize("name", [STR + b"\5other", BYTES + b"\5field"])
def test_a_field_that_does_not_fit_its_dataclass_is_damage(name):
    with pytest.raises(DataLoss, match="do not fit Slotted"):
        forged(Slotted(1), STR + b"\5field", name)


@pytest.mark.parametrize(("array", "dtype"), [(np.array("a"), b"\x10\0"), (np.ones(2, bool), b"\0\1\2")])
def test_a_scalar_that_is_no_number_is_damage(array, dtype):
    with pytest.raises(DataLoss, match="not one number"):
        forged([array], LIST + b"\1" + ARRAY + dtype, LIST + b"\1" + SCALAR + dtype)


@pytest.mark.parametrize("name", [b"bfloat17", b"__name__", b"cfloat\0\0"])
def test_a_tensor_of_an_unknown_dtype_is_damage(name):
    torch = pytest.importorskip("torch")
    with pytest.raises(DataLoss, match="cannot make a tensor"):
        forged(torch.ones(3, dtype=torch.bfloat16), b"bfloat16", name)


def field(tag, data):
    size = bytes(len(data) >> shift & 127 | (128 if shift < 28 else 0) for shift in range(0, 35, 7))
    return bytes([tag]) + size + data


def test_a_feature_in_many_parts_is_joined_once(monkeypatch):
    joins, concatenate = [], np.concatenate
    monkeypatch.setattr(np, "concatenate", lambda parts: joins.append(len(parts)) or concatenate(parts))
    numbers, strings = b"\x1a\x02\x08\x07", b"\x0a\x03\x0a\x01a"
    entries = [field(0x0A, b"n") + field(0x12, numbers * 2) * 500, field(0x0A, b"s") + field(0x12, strings) * 1000]
    steps = field(0x0A, b"l") + field(0x12, field(0x0A, numbers * 2)) * 2
    parsed = example.parse(
        field(0x0A, b"".join(field(0x0A, entry) for entry in entries)) + field(0x12, field(0x0A, steps))
    )
    assert joins == [1000, 2, 2]
    assert_same(parsed, {"n": np.full(1000, 7), "s": [b"a"] * 1000, "l": [np.full(2, 7)] * 2})


def test_an_update_that_is_longer_than_its_record_is_damage():
    journal = bytearray(journal_format.encode_start([Update(add_worker={"worker_id": 1}).SerializeToString()]))
    journal[44] += 1
    struct.pack_into("<I", journal, 36, zlib.crc32(journal[44:]))
    struct.pack_into("<I", journal, 40, zlib.crc32(journal[16:40]))
    with pytest.raises(DataLoss, match="offset 16: an update is longer than its record"):
        journal_format.replay(bytes(journal), "journal")


@pytest.fixture
def from_npy(tmp_path):
    def from_npy(data):
        (tmp_path / "forged").write_bytes(data)
        return ds.Dataset.from_npy(tmp_path / "forged")

    return from_npy


def npy(descr="'<i4'", shape="(2,)", data=bytes(16)):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "header",
    [
        {"descr": "()"},
        {"descr": "{[]: 1}"},
        {"descr": "'(2,)i4'"},
        {"shape": "(True,)"},
        {"shape": f"({10**19}, 0)"},
        {"shape": f"(2, 0, {2**55}, {2**55})"},
        {"shape": "(" + "1," * 70 + ")"},
        {"shape": "-" * 9000 + "1"},
    ],
)
def test_a_header_that_describes_no_array_is_damage(from_npy, header, pack):
    with pytest.raises(DataLoss, match="forged is truncated, damaged or not a NumPy file"):
        from_npy(pack(npy(**header)))


def test_a_string_that_is_not_unicode_fails_its_row_alone(from_npy):
    data = npy("'<U1'", "(3,)", b"a\0\0\0" + b"\xff" * 4 + b"c\0\0\0")
    with pytest.raises(DataLoss, match="forged, row 1: a string is not Unicode"):
        list(from_npy(data))
    assert list(from_npy(data).ignore_errors()) == ["a", "c"]
    with pytest.raises(DataLoss, match=r"forged, from row 0 on.*not Unicode"):
        list(from_npy(gzip.compress(data)))


ENTRY, END, MEMBER = b"PK\1\2", b"PK\5\6", b"x.npy"


@pytest.mark.parametrize(
    ("method", "mark", "offset", "value", "error", "message"),
    [
        (zipfile.ZIP_STORED, ENTRY, 8, b"\1", InvalidArgument, "'x' in .*forged is encrypted"),
        (zipfile.ZIP_STORED, END, 17, b"\x7f", DataLoss, "'x.npy' is damaged: it lies outside"),
        (zipfile.ZIP_STORED, ENTRY, 20, b"\0\0\0\1\0\0\0\1", DataLoss, "forged is truncated"),
        (zipfile.ZIP_BZIP2, MEMBER, 5, b"??", DataLoss, "forged is truncated"),
        (zipfile.ZIP_LZMA, MEMBER, 9, b"\xff", DataLoss, "forged is truncated"),
    ],
)
def test_a_forged_archive_is_refused(from_npy, method, mark, offset, value, error, message):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", npy(shape="(9000,)", data=bytes(8000)))
    data = bytearray(file.getvalue())
    start = data.index(mark) + offset
    data[start : start + len(value)] = value
    with pytest.raises(error, match=message):
        from_npy(data)
