"""Parquet as a table: partitions, filters, files that differ, and the index."""

import datetime
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support.equality import assert_same, outcome

import dataservice as ds
from dataservice.sources.tables import parquet_catalog, parquet_indexed


@pytest.fixture
def save(write):
    def save(table, name=None, **options):
        pq.write_table(pa.table(table), path := write(b"", name), **options)
        return path

    return save


@pytest.fixture
def as_if_large(monkeypatch):
    """Only the footers are then consulted."""
    monkeypatch.setattr(parquet_catalog, "_MAX_SURVEYED_BYTES", 0)


@pytest.fixture
def hive(tmp_path):
    table = {"n": range(40), "label": ["a/b", "c d", None, "é"] * 10, "year": [2020] * 20 + [2021] * 20}
    pq.write_to_dataset(pa.table(table), tmp_path / "lr=0.1", ["year", "label"], row_group_size=2)
    return tmp_path / "lr=0.1", pa.table(table)


def by_number(rows):
    return sorted(rows, key=lambda row: row["n"])


def by_index(dataset):
    return [dataset[number] for number in range(len(dataset))]


def source_step(dataset):
    return dataset._step.input.input


def test_folder_names_below_the_given_path_are_columns(hive):
    root, table = hive
    for paths in (root, root / "*/*/*.parquet", iter(sorted(root.rglob("*.parquet")))):
        assert by_number(ds.Dataset.from_parquet(paths)) == table.to_pylist()
    assert list(ds.Dataset.from_parquet(root / "year=2020")[0]) == ["n", "label"]
    assert ds.Dataset.from_parquet(root / "year=2020", columns=["year", "lr"])[0] == {"year": 2020, "lr": "0.1"}
    (batch,) = ds.Dataset.from_parquet(root, columns=["year"]).shuffle().batch(99)
    assert sorted(batch["year"]) == table["year"].to_pylist()


def test_a_key_keeps_leading_zeros_and_yields_to_a_column_of_the_file(save, tmp_path):
    save({"n": [1]}, "d/zip=007/n=5/a.parquet")
    save({"n": [2]}, "d/zip=7/n=5/a.parquet")
    assert list(ds.Dataset.from_parquet(tmp_path / "d")) == [{"n": 1, "zip": "007"}, {"n": 2, "zip": "7"}]


@pytest.mark.parametrize(
    "filters",
    [
        [("n", ">=", 13), ("label", "in", {"a/b", "é"})],
        [[("year", "=", 2021)], [("n", "in", np.array([1, 2]))]],
        [("year", "=", 1999)],
        [("label", "not in", ["é"])],
        pc.field("label").is_null() | (pc.field("n") * 2 == 8),
    ],
)
def test_filters_keep_the_rows_that_pyarrow_keeps(hive, filters):
    root, table = hive
    expected = table.filter(pq.filters_to_expression(filters))["n"].to_pylist()
    rows = ds.Dataset.from_parquet(root, columns=["n"], filters=filters)
    assert by_number(rows) == [{"n": n} for n in expected]
    assert_same(by_index(rows), list(iter(rows)))
    batches = ds.Dataset.from_parquet(root, batch_size=2, filters=filters)
    assert_same(by_index(batches), list(iter(batches)))


def test_filtered_batches_are_full_and_what_is_ruled_out_is_never_read(save, write, tmp_path):
    path = save({"n": range(3000), "odd": [0, 1] * 1500}, "d/part=0/a.parquet", row_group_size=1000)
    data = bytearray(path.read_bytes())
    data[4:200] = bytes(196)
    path.write_bytes(data)
    write(b"damaged", "d/part=1/a.parquet")
    filters = [("part", "=", 0), ("n", ">=", 1000), ("odd", "=", 1)]
    batches = ds.Dataset.from_parquet(tmp_path / "d", batch_size=100, filters=filters)
    assert [batch["n"].tolist() for batch in batches] == np.arange(1001, 3000, 2).reshape(10, 100).tolist()


def test_statistics_do_not_hide_a_nan_from_a_filter(save):
    assert len(ds.Dataset.from_parquet(save({"x": [1.0, np.nan]}), filters=[("x", "!=", 1.0)])) == 1


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("n > 1", "cannot be understood"),
        ([], "cannot be understood"),
        ([("n", "~", 1)], "not a valid operator"),
        ([("m", "=", 1)], r"The columns are \['n'\]"),
        ([("n", "=", "1")], "n is int64"),
    ],
)
def test_a_wrong_filter_is_refused_at_once(save, filters, message):
    with pytest.raises(ds.errors.InvalidArgument, match=message):
        ds.Dataset.from_parquet(save({"n": [1]}), filters=filters)


