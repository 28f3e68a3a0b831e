"""Split files whose checksums hold and whose contents make no sense."""

import struct

import pytest

from dataservice._native.link import crc32c
from dataservice.dataset.snapshot.leaves import Leaves
from dataservice.dataset.snapshot.split_file import SplitFile, SplitWriter
from dataservice.errors import DataLoss

LEAVES = Leaves({}, allow_pickle=False)


def forged(old, new):
    writer = SplitWriter(LEAVES)
    writer.origins = [5]
    head, *blocks = writer.chunks("", [[0, 1, None, "", ""]])
    index = head[12:].replace(old, new, 1)
    data = b"".join([head[:8], struct.pack("<I", crc32c(index)), index, *blocks])
    return SplitFile(lambda size, offset: data[offset : offset + size], len(data), "path", "", LEAVES)


@pytest.mark.parametrize(("old", "new"), [(b"{", b"["), (b"{", b"\xff"), (b"skips", b"holes"), (b"0, 1", b"1001")])
def test_notes_that_cannot_be_read_are_damage(old, new):
    with pytest.raises(DataLoss, match="path is damaged: its notes"):
        forged(old, new)


def test_a_count_that_differs_from_the_origins_is_damage():
    with pytest.raises(DataLoss, match="an origin for each element"):
        forged(b"\1", b"\2").origins()


@pytest.mark.parametrize("text", [b"D'>\x014'", b"D\0", b"D\xff", b"D1+1", b"D()"])
def test_text_that_is_no_dtype_is_damage(text):
    with pytest.raises(DataLoss, match="is not a dtype"):
        LEAVES.loads(text)
