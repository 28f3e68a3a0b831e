"""Text, JSONL and CSV."""

import contextlib
import csv
import gzip
import io
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataservice as ds

# U+0A0A and U+220D hold the bytes of line ends and quotes in UTF-16.
ALPHABET = 'a é\u0a0a\u220d\U0001f600\u2028",;\r\n'
ENCODINGS = st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
ROWS = [{"name": "Zoë", "price": "1,5"}, {"name": "Bo", "price": "2"}, {"name": "Al", "price": ""}]


def both(write, source, data, **options):
    """The elements, which must be the same by index and as a stream."""
    indexed, streamed = source(write(data), **options), source(write(gzip.compress(data)), **options)
    assert list(indexed) == list(streamed) == [indexed[number] for number in range(len(indexed))]
    return list(indexed)


@given(text=st.text(ALPHABET, max_size=60), encoding=ENCODINGS)
def test_lines_are_those_that_python_reads(write, small_blocks, text, encoding):
    expected = [line.removesuffix("\n") for line in io.StringIO(text, None)]
    assert both(write, ds.Dataset.from_text, f"\ufeff{text}".encode(encoding)) == expected


def test_another_encoding_is_asked_for_and_then_read(write):
    path = write("one\r\ncafé\r\nthree".encode("cp1252"))
    with pytest.raises(ds.errors.DataLoss, match=f"{path}, line 2: byte 4 .* not valid utf-8.* encoding="):
        list(ds.Dataset.from_text(path))
    assert list(ds.Dataset.from_text(path).ignore_errors()) == ["one", "three"]
    assert ds.Dataset.from_text(path, encoding="cp1252")[1] == "café"


def test_utf16_without_a_mark_needs_its_byte_order(write):
    path = write("a\nb".encode("utf-16-be"))
    for encoding in (None, "utf-16"):
        with pytest.raises(ds.errors.InvalidArgument, match="without a byte-order mark"):
            ds.Dataset.from_text(path, encoding=encoding)
    assert list(ds.Dataset.from_text(path, encoding="utf-16-be")) == ["a", "b"]


@pytest.mark.parametrize("encoding", ["nonsense", "cp037", "hex"])
def test_an_unusable_encoding_is_refused(write, encoding):
    with pytest.raises(ds.errors.InvalidArgument, match=encoding):
        ds.Dataset.from_text(write("a"), encoding=encoding)


def test_json_values_read_as_they_were_written_between_blank_lines(write):
    values = [{"a": [1, 2.5, None], "b": "é\u2028"}, [], "text", 2**70, None]
    text = "\r\n \t\r\n\ufeff".join(json.dumps(value, ensure_ascii=False) for value in values)
    assert both(write, ds.Dataset.from_jsonl, text.encode()) == values


def test_json_values_are_those_of_json_loads(write):
    rng = random.Random(0)
    seeds = ['{"a": [1.5e3, -0, -0.0, 0.1234567890123456789012], "a ": "\\ud83d\\ude00\\né"}', "[NaN, 1e308, true]"]
    seeds += [f"[{2**63}, {-(2**63) - 1}, {2**64}, {10**19 * 2}, {10**30}]", '{"k": 1, "k": null}']
    lines = []
    for _ in range(20_000):
        line = rng.choice(seeds)
        at = rng.randrange(len(line))
        lines.append(line[:at] + rng.choice('0189.eE-+"\\,: ud\t\x00\x7f') + line[at + rng.randrange(2) :])
    dataset = ds.Dataset.from_jsonl(write("\n".join(lines))).map(repr).ignore_errors().with_options(split_size=999)
    expected = []
    for line in lines:
        with contextlib.suppress(ValueError):
            expected.append(repr(json.loads(line)))
    assert list(dataset) == expected
    assert 2000 < len(expected) < 18_000


@pytest.mark.parametrize("lines", [["[1", "2]", "3,4"], ['"a', 'b"', "1,2,3"], ["1,2", "[3", "4]"], ["1],[2"]])
def test_lines_that_are_json_only_together_are_refused(write, lines):
    with pytest.raises(ds.errors.DataLoss, match="not JSON"):
        next(iter(ds.Dataset.from_jsonl(write("\n".join(lines)))))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "not JSON"),
        ("{} {}", "More follows"),
        ("[" * 49 + "]" * 49, "nested more than 48"),
        ('{"a":' * 100_000, "nested more than 48"),
    ],
    ids=["cut", "two", "deep", "bottomless"],
)
def test_a_bad_json_line_is_named_and_can_be_skipped(write, line, message):
    dataset = ds.Dataset.from_jsonl(path := write(f"1\n\n{line}\n{'[' * 48 + ']' * 48}\n"))
    with pytest.raises(ds.errors.DataLoss, match=f"{path}, line 3: .*{message}"):
        list(dataset)
    assert len(list(dataset.ignore_errors())) == 2


