"""What we store ourselves: the dispatcher's journal, and a snapshot's split files."""

import contextlib
import struct
import zlib

from dataservice._native.link import crc32c
from dataservice._protos.journal_pb2 import Update
from dataservice.dataset.snapshot.leaves import Leaves
from dataservice.dataset.snapshot.split_file import SplitFile, SplitWriter
from dataservice.dispatcher import journal_format
from fuzz.target import Target, exact_buffer
from fuzz.targets.frames import LARGE, PLAIN, seal_frame

_RECORD = struct.Struct("<4sQQI")
_ROW = struct.Struct("<QQQQII")
_NAME = "split"
_LEAVES = Leaves({}, allow_pickle=False)


def _journal_seeds():
    changes = [
        {"add_dataset": {"dataset_id": "d", "transient": True}},
        {"add_worker": {"worker_id": 1}},
        {"add_job": {"job_id": 2, "request": {"dataset_id": "d", "job_key": {"name": "n"}}}},
        {"add_client": {"job_client_id": 3, "job_id": 2}},
        {"add_task": {"task_id": 4, "job_id": 2, "worker_id": 1}},
        {"begin_stream": {"job_id": 2, "address": {"epoch": 1}}},
        {"set_claim_table": {"job_id": 2, "claim_table": {"version": 1}}},
        {"set_job_counters": {"job_id": 2, "version": 5}},
        {"drop_client": 3},
        {"drop_worker": 1},
        {"drop_job": 2},
        {"drop_dataset": "d"},
    ]
    updates = [Update(**change).SerializeToString() for change in changes]
    journal = journal_format.encode_start(updates[:3])
    for commit in updates[3:8], updates[8:9]:
        journal += journal_format.encode_record(commit, len(journal))
    return [journal, journal_format.encode_start(updates)]


def _seal_journal(data):
    """Takes each record to reach to the next mark."""
    header, *records = data.split(b"\xd5REC")
    journal = header[:12] + struct.pack("<I", zlib.crc32(header[:12]))
    for payload in (record[_RECORD.size :] for record in records):
        fields = _RECORD.pack(b"\xd5REC", len(journal), len(payload), zlib.crc32(payload))
        journal += fields + struct.pack("<I", zlib.crc32(fields)) + payload
    return journal


def _parse_journal(data):
    state, snapshot_end, end, _ = journal_format.replay(data, "journal")
    assert snapshot_end <= end <= len(data)
    list(state.snapshot())


def _split_seeds():
    seeds = []
    noise = b"".join(struct.pack("<I", zlib.crc32(bytes([byte, 1]) * byte)) for byte in range(250))
    # Noise keeps a block from being compressed, so that mutations reach the frame in it.
    for elements, skips in (PLAIN, [[0, 1, None, "skipped", ""]]), (LARGE * 3, []), ([*PLAIN, noise, noise[::-1]], []):
        with contextlib.closing(SplitWriter(_LEAVES)) as writer:
            for origin, element in enumerate(elements):
                writer.add(element, origin)
            writer.end_split()
            seeds.append(b"".join(writer.chunks(_NAME, skips)))
    return seeds


def _seal_split(data):
    file = bytearray(data)
    with contextlib.suppress(struct.error):
        blocks, notes = struct.unpack_from("<II", file, 16)
        end = 24 + notes + blocks * _ROW.size
        for at in range(24 + notes, end, _ROW.size):
            first, offset, stored_size, size, _, codec = _ROW.unpack_from(file, at)
            stored = bytes(file[offset : offset + stored_size])
            if stored.startswith(b"DSFR"):
                file[offset : offset + stored_size] = stored = seal_frame(stored)
            _ROW.pack_into(file, at, first, offset, stored_size, size, crc32c(stored), codec)
        struct.pack_into("<I", file, 8, crc32c(file[12:end], crc32c(_NAME.encode())))
    return bytes(file)


def _parse_split(data):
    file = SplitFile(lambda size, offset: exact_buffer(data[offset:][:size]), len(data), "path", _NAME, _LEAVES)
    file.verify()
    assert len(file.origins()) == file.count
    list(file)


TARGETS = {
    "journal": Target(_parse_journal, _journal_seeds, 1500, _seal_journal),
    "snapshot": Target(_parse_split, _split_seeds, 1500, _seal_split),
}
