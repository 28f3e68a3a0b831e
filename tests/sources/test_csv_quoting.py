"""Quotation marks that enclose fields, and those that are plain text."""

import csv
import gzip
import io
import pickle
import random

import pytest

import dataservice as ds
from dataservice.sources import csv as csv_source

SENTENCES = ["plain", "one, two", 'a 12" record', '"Stop" he said', '"We left', 'he said "go"', '"Hello"', 'came."']


def plain(texts, delimiter="\t"):
    return f"text{delimiter}n\n" + "".join(f"{text}{delimiter}{n}\n" for n, text in enumerate(texts))


def quoted(texts, delimiter="\t", quoting=csv.QUOTE_MINIMAL):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
    writer.writerows([("text", "n"), *((text, n) for n, text in enumerate(texts))])
    return file.getvalue()


def texts_of(write, text, encoding="utf-8", **options):
    """They must be the same as a stream, and by index in a process that has not cut the file."""
    data = text.encode(encoding)
    indexed = pickle.loads(pickle.dumps(ds.Dataset.from_csv(write(data), **options)))
    assert list(indexed) == list(ds.Dataset.from_csv(write(gzip.compress(data)), **options))
    return [row["text"] for row in indexed]


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("rows_before", [0, 30])
@pytest.mark.parametrize(
    "texts",
    [['"Stop" he said'], ['"We left', "early"], ['a 12" record', '"Hello"'], ['"', "x"], SENTENCES],
    ids=["quoted word", "never closed", "inches", "lone", "all"],
)
def test_plain_quotes_stay_in_the_text(write, delimiter, rows_before, texts):
    texts = ["plain"] * rows_before + texts
    assert texts_of(write, plain(texts, delimiter)) == texts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("written", [plain, quoted])
def test_the_first_quote_may_come_long_after_the_start(write, small_blocks, encoding, line_end, written):
    texts = ["é"] * 100 + SENTENCES + ["plain", '"Hello"']
    text = line_end.join(written(texts).splitlines())
    assert texts_of(write, text, encoding) == texts


def test_any_file_of_either_kind_is_read_rightly_or_asked_about(write):
    rng = random.Random(0)
    asked = 0
    for _ in range(60):
        texts = ["plain"] * rng.choice([1, 25]) + rng.choices(SENTENCES, k=rng.randrange(1, 9))
        try:
            assert texts_of(write, plain(texts)) == texts
        except ds.errors.InvalidArgument:
            asked += 1
        texts += rng.choices(["two\nlines", "a\tb", "", '"'], k=rng.randrange(3))
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        assert texts_of(write, quoted(texts, quoting=quoting)) == texts
    assert asked < 10


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('text\tn\nplain\t0\n"one, two"\t1\n', {}, ["plain", "one, two"]),
        ('"a"\t0\n"b"\t1\nNA\t2\n', {"names": ["text", "n"]}, ["a", "b", "NA"]),
        ('Prices\n\ntext\tn\n"Stop" he said\t0\n"We\t1\n', {}, ['"Stop" he said', '"We']),
        ('"Stop" he said\t0\nb\t1\n', {"names": ["text", "n"]}, ['"Stop" he said', "b"]),
        ('text\t"a" b\nc\t0\n', {}, ["c"]),
    ],
    ids=["as Excel saves", "all text enclosed", "title", "no header", "in the header"],
)
def test_other_writers_files_are_recognised(write, text, options, expected):
    assert texts_of(write, text, **options) == expected


def test_a_tsv_file_of_one_column_is_not_split_at_commas(write):
    path = write('text\n"Stop" he said\none, two\nend\n', "a.tsv")
    assert [row["text"] for row in ds.Dataset.from_csv(path)] == ['"Stop" he said', "one, two", "end"]


@pytest.mark.parametrize(
    ("texts", "enclosed"),
    [(["a", '"We left', 'came."'], ["a", "We left\t1\ncame."]), (["a", '"Hello"'], ["a", "Hello"])],
)
def test_a_file_that_fits_both_readings_needs_the_option(write, texts, enclosed):
    with pytest.raises(ds.errors.InvalidArgument, match=r'Pass quoting="minimal" .* or quoting="none"'):
        ds.Dataset.from_csv(write(plain(texts)))
    assert (
        texts_of(write, plain(texts), quoting="none") == texts_of(write, plain(texts), quoting=csv.QUOTE_NONE) == texts
    )
    assert texts_of(write, plain(texts), quoting="minimal") == enclosed


def test_a_quoted_file_that_is_cut_short_stays_quoted(write):
    texts = ['say "a"'] * 5
    dataset = ds.Dataset.from_csv(write(quoted(texts) + '"say ""a\t'))
    assert [row["text"] for row in dataset.ignore_errors(limit=1)] == texts


def test_with_commas_quotes_enclose_fields_unless_the_option_says_otherwise(write):
    text = plain(["a", '"Stop" he said', "b"], ",")
    with pytest.raises(ds.errors.DataLoss, match=r'line 3: .*quoting="none"'):
        list(ds.Dataset.from_csv(write(text)))
    assert texts_of(write, text, quoting="none") == ["a", '"Stop" he said', "b"]


@pytest.mark.parametrize("quoting", ["all", 2, True, None])
def test_an_unknown_quoting_is_refused(write, quoting):
    with pytest.raises(ds.errors.InvalidArgument, match="quoting"):
        ds.Dataset.from_csv(write("a\n"), quoting=quoting)


def test_a_stored_reader_without_the_option_reads_as_it_did(write):
    kind = csv_source.Csv.__new__(csv_source.Csv)
    vars(kind).update(delimiter=None, names=None, skip_lines=0, encoding=None)
    dataset = ds.Dataset._from_source(csv_source.records.source(kind, write(plain(["a", '"Hello"'])), None))
    assert [row["text"] for row in dataset] == ["a", "Hello"]
