import datetime
import decimal
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.equality import assert_same

import dataservice as ds


def nullable(values):
    return st.none() | values


INTEGERS = nullable(st.integers(-(2**63), 2**63 - 1))
COLUMNS = {
    "n": (pa.int64(), INTEGERS),
    "flag": (pa.bool_(), nullable(st.booleans())),
    "word": (pa.dictionary(pa.int32(), pa.string()), nullable(st.sampled_from(["a", "é"]))),
    "tokens": (pa.large_list(pa.int64()), nullable(st.lists(INTEGERS, max_size=3))),
    "deep": (pa.list_(pa.list_(pa.binary())), nullable(st.lists(nullable(st.lists(st.binary(), max_size=2))))),
    "pair": (pa.struct({"x": pa.int64()}), nullable(st.fixed_dictionaries({"x": INTEGERS}))),
    "map": (pa.map_(pa.string(), pa.int64()), nullable(st.lists(st.tuples(st.just("k"), INTEGERS), max_size=2))),
}


@pytest.fixture
def save(write):
    def save(table, **options):
        pq.write_table(table if isinstance(table, pa.Table) else pa.table(table), path := write(b""), **options)
        return path

    return save


def listed(value):
    if isinstance(value, dict):
        return {key: listed(part) for key, part in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


@given(rows=st.lists(st.fixed_dictionaries({name: made for name, (_, made) in COLUMNS.items()}), max_size=12))
def test_rows_and_columns_hold_what_was_written(save, rows):
    rows = [{name: row[name] for name in COLUMNS} for row in rows]
    schema = pa.schema({name: kind for name, (kind, _) in COLUMNS.items()})
    path = save(pa.Table.from_pylist(rows, schema), row_group_size=6)
    assert_same(list(map(listed, ds.Dataset.from_parquet(path))), rows)
    batches = ds.Dataset.from_parquet(path, batch_size=3)
    assert len(batches) == -(-len(rows) // 3)
    for start, batch in zip(range(0, len(rows), 3), map(listed, batches), strict=True):
        own = rows[start : start + 3]
        for name in ("n", "flag", "word"):
            assert_same(batch[name], [row[name] for row in own])
        assert batch["pair"] == {"x": [row["pair"] and row["pair"]["x"] for row in own]}
        values, offsets = batch["tokens"]["values"], batch["tokens"]["offsets"]
        assert [values[offsets[n] : offsets[n + 1]] for n in range(len(own))] == [row["tokens"] or [] for row in own]


def test_each_type_has_its_documented_form(save):
    table = {
        "small": pa.array([1, 2], pa.uint8()),
        "real": pa.array([0.5, 1], pa.float32()),
        "time": pa.array([1, 2], pa.timestamp("ns", "Europe/Paris")),
        "day": [datetime.date(1970, 1, 2), datetime.date(1970, 1, 3)],
        "price": [decimal.Decimal("1.5"), None],
        "point": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
    }
    columns = {
        "small": np.uint8([1, 2]),
        "real": np.float32([0.5, 1]),
        "time": np.array([1, 2], "M8[ns]"),
        "day": np.array([1, 2], "M8[D]"),
        "price": table["price"],
        "point": {"values": np.float32([1, 2, 3, 4]), "offsets": np.array([0, 2, 4])},
    }
    assert_same(list(ds.Dataset.from_parquet(save(table), batch_size=9)), [columns])
    first = {"small": 1, "real": np.float32(0.5), **{name: columns[name][0] for name in ("time", "day", "price")}}
    assert_same(next(iter(ds.Dataset.from_parquet(save(table)))), {**first, "point": np.float32([1, 2])})


def test_a_null_is_masked_and_leaves_integers_exact(save):
    (batch,) = ds.Dataset.from_parquet(save({"n": [2**62 + 1, None]}), batch_size=2)
    assert (batch["n"].dtype, batch["n"].filled(-1).tolist()) == (np.int64, [2**62 + 1, -1])


def test_columns_come_in_the_order_asked_for(save):
    path = save({"a": [1], "b": [2], "c": [3]})
    assert_same(list(ds.Dataset.from_parquet(path, columns=["c", "a"])), [{"c": 3, "a": 1}])
    with pytest.raises(ds.errors.InvalidArgument, match=r"no columns named 'x'.*\['a', 'b', 'c'\]"):
        ds.Dataset.from_parquet(path, columns=["x"])
    with pytest.raises(TypeError, match="must be a list"):
        ds.Dataset.from_parquet(path, columns="a")


def test_row_groups_are_shards_and_no_batch_spans_two(save):
    path = save({"n": range(100)}, row_group_size=10)
    assert [len(batch["n"]) for batch in ds.Dataset.from_parquet(path, batch_size=6)] == [6, 4] * 10
    shuffled = [row["n"] for row in ds.Dataset.from_parquet(path).shuffle(2)]
    assert (sorted(shuffled), len({n // 10 for n in shuffled[:10]})) == (list(range(100)), 10)


def test_a_damaged_row_group_is_named_and_can_be_skipped(save):
    path = save({"n": range(30)}, row_group_size=10, write_page_checksum=True, compression="none")
    data = bytearray(path.read_bytes())
    data[data.index(np.arange(12, 15).tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(ds.errors.DataLoss, match=rf"{path}, row group 1 at offset \d+: it is damaged"):
        list(ds.Dataset.from_parquet(path))
    assert [row["n"] for row in ds.Dataset.from_parquet(path).ignore_errors()] == [*range(10), *range(20, 30)]


def test_the_batches_before_the_damage_in_a_row_group_are_kept(save):
    pages = {"data_page_size": 1, "write_batch_size": 10, "write_page_checksum": True, "use_dictionary": False}
    path = save({"n": range(200)}, compression="none", **pages)
    data = bytearray(path.read_bytes())
    data[data.index(np.arange(112, 115).tobytes())] ^= 1
    path.write_bytes(data)
    batches = ds.Dataset.from_parquet(path, batch_size=10).ignore_errors(limit=1)
    assert [batch["n"].tolist() for batch in batches] == np.arange(110).reshape(11, 10).tolist()


def test_a_file_that_is_rewritten_while_it_is_read_is_not_taken_for_damage(save):
    batches = iter(ds.Dataset.from_parquet(path := save({"n": range(9999)}), batch_size=32).ignore_errors())
    next(batches)
    path.write_bytes(b"PAR1")
    with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
        list(batches)


def test_a_file_without_a_footer_is_refused(save, write):
    for size, message in ((0, "is empty"), (-9, "is truncated")):
        with pytest.raises(ds.errors.DataLoss, match=message):
            ds.Dataset.from_parquet(write(save({"n": [1]}).read_bytes()[:size]))


def test_a_file_that_is_compressed_as_a_whole_is_read(save, write):
    path = write(gzip.compress(save({"n": [1, 2]}, row_group_size=1).read_bytes()))
    assert list(ds.Dataset.from_parquet(path)) == [{"n": 1}, {"n": 2}]


def test_nesting_has_a_limit(save):
    value = 1
    for _ in range(49):
        value = {"a": value}
    with pytest.raises(ds.errors.InvalidArgument, match="nested more than 48"):
        ds.Dataset.from_parquet(save({"n": [value]}, store_schema=False))


def test_row_groups_that_were_read_ahead_are_fresh_for_each_iterator_and_notice_a_change(tmp_path):
    path = tmp_path / "groups.parquet"
    pq.write_table(pa.table({"n": range(60)}), path, row_group_size=10)
    dataset = ds.Dataset.from_parquet(path, batch_size=4).with_options(split_size=1)
    for one, other in zip(dataset, dataset, strict=True):
        one["n"][:] = -1
        assert other["n"].min() >= 0
    assert np.concatenate([batch["n"] for batch in dataset]).tolist() == list(range(60))
    batches = iter(dataset)
    next(batches)
    pq.write_table(pa.table({"n": range(99)}), path, row_group_size=10)
    with pytest.raises(ds.errors.FailedPrecondition, match=r"groups\.parquet"):
        list(batches)
