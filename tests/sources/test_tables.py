"""What all sources of tables have in common: the types of rows, and batches that are made without rows."""

import datetime
import decimal
import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.equality import assert_same

import dataservice as ds
from dataservice.sources.tables import arrow, arrow_ipc

GROUP = 5


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Saves a table in each format, in several shards, and returns the datasets."""
    monkeypatch.setattr(arrow_ipc, "SHARD_BYTES", 300)
    numbers = itertools.count()

    def build(kind, table, **options):
        table = pa.table(table)
        path = tmp_path / f"table{next(numbers)}"
        if kind == "memory":
            return ds.Dataset.from_arrays(pa.Table.from_batches(table.to_batches(GROUP), table.schema), **options)
        if kind == "parquet":
            pq.write_table(table, path, row_group_size=GROUP)
            return ds.Dataset.from_parquet(path, **options)
        if kind == "lance":
            pytest.importorskip("lance").write_dataset(table, path, max_rows_per_file=GROUP)
            return ds.Dataset.from_lance(path, **options)
        compression = pa.ipc.IpcWriteOptions(compression="zstd" if kind == "feather" else None)
        with (pa.ipc.new_file if kind == "feather" else pa.ipc.new_stream)(
            path, table.schema, options=compression
        ) as out:
            out.write_table(table, GROUP)
        return ds.Dataset.from_arrow(path, **options)

    return build


@pytest.fixture(params=["parquet", "stream", "feather", "memory", "lance"])
def source(request, sources):
    return lambda table, **options: sources(request.param, table, **options)


def identity(row):
    return row


def even_columns(count=23):
    numbers = np.arange(count)
    tensors = np.arange(count * 6, dtype=np.float32).reshape(count, 2, 3)
    return {
        "id": numbers,
        "small": numbers.astype(np.uint8),
        "real": numbers.astype(np.float32) / 3,
        "half": numbers.astype(np.float16),
        "flag": numbers % 3 == 0,
        "time": numbers.astype("M8[us]"),
        "day": [datetime.date(2020, 1, 1 + n) for n in range(count)],
        "price": [decimal.Decimal(n) for n in range(count)],
        "word": pa.array([None if n == 7 else f"w{n % 4}" for n in range(count)]).dictionary_encode(),
        "bytes": [bytes(n) for n in range(count)],
        "tokens": pa.array([[n, n + 1, 0] for n in range(count)], pa.list_(pa.int16())),
        "point": pa.array([[n, 0.5] for n in range(count)], pa.list_(pa.float32(), 2)),
        "grid": [[[n, 1], [2, 3]] for n in range(count)],
        "chat": [[{"role": "user", "turn": n}, {"role": "model", "turn": 2}] for n in range(count)],
        "box": [{"x": float(n), "tag": {"name": str(n)}} for n in range(count)],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
    }


def test_batches_are_those_of_collated_rows_but_no_row_is_made(source, monkeypatch):
    rows = source(even_columns())
    orders = [rows.shuffle(), rows.shuffle().repeat(2).skip(3).shard(2, 1)]
    if "from_arrays" not in rows.explain():
        orders.append(rows.shuffle(shards=2))
    pipelines = list(itertools.product(orders, (1, 4)))
    expected = [list(order.map(identity).batch(size)) for order, size in pipelines]
    monkeypatch.delattr(arrow, "rows")
    assert_same([list(order.batch(size)) for order, size in pipelines], expected)
    assert [len(batch["id"]) for batch in expected[1]] == [4] * 5 + [3]
    first = expected[1][0]
    assert (first["real"].dtype, first["small"].dtype, first["tensor"].shape) == (np.float32, np.int64, (4, 2, 3))


def nullable(values):
    return st.none() | values


NUMBERS = nullable(st.integers(-9, 9))
UNEVEN = {
    "n": (pa.int32(), NUMBERS),
    "tokens": (pa.list_(pa.int32()), nullable(st.lists(NUMBERS, max_size=3))),
    "deep": (
        pa.list_(pa.list_(pa.string())),
        nullable(st.lists(st.lists(st.sampled_from("aé"), max_size=2), max_size=2)),
    ),
    "pair": (pa.struct({"x": pa.int64()}), nullable(st.fixed_dictionaries({"x": NUMBERS}))),
    "map": (pa.map_(pa.string(), pa.int64()), st.lists(st.tuples(st.just("k"), NUMBERS), max_size=1)),
}


def form(value):
    if isinstance(value, dict):
        return {key: form(part) for key, part in value.items()}
    return (type(value), value.dtype, value.shape[1:]) if isinstance(value, np.ndarray) else type(value)


def lists_of(column, count):
    if isinstance(column, np.ndarray):
        return column.tolist()
    return [column["values"][start:stop].tolist() for start, stop in itertools.pairwise(column["offsets"])][:count]


@settings(max_examples=40)
@given(
    rows=st.lists(st.fixed_dictionaries({name: made for name, (_, made) in UNEVEN.items()}), min_size=1, max_size=13),
    kind=st.sampled_from(["parquet", "stream", "feather", "memory"]),
    fill=st.sampled_from([None, -1]),
)
def test_each_column_has_one_form_and_the_values_that_were_written(sources, rows, kind, fill):
    table = pa.Table.from_pylist(rows, pa.schema({name: kind for name, (kind, _) in UNEVEN.items()}))
    dataset = sources(kind, table.append_column("id", pa.array(range(len(rows)))), fill_null=fill).shuffle()
    batches = list(dataset.batch(2))
    assert all(form(batch) == form(batches[0]) for batch in batches)

    def filled(number):
        return fill if number is None else number

    for batch in batches:
        own = [rows[number] for number in batch["id"]]
        assert batch["n"].tolist() == [filled(row["n"]) for row in own]
        assert batch["pair"]["x"].tolist() == [filled(row["pair"] and row["pair"]["x"]) for row in own]
        assert lists_of(batch["tokens"], len(own)) == [list(map(filled, row["tokens"] or [])) for row in own]
        assert fill is None or type(batch["n"]) is np.ndarray
    try:
        whole = list(dataset.map(identity).batch(len(rows) + 1))
    except ds.errors.InvalidArgument:
        return
    if "None" not in repr(list(dataset)) and "masked" not in repr(list(dataset)):
        assert_same(list(dataset.batch(len(rows) + 1)), whole)


def test_a_column_with_one_null_is_masked_in_every_batch_unless_it_is_filled(source):
    table = {"x": [*range(11), None], "y": range(12), "text": ["a"] * 11 + [None]}
    batches = list(source(table).shuffle().batch(2))
    assert {(type(batch["x"]), type(batch["y"])) for batch in batches} == {(np.ma.MaskedArray, np.ndarray)}
    assert source(table)[11] == {"x": None, "y": 11, "text": None}
    assert source(table, fill_null=-1)[11] == {"x": -1, "y": 11, "text": None}
    filled = source(table, fill_null={"x": -1, "text": ""})
    assert filled[11] == {"x": -1, "y": 11, "text": ""}
    assert_same(list(filled.shuffle().batch(2)), list(filled.shuffle().map(identity).batch(2)))


def test_one_ragged_list_at_a_time_is_stacked_as_rows_are(source):
    rows = source({"tokens": [[1], [2, 3]]}).shuffle()
    assert sorted(batch["tokens"].shape for batch in rows.batch(1)) == [(1, 1), (1, 2)]


def test_rows_and_batches_may_be_changed_in_place(source):
    dataset = source(even_columns()).shuffle(reshuffle=False)
    before = pickle.loads(pickle.dumps(list(dataset.batch(4))))
    for element in itertools.chain(dataset, dataset.batch(4)):
        for name in ("tokens", "point", "tensor"):
            element[name][...] = 0
    assert_same(list(dataset.batch(4)), before)


def test_readers_of_one_pipeline_do_not_disturb_each_other(sources):
    batches = sources("parquet", {"n": range(40)}).shuffle().batch(2).with_options(epoch=0)
    expected = list(batches)
    ahead = iter(batches)
    next(ahead)
    assert_same(list(zip(ahead, batches, strict=False)), list(zip(expected[1:], expected, strict=False)))
    assert_same([batches[number] for number in (3, 4, 5, 0)], [expected[number] for number in (3, 4, 5, 0)])


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (-1, "does not fit its type uint8"),
        (0.5, "does not fit"),
        (float("nan"), "does not fit"),
        ({"z": 0}, r"names 'z', but the columns are \['x'\]"),
        ({"x": "a"}, "whose type is uint8"),
    ],
)
def test_a_fill_that_does_not_fit_is_refused_at_once(sources, fill, message):
    with pytest.raises(ds.errors.InvalidArgument, match=message):
        sources("parquet", {"x": pa.array([1, None], pa.uint8())}, fill_null=fill)


def test_times_booleans_and_tensors_can_be_filled(sources):
    kind = pa.fixed_shape_tensor(pa.float32(), [1, 2])
    table = {
        "time": pa.array([None, 5], pa.timestamp("ms", "UTC")),
        "flag": [None, False],
        "tensor": pa.ExtensionArray.from_storage(kind, pa.array([None, [1, 2]], kind.storage_type)),
    }
    assert sources("stream", table)[0] == dict.fromkeys(table)
    assert sources("stream", table).batch(2)[0]["tensor"].tolist() == [[[None, None]], [[1, 2]]]
    filled = sources("stream", table, fill_null={"time": datetime.datetime(1970, 1, 2), "flag": True, "tensor": 7})
    assert_same(filled[0], {"time": np.datetime64("1970-01-02", "ms"), "flag": True, "tensor": np.float32([[7, 7]])})


def test_an_integer_beyond_int64_fails_only_its_own_batch(sources):
    batches = sources("memory", {"n": np.uint64([0, 1, 2, 3, 2**63, 5, 6, 7])}).batch(2)
    with pytest.raises(ds.errors.InvalidArgument, match=r"does not fit in int64.* at samples 4, 5"):
        list(batches)
    assert [batch["n"].tolist() for batch in batches.ignore_errors()] == [[0, 1], [2, 3], [6, 7]]


@pytest.mark.parametrize("kind", ["parquet", "stream"])
def test_extension_types_keep_their_meaning(sources, kind):
    tensors = np.arange(48, dtype=np.int8).reshape(2, 2, 3, 4)
    flat = pa.array(tensors.reshape(2, -1).tolist(), pa.list_(pa.int8(), 24))
    turned = pa.fixed_shape_tensor(pa.int8(), [2, 3, 4], permutation=[2, 0, 1])
    ray = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": json.dumps([2, 3, 4])}
    columns = {
        pa.field("turned", turned): pa.ExtensionArray.from_storage(turned, flat),
        pa.field("ray", pa.large_list(pa.int8()), metadata=ray): flat.cast(pa.large_list(pa.int8())),
        pa.field("flag", pa.bool8()): pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 2], pa.int8())),
    }
    row = sources(kind, pa.table(list(columns.values()), schema=pa.schema(list(columns))))[1]
    assert_same(row, {"turned": tensors[1].transpose(2, 0, 1), "ray": tensors[1], "flag": True})


@pytest.mark.parametrize("kind", ["stream", "memory"])
def test_views_and_other_encodings_read_as_plain_values(sources, kind):
    covering = pa.ListArray.from_arrays([0, 1, 3], [7, 8, 9], mask=pa.array([True, False]))
    table = {
        "text": pa.array(["a" * 20, None], pa.string_view()),
        "view": pa.ListViewArray.from_arrays([2, 0], [1, 2], [7, 8, 9]),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["x"]),
        "covering": covering,
    }
    (batch,) = sources(kind, table).batch(2)
    assert (batch["text"], batch["runs"]) == (["a" * 20, None], ["x", "x"])
    assert (lists_of(batch["view"], 2), lists_of(batch["covering"], 2)) == ([[9], [7, 8]], [[], [8, 9]])


def test_a_table_without_rows_has_no_elements(source):
    dataset = source({"n": pa.array([], pa.int64())})
    assert (len(dataset), list(dataset), list(dataset.shuffle().batch(2))) == (0, [], [])


def test_a_data_frame_keeps_its_nans_and_a_named_index():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "real": np.float32([1, np.nan, 3]),
            "count": pandas.array([1, None, 3], "Int16"),
            "kind": pandas.Categorical(["a", "b", "a"]),
            "text": ["x", None, "z"],
            "vector": list(np.eye(3, dtype=np.float32)),
            0: [4, 5, 6],
        }
    )
    (batch,) = ds.Dataset.from_arrays(frame.iloc[1:], fill_null={"count": 0}).batch(2)
    expected = {"real": np.float32([np.nan, 3]), "count": np.array([0, 3]), "kind": ["b", "a"], "text": [None, "z"]}
    assert_same(batch, {**expected, "vector": np.eye(3, dtype=np.float32)[1:], "0": np.array([5, 6])})
    assert ds.Dataset.from_arrays(frame.set_index("kind")[[0]])[1] == {"kind": "b", "0": 5}
    with pytest.raises(ds.errors.InvalidArgument, match=r"column 'mixed' holds values .*to_dict"):
        ds.Dataset.from_arrays(pandas.DataFrame({"mixed": [1, "a"]}))


def test_fill_null_is_refused_for_a_nest():
    with pytest.raises(ds.errors.InvalidArgument, match="pandas or Arrow table"):
        ds.Dataset.from_arrays({"x": [1, None]}, fill_null=0)


def test_workers_give_the_same_batches(sources):
    table = {**even_columns(), "maybe": [None, *range(22)], "ragged": [[0] * n for n in range(23)]}
    parts = [sources(kind, table).shuffle().batch(4) for kind in ("parquet", "stream", "feather", "memory")]
    dataset = ds.Dataset.zip(*parts)
    with dataset.distribute() as loader:
        assert_same(list(loader), list(dataset))
