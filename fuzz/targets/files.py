"""Whole files, read as a user reads them: tar, TFRecord, .npy and .npz."""

import gzip
import io
import itertools
import re
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from support import record_files

from dataservice import Dataset
from dataservice.sources import tar, tfrecord, webdataset  # noqa: F401  (atheris sees what is imported now)
from dataservice.sources.formats import npy  # noqa: F401  (atheris sees what is imported now)
from fuzz.target import Target
from fuzz.targets.records import seal_tfrecord, tfrecord_seeds

_ELEMENTS = 100  # a sound file of empty rows may have any number


def _reader(source):
    def parse(data):
        """Half of the inputs are compressed, and so read as a stream."""
        Path("input").write_bytes(gzip.compress(data, 1, mtime=0) if sum(data) % 2 else data)
        list(itertools.islice(source("input"), _ELEMENTS))

    return parse


def _tar_seeds():
    folder = tarfile.TarInfo("folder")
    folder.type = tarfile.DIRTYPE
    members = [folder, ("a.txt", b"text"), ("a.cls", b"1"), ("folder/" * 16 + "b.txt", b"x" * 20)]
    formats = tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    archives = [record_files.tar(members, format).rstrip(b"\0") for format in formats]
    return [archive + bytes(-len(archive) % tar.BLOCK + 2 * tar.BLOCK) for archive in archives]


def _seal_tar(data):
    archive = bytearray(data)
    for at in range(0, len(archive) - tar.BLOCK + 1, tar.BLOCK):
        if archive[at + 257 : at + 262] == b"ustar":
            archive[at + 148 : at + 156] = b" " * 8
            archive[at + 148 : at + 155] = b"%06o\0" % sum(archive[at : at + tar.BLOCK])
    return bytes(archive)


def _npy_seeds():
    fields = np.dtype([("a", "u1"), ("b", ">f4", (2,)), ("c", [("d", "U1")])])
    arrays = [np.arange(6).reshape(3, 2), np.ones((3, 2), ">f2", "F"), np.zeros(3, fields), np.array(["ab", "c", ""])]
    arrays += [np.zeros((3, 0)), np.zeros(3, [("字", "i2")])]
    files = [io.BytesIO() for _ in arrays]
    for file, array in zip(files, arrays, strict=True):
        np.save(file, array)
    return [file.getvalue() for file in files]


def _seal_npy(data):
    """It has no checksum, but its header has a length."""
    length = struct.Struct("<H" if data[6:7] == b"\1" else "<I")
    end = re.search(rb" \n", data[8 + length.size : 1 << 15])
    return data if end is None else data[:8] + length.pack(end.end()) + data[8 + length.size :]


def _zipped(members, method):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number, member in enumerate(members):
            archive.writestr(zipfile.ZipInfo(f"{number}.npy"), member, method)
    return file.getvalue()


def _npz_seeds():
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2
    return [_zipped(_npy_seeds()[:2], method) for method in methods]


_parse_npy = _reader(Dataset.from_npy)


def _parse_member(data):
    """Zipping it after the damage gets past ZIP's checksum."""
    _parse_npy(_zipped([data], zipfile.ZIP_DEFLATED if sum(data) % 4 > 1 else zipfile.ZIP_STORED))


_TAR_WORDS = [b"x", b"L", b"K", b"S", b"g", b"77777777777", b"\x80", b"-1", b"10 size=9\n", b"11 size=-1\n", b"/", b"."]
_NPY_WORDS = [b"0", b"-", b"9" * 10, b"9" * 19, b"True", b"None", b"()", b"[]", b"{}", b"''", b",", b"(2,)", b"0, "]
_NPY_WORDS += [b"O", b"V", b"U", b"S0", b"T", b"M8", b"2i", b"1, " * 70]

TARGETS = {
    "tar": Target(_reader(Dataset.from_webdataset), _tar_seeds, 250, _seal_tar, _TAR_WORDS),
    "tfrecord-file": Target(_reader(Dataset.from_tfrecord), tfrecord_seeds, 100, seal_tfrecord),
    "npy": Target(_parse_npy, _npy_seeds, 300, _seal_npy, _NPY_WORDS),
    "npz-member": Target(_parse_member, _npy_seeds, 100, _seal_npy, _NPY_WORDS),
    "npz": Target(_parse_npy, _npz_seeds, 200, words=[b"\x01\x00", b"\x0c\x00", b"\x0e\x00", b"\xff" * 4]),
}
