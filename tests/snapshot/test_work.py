"""What is computed once is not computed again."""

import collections
import itertools
import os
import shutil

import pytest
from support.processes import Tally

import dataservice as ds
from dataservice.client.fill import fill_snapshots
from dataservice.errors import FailedPrecondition, InvalidArgument


def indexed(tally):
    return ds.Dataset.range(300).map(tally.add)


def packed(tally):
    rows = indexed(tally).filter(bool).map(lambda x: [x] * (x % 5)).pack(16).with_options(split_size=50)
    return rows.map(lambda row: int(row["positions"].sum()))


def streamed(tally):
    def read(shard):
        return (tally.add(f"read {shard} {n}") for n in range(70))

    def setup():
        return tally.add(f"setup {os.getpid()}")

    records = ds.Dataset.from_shards(range(3), read).shuffle(20).map(lambda x, _: tally.add(f"map {x}"), setup=setup)
    return records.filter(lambda x: x[-1] != "3").batch(4).map(lambda batch: tally.add(f"batch {batch}"))


every_kind = pytest.mark.parametrize("build", [indexed, packed, streamed])


@every_kind
def test_a_later_run_calls_nothing_before_the_snapshot(tmp_path, cluster, build):
    tally = Tally(tmp_path)
    first = list(build(tally).snapshot(tmp_path / "s"))
    calls = tally.lines
    assert len(calls) == len(set(calls)) >= 300
    again = build(tally).snapshot(tmp_path / "s").with_options(epoch=3)
    with again.repeat(2).distribute(cluster, timeout=60) as loader:
        assert list(loader) == first * 2
    assert list(again) == first
    assert tally.lines == calls


@every_kind
def test_an_interrupted_run_keeps_its_work(tmp_path, build):
    tally = Tally(tmp_path)
    dataset = build(tally).snapshot(tmp_path / "s")
    assert list(dataset.take(3)) == list(dataset.take(3))
    assert len(tally.lines) == len(set(tally.lines))
    with pytest.raises(FailedPrecondition, match=r"is not finished: .*\.split is missing"):
        ds.Dataset.from_snapshot(tmp_path / "s")
    assert list(dataset) == list(build(tally)) == list(ds.Dataset.from_snapshot(tmp_path / "s"))


def test_a_shuffled_first_epoch_on_workers_computes_each_element_once(tmp_path, clusters):
    tally = Tally(tmp_path)
    with indexed(tally).snapshot(tmp_path / "s").shuffle().distribute(clusters(3), timeout=60) as loader:
        assert sorted(loader) == list(range(300))
    assert sorted(map(int, tally.lines)) == list(range(300))


def test_a_shuffle_keeps_few_files_open(tmp_path):
    dataset = ds.Dataset.range(200).with_options(split_size=1).snapshot(tmp_path).shuffle().with_options(split_size=200)
    before = len(os.listdir("/proc/self/fd"))
    assert max(dataset.map(lambda _: len(os.listdir("/proc/self/fd")))) < before + 50


def test_a_failure_is_not_stored_and_the_rest_of_its_split_is(tmp_path):
    tally, mended = Tally(tmp_path), tmp_path / "mended"
    source = indexed(tally).map(lambda x: x if x != 40 or mended.exists() else 1 // 0)
    dataset = source.snapshot(tmp_path / "s")
    assert sorted(dataset.shuffle().ignore_errors()) == [x for x in range(300) if x != 40]
    assert max(collections.Counter(tally.lines).values()) <= 2
    with pytest.raises(ZeroDivisionError, match="at sample 40"):
        list(dataset)
    with pytest.raises(FailedPrecondition, match="element 40 raised an error"):
        ds.Dataset.from_snapshot(tmp_path / "s")
    mended.touch()
    assert list(dataset) == list(ds.Dataset.from_snapshot(tmp_path / "s")) == list(range(300))


def test_stored_skips_still_count(tmp_path):
    def loader(limit):
        source = ds.Dataset.range(100).map(lambda x: 1 // (x % 10)).ignore_errors(limit=limit)
        return source.snapshot(tmp_path).distribute(executors=0)

    for _ in ("computed", "stored"):
        assert len(list(unlimited := loader(None))) == 90
        assert unlimited.stats()["skipped"] == 10
        with pytest.raises(ZeroDivisionError, match="at sample 50, after the 5 errors"):
            list(loader(5))


def test_a_source_that_has_changed_under_a_partial_snapshot_is_refused(tmp_path):
    sizes = [20]
    dataset = ds.Dataset.from_shards([0], lambda shard: range(sizes[shard])).snapshot(tmp_path / "s")
    assert len(list(dataset)) == 20
    next(tmp_path.glob("s/*/elements/*/*.split")).unlink()
    sizes[0] = 10
    with pytest.raises(FailedPrecondition, match="gave other samples than when"):
        list(dataset)


@every_kind
def test_filling_runs_nothing_after_the_snapshot_and_mends_damage(tmp_path, cluster, build):
    tally, reports = Tally(tmp_path), []
    dataset = build(tally).snapshot(tmp_path / "s").map(lambda _: 1 // 0)
    (done,) = fill_snapshots(dataset, cluster, timeout=60, progress=reports.append)
    expected = list(build(tally))
    assert done == reports[-1] == (done.folder, len(expected), len(expected))
    assert len(reports) > 3
    assert all(earlier.stored <= later.stored for earlier, later in itertools.pairwise(reports))
    path = next(tmp_path.glob("s/*/elements/*/1.split"))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert fill_snapshots(dataset, cluster, timeout=60) == [done]
    assert list(ds.Dataset.from_snapshot(done.folder)) == expected


def test_filling_takes_every_snapshot_and_reports_errors(tmp_path):
    first = ds.Dataset.range(40).snapshot(tmp_path / "a").filter(bool).snapshot(tmp_path / "b")
    both = first.batch(4).snapshot(tmp_path / "c").zip(ds.Dataset.range(0).snapshot(tmp_path / "d"))
    assert [done.total for done in fill_snapshots(both, executors=0)] == [40, 39, 10, 0]
    assert [len(ds.Dataset.from_snapshot(tmp_path / name)) for name in "abcd"] == [40, 39, 10, 0]
    with pytest.raises(ZeroDivisionError, match="at sample 7"):
        fill_snapshots(ds.Dataset.range(9).map(lambda x: 1 // (x - 7)).snapshot(tmp_path / "e"), executors=0)
    with pytest.raises(InvalidArgument, match="has no snapshot"):
        fill_snapshots(ds.Dataset.range(3))


def test_an_input_that_turned_out_not_to_be_needed_does_not_leave_it_unfinished(tmp_path):
    """Workers may finish before they have begun it."""
    empty, other = ds.Dataset.range(5).filter(lambda _: False), ds.Dataset.range(500).filter(bool)
    assert list(empty.zip(other).snapshot(tmp_path)) == []
    shutil.rmtree(next(tmp_path.glob("*/counts/1-*")))
    assert len(ds.Dataset.from_snapshot(tmp_path)) == 0
