"""A JSON file that is one array of records."""

import gzip
import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataservice as ds
from dataservice.sources import record_format

STRINGS = st.text('a"\\,[]{}\n é\u225c', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(STRINGS, values, max_size=3),
    max_leaves=6,
)
RECORDS = [{"id": number, "tags": ["a", f"t{number}"]} for number in range(4)]
INDENTED = json.dumps(RECORDS, indent=2)


@given(
    items=st.lists(VALUES, max_size=5),
    indent=st.sampled_from([None, 0, 2, "\t"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    block_bytes=st.sampled_from([4, 12, 4096]),
)
def test_items_are_those_of_json_loads(write, monkeypatch, items, indent, line_end, encoding, block_bytes):
    monkeypatch.setattr(record_format, "BLOCK_BYTES", block_bytes)
    data = f" \n{json.dumps(items, indent=indent, ensure_ascii=False)}\n".replace("\n", line_end).encode(encoding)
    indexed = ds.Dataset.from_jsonl(write(data, "a.json"))
    assert list(indexed) == [indexed[number] for number in range(len(indexed))] == items
    assert list(ds.Dataset.from_jsonl(write(gzip.compress(data), "a.json.gz"))) == items


def test_a_remote_array_can_be_indexed(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe(f"{tmp_path}/a.json", INDENTED.encode())
    dataset = ds.Dataset.from_jsonl(f"memory://{tmp_path}/a.json")
    assert (list(dataset), len(dataset), dataset[2]) == (RECORDS, 4, RECORDS[2])
    memory.rm(f"{tmp_path}/a.json")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", "[1, 2]\n[3]\n", [[1, 2], [3]]),
        ("a.json", "[1, 2]\n", [1, 2]),
        ("a.json", '[{"a": 1},\n{"a": 2}]', [{"a": 1}, {"a": 2}]),
        ("a.json", '[\n{"a": 1},\n]', [{"a": 1}]),
        ("a.jsonl", '[{"a": 1}]\n', [[{"a": 1}]]),
        ("a.jsonl", '[\n{"a": 1}\n]', [{"a": 1}]),
        ("download", '[{"a": 1}]', [{"a": 1}]),
        ("part-0", "[1, 2]", [[1, 2]]),
    ],
)
def test_lines_of_arrays_are_told_from_one_array(write, name, text, expected):
    assert list(ds.Dataset.from_jsonl(write(text, name))) == expected


def test_a_damaged_first_line_does_not_make_lines_of_arrays_one_array(write):
    assert list(ds.Dataset.from_jsonl(write("[1, 2\n[3]\n[4]\n[5]\n")).ignore_errors()) == [[3], [4], [5]]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("text", "message", "kept"),
    [
        (INDENTED.replace('"id": 1', '"id": one'), "line 9: it is not JSON", [0, 2, 3]),
        (INDENTED.replace("},", "},,", 1), "line 8: it is not JSON", [0, 1, 2, 3]),
        (INDENTED[:-10], "line 23: .*truncated", [0, 1, 2]),
        (INDENTED[: INDENTED.index("},") + 2], "line 8: .*truncated", [0]),
        (INDENTED + "\n" + INDENTED, "line 30: .*nothing may follow its end", [0, 1, 2, 3]),
        (json.dumps(RECORDS).replace('"id": 1', '"id": one'), "offset 33: it is not JSON", [0, 2, 3]),
    ],
    ids=["bad item", "no item", "cut in an item", "cut between items", "two arrays", "one line"],
)
def test_damage_is_named_and_can_be_skipped(write, small_blocks, pack, text, message, kept):
    dataset = ds.Dataset.from_jsonl(path := write(pack(text.replace("\n", "\r\n").encode())))
    with pytest.raises(ds.errors.DataLoss, match=f"{path}, {message}"):
        list(dataset)
    assert list(dataset.ignore_errors(limit=1)) == [RECORDS[number] for number in kept]


def test_a_lost_character_is_an_error_unless_json_loads_accepts_the_file(write):
    for at in random.Random(0).sample(range(3, len(INDENTED)), 120):
        text = INDENTED[:at] + INDENTED[at + 1 :]
        dataset = ds.Dataset.from_jsonl(write(text))
        try:
            expected = json.loads(text)
        except ValueError:
            with pytest.raises(ds.errors.DataLoss):
                list(dataset)
            assert all(record in RECORDS for record in dataset.ignore_errors())
        else:
            assert list(dataset) == expected


def test_memory_does_not_grow_with_the_array(write):
    item = json.dumps({"text": "a" * 20_000}).encode()
    path = write(b"[" + b",".join([item] * 3000) + b"]")
    tracemalloc.start()
    try:
        assert sum(1 for _ in ds.Dataset.from_jsonl(path)) == 3000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_an_object_of_many_lines_is_refused(write):
    with pytest.raises(ds.errors.InvalidArgument, match=r"spread over many lines.*from_sequence"):
        ds.Dataset.from_jsonl(write(json.dumps({"data": RECORDS}, indent=2)))


def test_an_encoding_whose_characters_hold_brackets_is_refused(write):
    assert list(ds.Dataset.from_jsonl(write('["é"]'.encode("cp1252"), "a.json"), encoding="cp1252")) == ["é"]
    with pytest.raises(ds.errors.InvalidArgument, match="Convert it to UTF-8"):
        ds.Dataset.from_jsonl(write('["表"]'.encode("shift_jis"), "b.json"), encoding="shift_jis")
