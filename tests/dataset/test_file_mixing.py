"""`shuffle(buffer_size)` gives one order, whether files are plain or compressed, and with or without a snapshot."""

import gzip
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import Tally

from dataservice import Dataset, errors, from_dataset_id, register_dataset
from dataservice.dataset.snapshot import store

SIZES = [40, 0, 7, 90, 33, 1, 64, 32, 0, 5, 50, 12, 70, 3, 31, 20, 45, 9, 2, 66]

BETWEEN = {
    "nothing": lambda d: d,
    "map": lambda d: d.map(abs),
    "filter": lambda d: d.filter(lambda x: x % 1000 < 4 or x % 3 == 0),
    "flat_map": lambda d: d.flat_map(lambda x: [x] * (x % 3)),
    "stages": lambda d: d.filter(lambda x: x % 5).resplit(7).map(abs),
    "errors": lambda d: d.map(lambda x: x + 0 // (x % 11)).ignore_errors(),
}


def write_files(folder, sizes, opener=open):
    """Record `r` of file `f` is the number 1000 f + r."""
    Path(folder).mkdir(exist_ok=True)
    for number, size in enumerate(sizes):
        with opener(f"{folder}/{number:03}.jsonl", "wt") as file:
            file.writelines(f"{1000 * number + record}\n" for record in range(size))
    return Dataset.from_jsonl(folder)


def epochs(dataset):
    return [list(dataset.with_options(epoch=epoch)) for epoch in (0, 1)]


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.sampled_from([0, 1, 2, 9, 32, 33]), min_size=1, max_size=40),
    st.sampled_from(list(BETWEEN)),
    st.fixed_dictionaries({"seed": st.sampled_from([None, 3]), "reshuffle": st.sampled_from([None, False])}),
    st.sampled_from([1, 50]),
    st.integers(0, 2),
)
def test_plain_and_compressed_files_give_one_order_also_through_snapshots(sizes, between, order, window, snapshots):
    with tempfile.TemporaryDirectory() as folder:
        plain = write_files(f"{folder}/plain", sizes)
        packed = write_files(f"{folder}/packed", sizes, gzip.open)
        expected = epochs(BETWEEN[between](packed).shuffle(window, **order))
        for source in (plain, packed):
            if snapshots == 2:
                source = source.snapshot(f"{folder}/first")
            dataset = BETWEEN[between](source)
            if snapshots:
                dataset = dataset.snapshot(f"{folder}/last")
            assert epochs(dataset.shuffle(window, **order)) == expected