def test_files_that_differ_give_one_type_for_each_column(save):
    files = [save({"n": [1], "text": [None]}), save({"text": ["a"], "n": [0.5], "added": [7]})]
    expected = [{"n": 1.0, "text": None, "added": None}, {"n": 0.5, "text": "a", "added": 7}]
    assert_same(list(ds.Dataset.from_parquet(files)), expected)
    assert {type(batch["added"]) for batch in ds.Dataset.from_parquet(files, batch_size=1)} == {np.ma.MaskedArray}
    with pytest.raises(ds.errors.InvalidArgument, match=rf"'n' is double in {files[0]}, but large_string in"):
        ds.Dataset.from_parquet([*files, save({"n": ["a"]})])


def test_footers_settle_the_forms_of_a_large_table(save, as_if_large):
    table = {"x": [1, 2, 3, None], "even": [[1, 2]] * 4, "ragged": [[1], [2], [], [3, 4]]}
    path = save(table, row_group_size=2)
    for batch in ds.Dataset.from_parquet(path).shuffle().batch(2):
        assert (type(batch["x"]), batch["even"].shape) == (np.ma.MaskedArray, (2, 2))
        assert type(batch["ragged"]["values"]) is np.ndarray
    (batch,) = ds.Dataset.from_parquet(path, filters=pc.field("x").is_valid()).shuffle().batch(9)
    assert type(batch["x"]) is np.ndarray


def test_a_null_that_no_footer_shows_is_refused_with_the_way_out(save, as_if_large):
    path = save({"x": [1, 2, 3, None], "l": [[1], [2], [3], [None]]}, write_statistics=False, row_group_size=2)
    with pytest.raises(ds.errors.InvalidArgument, match=r"fill_null=\{'x': 0\}"):
        list(ds.Dataset.from_parquet(path, batch_size=2).ignore_errors())
    assert sorted(row["l"].tolist() == [None] for row in ds.Dataset.from_parquet(path).shuffle()) == [0, 0, 0, 1]
    masked = ds.Dataset.from_parquet(path, batch_size=2, fill_null=np.ma.masked)
    assert [batch["x"].mask.tolist() for batch in masked] == [[False, False], [False, True]]


def test_int96_reaches_all_of_sparks_dates_and_keeps_arrows_nanoseconds(save):
    times = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999999), datetime.datetime(1, 1, 1)]
    path = save({"t": times}, use_deprecated_int96_timestamps=True, store_schema=False)
    assert [row["t"].item() for row in ds.Dataset.from_parquet(path)] == times
    path = save({"t": np.array([1], "M8[ns]")}, use_deprecated_int96_timestamps=True)
    assert_same(ds.Dataset.from_parquet(path)[0], {"t": np.datetime64(1, "ns")})


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_int96_that_fastparquet_stores_in_another_unit_gets_its_true_times(tmp_path, unit):
    fastparquet = pytest.importorskip("fastparquet")
    pandas = pytest.importorskip("pandas")
    times = np.array(["2020-03-04T05:06:07", "1950-01-02", "NaT"], "M8[us]")
    frame = pandas.DataFrame({"t": times.astype(f"M8[{unit}]"), "fine": times.astype("M8[ns]")})
    frame["zoned"] = frame["t"].dt.tz_localize("UTC")
    fastparquet.write(str(tmp_path / "times.parquet"), frame, times="int96")
    dataset = ds.Dataset.from_parquet(tmp_path / "times.parquet")
    expected = [dict.fromkeys(frame, time) for time in (times[0], times[1], None)]
    assert_same(list(dataset), expected)
    assert_same(by_index(dataset), expected)


@pytest.mark.parametrize("cache_bytes", ["0", "9000", "100000000"])
def test_the_index_gives_the_streams_elements_whatever_the_cache(save, monkeypatch, cache_bytes):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", cache_bytes)
    path = save({"n": [None, *range(49)], "l": [[0.5] * (n % 3) for n in range(50)]}, row_group_size=11)
    for size in (None, 4):
        dataset = ds.Dataset.from_parquet(path, batch_size=size)
        assert_same(by_index(dataset), list(dataset))
        assert len(list(dataset.shuffle(shards=2))) == len(dataset)