@given(
    rows=st.lists(st.tuples(st.text(ALPHABET, max_size=8), st.text(ALPHABET, max_size=8).map("x{}".format))),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=ENCODINGS,
)
def test_rows_read_as_they_were_written(write, small_blocks, rows, delimiter, quoting, encoding):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("a", "b"), *rows])
    found = both(write, ds.Dataset.from_csv, f"\ufeff{file.getvalue()}".encode(encoding))
    assert found == [{"a": a, "b": b} for a, b in rows]


@given(text=st.text('a",\n', max_size=14))
def test_any_text_is_refused_or_split_as_pythons_strict_reader_does(write, text):
    dataset = ds.Dataset.from_csv(write(text), delimiter=",", names=["x", "y"])
    try:
        rows = list(csv.reader(io.StringIO(text), strict=True))
    except csv.Error:
        with pytest.raises(ds.errors.DataLoss):
            list(dataset)
    else:
        found = [list(row.values()) for row in dataset.ignore_errors()]
        assert list(filter(any, found)) == [row for row in rows if len(row) == 2 and any(row)]


@pytest.mark.parametrize(
    "text",
    [
        "name;price\nZoë;1,5\nBo;2\nAl;",
        "\n\nname\tprice\rZoë\t1,5\r\t\r  \rBo\t2\rAl\t\r\r",
        "sep=:\nname:price\nZoë:1,5\nBo:2\nAl:\n",
        'name ,price,,\nZoë,"1,5",,\n,,,\nBo,2\nAl,,,\n',
        'name, price\nZoë, "1,5"\nBo,  2\nAl, \n',
    ],
    ids=["semicolons", "blank rows", "declared", "unused columns", "spaced"],
)
def test_what_spreadsheets_save_reads_as_the_clean_file(write, text):
    assert both(write, ds.Dataset.from_csv, text.encode()) == ROWS


@pytest.mark.parametrize("title", ["Prices\n\n", "Prices;\n;\n", "Prices, 2024\nDraft\n", "Prices;;;\n\n"])
def test_a_title_above_the_header_is_passed_over(write, title):
    text = f"{title}name;price\nZoë;1,5\nBo;2\nAl;\n"
    assert both(write, ds.Dataset.from_csv, text.encode()) == ROWS
    assert list(ds.Dataset.from_csv(write(text), skip_lines=2)) == ROWS


def test_what_may_be_a_title_or_the_header_of_one_column_is_asked_about(write):
    path = write("greeting\nhello,world\ngood day,moon\nhi,sun\n")
    with pytest.raises(ds.errors.InvalidArgument, match=f"{path}, line 1: .*If it is a title, pass skip_lines=1"):
        ds.Dataset.from_csv(path)


def test_a_delimiter_that_is_in_doubt_is_asked_for(write):
    path = write("a,b;c\n1,2;3\n")
    with pytest.raises(ds.errors.InvalidArgument, match="Pass delimiter="):
        ds.Dataset.from_csv(path)
    assert list(ds.Dataset.from_csv(path, delimiter=";")) == [{"a,b": "1,2", "c": "3"}]


def test_one_column_and_a_header_alone_are_tables_too(write):
    assert list(ds.Dataset.from_csv(write("text\na;b\nc;d\n"), delimiter=",")) == [{"text": "a;b"}, {"text": "c;d"}]
    assert list(ds.Dataset.from_csv(write("n\n1\n2\n"))) == [{"n": "1"}, {"n": "2"}]
    assert len(ds.Dataset.from_csv(write("a,b\n"))) == 0


def test_each_file_has_its_own_header_unless_names_are_given(write):
    paths = [write("a,b\n1,2\n"), write("b;a\n4;3\n")]
    assert list(ds.Dataset.from_csv(paths)) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
    assert [row["x"] for row in ds.Dataset.from_csv(paths, names=["x", "y"])] == ["a", "1", "b", "4"]


def test_units_and_totals_can_be_left_out_with_skip_lines_and_a_filter(write):
    path = write("item,price\n,EUR\ntea,2\nrice,3\nTotal,5\n")
    rows = ds.Dataset.from_csv(path, names=["item", "price"], skip_lines=2).filter(lambda row: row["item"] != "Total")
    assert [row["item"] for row in rows] == ["tea", "rice"]


def test_a_repeated_name_is_refused(write):
    with pytest.raises(ds.errors.InvalidArgument, match="the name 'a' twice"):
        ds.Dataset.from_csv(write("a,a\n1,2\n"))


@pytest.mark.parametrize(("row", "message"), [("3", "has 1 field "), ("3,4,5", "has 3 fields"), ('"3"x,4', "goes on")])
def test_a_bad_row_is_named_by_its_line_and_can_be_skipped(write, row, message):
    dataset = ds.Dataset.from_csv(path := write(f'a,b\r\n"1\r\n",2\r\n{row}\r\n5,6\r\n'))
    with pytest.raises(ds.errors.DataLoss, match=f"{path}, line 4: .*{message}"):
        list(dataset)
    assert [row["b"] for row in dataset.ignore_errors()] == ["2", "6"]
