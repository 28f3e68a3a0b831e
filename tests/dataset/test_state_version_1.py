"""States that users have stored. They hold the names of steps and of their fields. Never change what is expected."""

import itertools
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from dataservice import Dataset

STORED = json.loads(Path(__file__).with_name("states_version_1.json").read_text())


def odd(x):
    return x % 2


def tokens(x):
    return [x] * (x % 5)


def plain(element):
    element = element["tokens"] if isinstance(element, dict) else element[0] if isinstance(element, tuple) else element
    return np.asarray(element).tolist()


RANGE = Dataset.range(3, 900, 2).shuffle(seed=4)
STREAM = Dataset.from_shards([(0, 90), (100, 107), (200, 290)], lambda span: range(*span)).shuffle(20)
ARRAYS = Dataset.from_arrays(np.arange(200)).map(int).ignore_errors(limit=3).skip(2).take(150).repeat(2)
LISTED = Dataset.from_sequence(list(range(99))).flat_map(tokens).map_split(list).resplit(5).shard(2, 1)
INDEXED = RANGE.random_map(lambda x, rng: x + int(rng.integers(9))).batch(2).unbatch().batch(3, drop_remainder=True)
JOINED = Dataset.mix([ARRAYS, LISTED.with_options(seed=2)], [2, 1]).concatenate(RANGE).zip(STREAM.enumerate())
PIPELINES = {
    name: (dataset, dataset)
    for name, dataset in {
        "indexed": INDEXED,
        "packed": STREAM.filter(odd).map(tokens).pack(8, mode="fit").with_options(split_size=16),
        "padded": RANGE.map(tokens).padded_batch(2, pad_value=-1),
        "buckets": RANGE.bucket_by_length(odd, [1], 2, collate=sum),
        "joined": JOINED.with_options(epoch=3),
    }.items()
}
PIPELINES["changed"] = (
    Dataset.mix({"a": STREAM, "b": ARRAYS, "c": RANGE}).batch(4),
    Dataset.mix({"c": RANGE, "a": STREAM, "d": LISTED}, [1, 3, 1]).batch(3),
)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_state_of_version_1_resumes(name):
    loader = PIPELINES[name][1].distribute(executors=0)
    loader.load_state_dict(STORED[name]["state"])
    assert [plain(element) for element in itertools.islice(loader, 3)] == STORED[name]["next"]


def files(folder):
    """Of an indexed and of a streamed source, with the same bytes on any machine."""
    text = "".join(f"{number}\n" for number in range(99)).encode()
    (folder / "plain.txt").write_bytes(text)
    header, trailer = b"\x1f\x8b\x08" + bytes(7), struct.pack("<II", zlib.crc32(text), len(text))
    (folder / "packed.gz").write_bytes(header + struct.pack("<BHH", 1, len(text), 0xFFFF ^ len(text)) + text + trailer)
    return Dataset.from_csv(folder / "plain.txt", names=["n"]).zip(Dataset.from_jsonl(folder / "packed.gz"))


def test_a_state_of_version_1_over_files_resumes(tmp_path):
    loader = files(tmp_path).distribute(executors=0)
    loader.load_state_dict(STORED["files"]["state"])
    assert next(iter(loader)) == ({"n": "40"}, 40)