def test_a_row_group_is_decoded_once_and_a_change_is_still_noticed(save, monkeypatch):
    decoded = []
    decode = parquet_indexed.IndexedRows.decode
    monkeypatch.setattr(
        parquet_indexed.IndexedRows, "decode", lambda *given: decoded.append(given[1]) or decode(*given)
    )
    path = save({"n": range(50)}, row_group_size=10)
    for _ in range(2):
        batches = ds.Dataset.from_parquet(path).shuffle().batch(8).ignore_errors()
        assert sorted(np.concatenate([batch["n"] for batch in batches])) == list(range(50))
    assert sorted(decoded) == list(range(5))
    save({"n": range(51)}, path.name)
    with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
        list(batches)


def test_damage_costs_the_same_batches_with_and_without_rows(save):
    pages = {"data_page_size": 1, "write_batch_size": 10, "write_page_checksum": True, "use_dictionary": False}
    path = save({"n": range(200)}, compression="none", row_group_size=40, **pages)
    data = bytearray(path.read_bytes())
    data[data.index(np.arange(112, 115).tobytes())] ^= 1
    path.write_bytes(data)
    rows = ds.Dataset.from_parquet(path).shuffle(shards=2)
    found = outcome(rows.batch(3))
    assert found == outcome(rows.map(dict).batch(3))
    assert found[1] is ds.errors.DataLoss
    assert f"{path}, row group 2 at offset" in found[2]
    assert_same(list(rows.batch(3).ignore_errors()), list(rows.map(dict).batch(3).ignore_errors()))
    batches = ds.Dataset.from_parquet(path, batch_size=10)
    assert sorted(batch["n"][0] for batch in batches.shuffle().ignore_errors()) == [
        n for n in range(0, 200, 10) if n != 110
    ]


def test_damage_in_a_tested_column_comes_in_its_place(save):
    path = save({"n": range(30)}, row_group_size=10, write_page_checksum=True, compression="none")
    path.write_bytes(path.read_bytes().replace(np.arange(12, 15).tobytes(), bytes(24)))
    rows = ds.Dataset.from_parquet(path, filters=[("n", "!=", 25)]).shuffle().ignore_errors()
    assert [row["n"] for row in by_number(rows)] == [n for n in range(30) if n // 10 != 1 and n != 25]


def test_a_flipped_bit_in_a_footer_never_ends_the_process(save, write):
    data = save({"n": [1, None], "list": [[1], []]}, store_schema=False).read_bytes()
    refused = 0
    for offset in range(len(data) - int.from_bytes(data[-8:-4], "little"), len(data) - 8):
        try:
            ds.Dataset.from_parquet(write(data[:offset] + bytes([data[offset] ^ 2]) + data[offset + 1 :]))
        except ds.errors.DataLoss:
            refused += 1
    assert refused > 20


def test_only_files_that_now_read_otherwise_have_a_new_listing(save):
    same = source_step(ds.Dataset.from_parquet(save({"n": [1, None], "l": [np.float32([1])] * 2})))
    assert same.code.misread_listing is None
    path = save({"x": np.float32([1])})
    assert source_step(ds.Dataset.from_parquet(path, batch_size=2)).code.misread_listing is None
    changed = source_step(ds.Dataset.from_parquet(path))
    assert changed.code.misread_listing not in (None, changed.listing)
    options = [{}, {"fill_null": 0}, {"fill_null": 1}, {"filters": [("x", ">", 0)]}, {"filters": pc.field("x") > 1}]
    assert len({source_step(ds.Dataset.from_parquet(path, **one)).listing for one in options}) == len(options)


def test_a_reader_from_an_old_journal_reads_as_it_did(save):
    path = save({"x": pa.array([0.5, 1, None], pa.float32())}, "d/key=1/a.parquet")
    found = []
    for size in (None, 2):
        reader = source_step(ds.Dataset.from_parquet(path.parents[1], batch_size=size)).code
        kept = ("_files", "_columns", "_batch_size", "shards", "_ahead", "size")
        reader.__dict__ = {**{name: vars(reader)[name] for name in kept}, "_groups": np.array([[0, 0]]), "_footers": {}}
        found.append(next(pickle.loads(pickle.dumps(reader)).read(0)))
    assert_same(found, [{"x": 0.5}, {"x": np.float32([0.5, 1])}])
