import collections
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.equality import assert_same
from support.processes import Gate, wait_until, write_script

import dataservice as ds
from dataservice.dataset.snapshot import store
from dataservice.errors import DataLoss, FailedPrecondition, ResourceExhausted

VERSION_1 = Path(__file__).parent / "version_1"
Pair = collections.namedtuple("Pair", "left right")

both_kinds = pytest.mark.parametrize("before", [lambda d: d, lambda d: d.filter(bool)], ids=["indexed", "staged"])


def sample(n):
    """Between them, every codec and every kind of plain leaf."""
    large = [np.arange(3000, dtype=np.int32), np.zeros(9000, np.uint8), b"\x01\xff"][n % 3]
    return {"n": n, "large": large, "rest": (None, True, [n / 3, f"é{n}"], np.float16(n), np.array(["ab", "c"]))}


def written_as_version_1():
    source = ds.Dataset.from_shards([range(3), range(3, 8)], iter).with_options(split_size=4)
    staged = source.map(lambda n: n // (n != 2)).ignore_errors(limit=1).map(sample)
    return {"indexed": ds.Dataset.range(5).with_options(split_size=3).map(sample), "staged": staged}


@pytest.mark.parametrize("name", ["indexed", "staged"])
def test_files_of_version_1_stay_readable(tmp_path, name):
    shutil.copytree(VERSION_1 / name, tmp_path / name)
    assert_same(list(ds.Dataset.from_snapshot(tmp_path / name)), list(written_as_version_1()[name]))


def test_a_later_format_is_refused(tmp_path):
    list(ds.Dataset.range(3).snapshot(tmp_path))
    (path,) = tmp_path.glob("*/snapshot.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(FailedPrecondition, match=r"has format 2.*Upgrade"):
        ds.Dataset.from_snapshot(tmp_path)


def test_what_compresses_is_compressed(tmp_path):
    list(ds.Dataset.range(32).map(lambda n: np.random.randint(0, 50_000, 4096)).snapshot(tmp_path))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.split")) < 32 * 4096 * 8 / 3


def test_damage_to_any_byte_is_named_and_never_read(tmp_path):
    dataset = ds.Dataset.range(4).map(str).with_options(split_size=2).snapshot(tmp_path)
    expected = list(dataset)
    other, path = sorted(tmp_path.rglob("*.split"))
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in range(len(sound))]
    unnoticed = 0
    for damaged in [*flipped, b"", sound[:-1], sound + b"\0", other.read_bytes()]:
        path.write_bytes(damaged)
        try:
            assert list(ds.Dataset.from_snapshot(tmp_path).ignore_errors()) == expected
            unnoticed += 1
        except DataLoss as error:
            assert f"{path} is damaged" in str(error)  # noqa: PT017
    assert unnoticed <= 16  # the two origins, which it does not read


@both_kinds
def test_a_damaged_file_is_named_and_computed_again(tmp_path, caplog, before):
    dataset = before(ds.Dataset.range(1, 100)).snapshot(tmp_path)
    list(dataset)
    path = next(tmp_path.rglob("1.split"))
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    assert list(dataset) == list(range(1, 100))
    assert f"{path} is damaged" in caplog.text
    assert path.read_bytes() == sound


@both_kinds
def test_a_damaged_description_is_named_and_written_again(tmp_path, before):
    list(before(ds.Dataset.range(1, 9)).snapshot(tmp_path))
    (path,) = tmp_path.glob("*/snapshot.json")
    path.write_text(path.read_text().replace('"rows": 1', '"rows": 2'))
    with pytest.raises(DataLoss, match=r"snapshot\.json is damaged"):
        ds.Dataset.from_snapshot(tmp_path)
    assert list(before(ds.Dataset.range(1, 9)).snapshot(tmp_path)) == list(ds.Dataset.from_snapshot(tmp_path))


def test_from_snapshot_loads_pickles_only_when_it_is_told_to(tmp_path):
    list(ds.Dataset.range(2).map(lambda n: Pair(n, 1j)).snapshot(tmp_path / "pickled"))
    with pytest.raises(FailedPrecondition, match="allow_pickle=True"):
        ds.Dataset.from_snapshot(tmp_path / "pickled")
    assert ds.Dataset.from_snapshot(tmp_path / "pickled", allow_pickle=True)[1] == Pair(1, 1j)


def test_a_file_that_hides_its_pickles_is_refused_too(tmp_path, monkeypatch):
    monkeypatch.setattr("dataservice.dataset.snapshot.split_file.is_pickle", lambda _: False)
    list(ds.Dataset.range(2).map(complex).snapshot(tmp_path))
    dataset = ds.Dataset.from_snapshot(tmp_path)
    with pytest.raises(FailedPrecondition, match="allow_pickle=True"):
        list(dataset)


def test_unusual_dtypes_need_no_pickle(tmp_path):
    arrays = [np.zeros(2, dtype) for dtype in ("U3", "S2", "M8[ms]", ">i4", [("a", "i1"), ("b", "f8", (2,))])]
    list(ds.Dataset.from_sequence(arrays).snapshot(tmp_path))
    assert_same(list(ds.Dataset.from_snapshot(tmp_path)), arrays)


def refuse_writing(monkeypatch, number):
    """Permissions do not bind root, and a test cannot fill a disk."""

    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    for name in ("makedirs", "unlink"):
        monkeypatch.setattr(os, name, refuse)


@both_kinds
@pytest.mark.parametrize(("number", "kind"), [(errno.ENOSPC, ResourceExhausted), (errno.EROFS, FailedPrecondition)])
def test_a_folder_that_cannot_be_written_raises_unless_all_is_stored(tmp_path, monkeypatch, before, number, kind):
    source = before(ds.Dataset.range(1, 50))
    list(source.snapshot(tmp_path / "finished"))
    with monkeypatch.context() as patch:
        refuse_writing(patch, number)
        assert list(source.snapshot(tmp_path / "finished")) == list(ds.Dataset.from_snapshot(tmp_path / "finished"))
        with pytest.raises(kind, match=f"cannot be written to {tmp_path}/new/.*{os.strerror(number)}"):
            list(source.snapshot(tmp_path / "new").ignore_errors())


WRITER = """
import os, resource, signal, sys, time
import numpy as np
import dataservice as ds

def make(n):
    with open("calls", "a") as file:
        print(n, file=file)
    while n == 40 and os.environ.get("HOLD") and not os.path.exists("open"):
        open("reached", "w").close()
        time.sleep(0.01)
    return np.random.default_rng(n).integers(0, 256, 1000 + 100_000 * (n == 70), np.uint8)

indexed = ds.Dataset.range(128).map(make).snapshot("stored")
if __name__ == "__main__":
    if os.environ.get("LIMIT"):  # the kernel ends a write at this size, and by default the process with it
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        import dataservice.dataset.snapshot.store as store
        write = store._write
        def limited(*arguments, **options):
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, -1))
            write(*arguments, **options)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        store._write = limited
        signal.signal(signal.SIGXFSZ, getattr(signal, os.environ["LIMIT"]))
    print(sum(int(array.sum()) for array in indexed.with_options(split_size=128)))
"""


@pytest.fixture
def writers(tmp_path):
    script, started = write_script(tmp_path, WRITER), []

    def start(**variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, script], cwd=tmp_path, env=os.environ | variables, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def stored_splits(folder):
    return sorted(int(path.stem) for path in folder.rglob("*.split"))


def calls(folder):
    return list(map(int, (folder / "calls").read_text().split()))


def test_a_writer_that_is_killed_or_out_of_room_leaves_only_whole_splits(tmp_path, writers):
    held = writers(HOLD="1")
    Gate(tmp_path).wait_for_arrival()
    held.kill()
    held.wait()
    assert stored_splits(tmp_path) == [0]
    assert "ResourceExhausted: the snapshot cannot be written" in writers(LIMIT="SIG_IGN").communicate()[1]
    assert (stored_splits(tmp_path), list(tmp_path.rglob("*.draft"))) == ([0, 1], [])
    assert writers(LIMIT="SIG_DFL").wait() == -signal.SIGXFSZ  # in the middle of a file
    assert (stored_splits(tmp_path), len(list(tmp_path.rglob("*.draft")))) == ([0, 1], 1)
    total, errors = writers().communicate()
    assert (int(total), errors) == (sum(int(a.sum()) for a in ds.Dataset.from_snapshot(tmp_path / "stored")), "")
    assert calls(tmp_path).count(0) == 1


def test_two_writers_share_the_work(tmp_path, writers):
    first, gate = writers(HOLD="1"), Gate(tmp_path)
    gate.wait_for_arrival()
    second = writers()
    wait_until(lambda: {0, 2, 3} <= set(stored_splits(tmp_path)), 120)
    gate.open()
    total = sum(map(int, (first.communicate()[0], second.communicate()[0])))
    assert total == 2 * sum(int(array.sum()) for array in ds.Dataset.from_snapshot(tmp_path / "stored"))
    assert sorted(calls(tmp_path)) == list(range(128))


@both_kinds
def test_a_writer_that_hangs_is_overtaken(tmp_path, monkeypatch, before):
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.01)
    dataset = before(ds.Dataset.range(1, 9)).snapshot(tmp_path)
    other = store.Store(str(tmp_path / dataset._step.key), "", None)
    with other.claim(store.ELEMENTS, 0, 0) as mine:
        assert mine
        assert list(dataset) == list(range(1, 9))