def test_each_epoch_starts_with_sixteen_other_files(tmp_path):
    dataset = write_files(tmp_path, [50] * 40).shuffle(64)
    first, second = ({record // 1000 for record in epoch[:64]} for epoch in epochs(dataset))
    assert len(first) == len(second) == 16
    assert first != second


def test_length_and_indexing_stay_and_a_resume_reads_no_earlier_record(tmp_path):
    tally = Tally(tmp_path)
    dataset = write_files(tmp_path / "files", SIZES).map(tally.add).shuffle(50)
    expected = list(dataset)
    assert len(dataset) == len(expected) == sum(SIZES)
    assert [dataset[index] for index in (0, 333, -1)] == [expected[index] for index in (0, 333, -1)]
    loader = dataset.distribute(executors=0)
    list(itertools.islice(loader, 512))
    loader.load_state_dict(loader.state_dict())
    calls = len(tally.lines)
    assert list(loader) == expected[512:]
    assert len(tally.lines) - calls == len(expected) - 512


def test_npy_files_are_mixed_and_image_folders_are_not(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.full(5, number))
        (tmp_path / "images" / "cat").mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / "cat" / f"{number}.png").write_bytes(bytes([number]))
    assert set(Dataset.from_npy(tmp_path / "*.npy").shuffle(1).take(3)) == {0, 1, 2}
    images = Dataset.from_image_folder(tmp_path / "images", decode=False)
    assert epochs(images.shuffle(1)) == epochs(images)


@pytest.mark.parametrize("between", ["map", "stages"])
@pytest.mark.parametrize("opener", [open, gzip.open])
def test_workers_fill_a_snapshot_once_and_read_it_in_that_order(tmp_path, clusters, opener, between):
    tally = Tally(tmp_path)
    source = write_files(tmp_path / "files", SIZES, opener)
    expected = epochs(BETWEEN[between](source).shuffle(30))
    stored = BETWEEN[between](source.map(tally.add)).snapshot(tmp_path / "snapshot")
    with stored.shuffle(30).distribute(clusters(2), timeout=60) as loader:
        assert [list(loader), list(loader)] == expected
        received = list(itertools.islice(loader, 100))
        loader.load_state_dict(loader.state_dict())
        assert received + list(loader) == list(stored.shuffle(30).with_options(epoch=2))
    calls = len(tally.lines)
    assert list(stored) == list(Dataset.from_snapshot(tmp_path / "snapshot")) == list(BETWEEN[between](source))
    assert len(tally.lines) == calls
    assert len(set(tally.lines)) == sum(SIZES)


def test_a_loader_without_the_code_has_an_executor_fill_the_snapshot(tmp_path, cluster):
    source = Dataset.from_shards(range(20), lambda n: range(100 * n, 100 * n + 3 * n), interleave=3).filter(bool)
    dataset_id = register_dataset(cluster, source.snapshot(tmp_path).shuffle(9))
    with from_dataset_id(cluster, dataset_id, timeout=60) as loader:
        assert list(loader) == list(source.shuffle(9))


def test_a_wait_for_another_process_that_fills_ends_at_a_close_or_when_that_stores_nothing(
    tmp_path, cluster, monkeypatch
):
    source = Dataset.from_shards(range(3), lambda n: range(50 * n, 50 * n + 50))
    stored = source.snapshot(tmp_path)
    with stored._step.code.claim("fill", 0, 0), ThreadPoolExecutor(1) as pool:
        with stored.shuffle(9).distribute(cluster) as loader:
            waiting = pool.submit(list, loader)
        assert isinstance(waiting.exception(60), errors.Cancelled)
        monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.05)
        assert list(stored.shuffle(9)) == list(source.shuffle(9))


def test_missing_and_damaged_files_of_a_snapshot_that_is_read_by_shard_are_made_again(tmp_path):
    source = write_files(tmp_path / "files", SIZES, gzip.open).filter(lambda x: x % 3)
    expected = list(source.shuffle(30))
    assert list(source.snapshot(tmp_path / "snapshot").shuffle(30)) == expected
    (folder,) = (tmp_path / "snapshot").iterdir()
    (folder / "elements/0/3.split").unlink()
    (folder / "elements/0/5.split").write_bytes(b"torn")
    assert list(source.snapshot(tmp_path / "snapshot").shuffle(30)) == expected
    (folder / "shards.json").write_text("{")
    (folder / "elements/0/7.split").unlink()
    assert list(source.snapshot(tmp_path / "snapshot").shuffle(30)) == expected


def test_an_error_before_a_snapshot_that_is_read_by_shard_is_raised_and_never_skipped(tmp_path):
    source = Dataset.from_shards([range(50), range(50, 99)], iter).map(lambda x: 1 / (x - 70))
    with pytest.raises(ZeroDivisionError, match="at sample 20 of shard 1"):
        list(source.snapshot(tmp_path).shuffle(9).ignore_errors())


def test_a_snapshot_of_shuffled_files_holds_their_mixed_order(tmp_path):
    shuffled = write_files(tmp_path / "files", SIZES).shuffle(30)
    assert list(shuffled.snapshot(tmp_path / "snapshot")) == list(shuffled)


def test_a_whole_shuffle_of_a_stream_is_refused(tmp_path):
    stream = write_files(tmp_path / "files", [3, 3], gzip.open)
    for dataset in (
        stream,
        stream.map(abs),
        stream.snapshot(tmp_path / "snapshot"),
        Dataset.from_shards(["a"], list),
    ):
        with pytest.raises(errors.InvalidArgument, match=r"is a stream.*shuffle\(10_000\)"):
            dataset.shuffle()
