"""Rows of units, totals and notes in a table."""

import gzip

import pytest

import dataservice as ds

HEADER = "item,weight,price\n"
BODY = "tea,2,1.50\nrice,10,2.25\nsalt,1,0.25\n"
ITEMS = ["tea", "rice", "salt"]


def items(dataset):
    return [row["item"] for row in dataset]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("above", "below", "message"),
    [
        (",kg,EUR\n", "", r"line 2: the row \['', 'kg', 'EUR'\] .*units"),
        ("name,,(EUR)\n", "", "line 2: .*units"),
        ("Artikel,Gewicht,Preis\n,kg,EUR\n", "", "line 2: .*Artikel"),
        ("", "Total,13,4.00\n", r"the row \['Total', '13', '4.00'\] at its end"),
        ("", "\nSumme:,,4\n,,\n", "Summe"),
        ("", "Grand Total,13,4\nSource: the shop,,\n", "Grand Total"),
        (",kg,EUR\n", "Total,13,4.00\n", "units"),
    ],
)
def test_a_stray_row_raises_before_any_element_and_is_skipped_or_kept(write, pack, above, below, message):
    path = write(pack((HEADER + above + BODY + below).encode()))
    with pytest.raises(ds.errors.InvalidArgument, match=f'{path}.*{message}.*stray_rows="skip".*stray_rows="keep"'):
        iter(ds.Dataset.from_csv(path).map(dict).batch(2))
    assert items(ds.Dataset.from_csv(path, stray_rows="skip")) == ITEMS
    rows = [line for line in (above + BODY + below).splitlines() if line.strip(",")]
    assert [",".join(row.values()) for row in ds.Dataset.from_csv(path, stray_rows="keep")] == rows


@pytest.mark.parametrize(
    "text",
    [
        "item,weight,price\ntea,NA,n/a\n" + BODY,
        "item,weight,price\ntea,<1,trace\n" + BODY,
        "item,id\ntea,a1\nrice,2\nsalt,3\n",
        "item,count\nthe,90\nof,50\ntotal,7\n",
        "item,weight,price\n" + BODY + "Total Recall,113,\n",
        "item,weight,price\n" + BODY + "pepper,,\n",
        "item,note\n,kg\ntea,good\nTotal,bad\n",
    ],
    ids=["missing", "one odd cell", "odd id", "word list", "a title", "no values", "no numbers"],
)
def test_rows_that_may_be_data_are_data(write, text):
    count = len(text.splitlines()) - 1
    assert (
        len(list(ds.Dataset.from_csv(write(text)))) == len(ds.Dataset.from_csv(write(text), stray_rows="skip")) == count
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_total_is_found_at_the_end_of_a_large_file(write, tmp_path, encoding, remote):
    data = (HEADER + f"{'tea' * 300},2,1.50\n" * 3000 + "Total,6000,4500\n").encode(encoding)
    path = write(data)
    if remote:
        pytest.importorskip("fsspec").filesystem("memory").pipe(str(path), data)
        path = f"memory://{path}"
    with pytest.raises(ds.errors.InvalidArgument, match="'Total', '6000'"):
        iter(ds.Dataset.from_csv(path))
    assert len(ds.Dataset.from_csv(path, stray_rows="skip")) == 3000


def test_a_later_step_that_may_drop_the_row_is_trusted(write):
    rows = ds.Dataset.from_csv(write(HEADER + ",kg,EUR\n" + BODY + "Total,13,4\n"))
    assert items(rows.filter(lambda row: row["item"] not in ("", "Total"))) == ITEMS
    assert sorted(items(rows.shuffle().filter(lambda row: row["item"] in ITEMS))) == sorted(ITEMS)
    assert items(rows.skip(1).take(3)) == ITEMS
    assert list(rows.map(lambda row: int(row["weight"])).ignore_errors()) == [2, 10, 1, 13]
    for careless in (
        rows.skip(1),
        rows.take(4),
        rows.shuffle(reshuffle=True).skip(1).take(3),
        rows.filter(bool).zip(rows),
    ):
        with pytest.raises(ds.errors.InvalidArgument, match="stray_rows="):
            careless.distribute(executors=0)


def test_a_second_row_of_names_is_found_above_one_long_column_of_numbers(write):
    path = write("item,Values\nname,price\n" + "tea,2\n" * 10)
    with pytest.raises(ds.errors.InvalidArgument, match=r"line 2: .*units or names"):
        iter(ds.Dataset.from_csv(path))


def test_a_header_that_names_makes_a_row_is_found(write):
    path = write(HEADER + BODY)
    with pytest.raises(ds.errors.InvalidArgument, match=r"line 1: .*units or names"):
        iter(ds.Dataset.from_csv(path, names=["item", "b", "c"]))
    assert items(ds.Dataset.from_csv(path, names=["item", "b", "c"], skip_lines=1)) == ITEMS


def test_skipping_loses_no_row_before_damaged_compression(write, small_blocks):
    path = write(gzip.compress((HEADER + BODY * 20).encode())[:-4])
    assert items(ds.Dataset.from_csv(path, stray_rows="skip").ignore_errors(limit=1)) == ITEMS * 20
