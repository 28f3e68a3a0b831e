"""The host cache gives the bytes that were stored or none, within its bound, whatever happens to its files."""

import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.processes import wait_until

import dataservice as ds
from dataservice import atomic_file
from dataservice.sources.cache import host_cache, location, room


@pytest.fixture
def bounded(monkeypatch):
    def bounded(limit):
        monkeypatch.setenv("DATASERVICE_CACHE_BYTES", str(limit))
        return host_cache.shared()

    return bounded


def on_disk(cache):
    return sum(path.stat().st_size for path in Path(cache.folder).glob("*/*"))


def test_any_range_of_an_entry_reads_back():
    draw = random.Random(0)
    cache = host_cache.shared()
    for size in (0, 1, 4095, 4096, 4097, 70_001):
        data = draw.randbytes(size)
        entry = cache.entry(str(size))
        assert cache.store(entry, data)
        assert cache.map(entry) == data
        assert cache.read(entry, 0, size + 1) is None
        for _ in range(200):
            start = draw.randint(0, size)
            stop = draw.randint(start, size)
            assert cache.read(entry, start, stop - start) == data[start:stop]


def test_a_flipped_bit_or_a_cut_never_gives_other_bytes():
    draw = random.Random(1)
    cache = host_cache.shared()
    data = draw.randbytes(10_000)
    entry = cache.entry("key")
    cache.store(entry, data)
    path = Path(os.fsdecode(entry.path))
    sound = path.read_bytes()
    misses = 0
    for place in [*range(140), *draw.sample(range(len(sound)), 200)]:
        flipped = bytearray(sound)
        flipped[place] ^= 1 << draw.randrange(8)
        for damaged in (flipped, sound[:place]):
            path.write_bytes(damaged)
            assert cache.read(entry, 5000, 100) in (None, data[5000:5100])
            assert cache.map(entry) is None
            misses += cache.read(entry, 0, len(data)) is None
    assert misses > 600
    assert cache.get("key", lambda: data) == data
    assert path.read_bytes() == sound


def test_an_entry_under_another_name_is_a_miss():
    cache = host_cache.shared()
    one, other = cache.entry("one"), cache.entry("other")
    cache.store(one, b"1")
    cache.store(other, b"2")
    os.replace(one.path, other.path)
    assert cache.read(other, 0, 1) is None


def test_the_bound_holds_and_renewed_entries_stay(bounded):
    cache = bounded(1_000_000)
    for number in range(60):
        assert cache.store(cache.entry(str(number)), bytes(50_000))
        assert cache.renew(cache.entry("0"))
        assert on_disk(cache) <= cache.used_bytes <= 1_000_000
    assert [cache.renew(cache.entry(key)) for key in ("1", "30", "58")] == [False, False, True]
    assert cache.get("too large", lambda: bytes(2_000_000)) == bytes(2_000_000)
    assert cache.renew(cache.entry("58"))


def test_threads_make_an_entry_once():
    made = []
    cache = host_cache.shared()
    threads = [threading.Thread(target=cache.get, args=("key", lambda: made.append(1) or b"x")) for _ in range(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert made == [1]


WRITER = """
import itertools, random
from dataservice.sources.cache import host_cache

for number in itertools.count():
    key = random.randrange(200)
    assert host_cache.shared().get(str(key), lambda: bytes([key]) * 200_000) == bytes([key]) * 200_000
    if number == 100:
        print(flush=True)
"""


def test_writers_that_are_killed_leave_it_whole_bounded_and_unlocked(bounded):
    cache = bounded(5_000_000)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.kill()
        writer.communicate()
        assert writer.returncode == -signal.SIGKILL
    assert 0 < on_disk(cache) <= 5_000_000
    for key in range(200):
        assert cache.locks.acquire(cache.entry(str(key)).lock)
        cache.locks.release(cache.entry(str(key)).lock)
        assert cache.map(cache.entry(str(key))) in (None, bytes([key]) * 200_000)


def test_a_stopped_process_that_holds_a_lock_blocks_nobody_for_ever(monkeypatch):
    monkeypatch.setattr(host_cache, "PATIENCE_SECONDS", 0.05)
    script = "from dataservice.sources.cache import host_cache; host_cache.shared().get('key', input)"
    cache = host_cache.shared()

    def is_taken():
        with cache.locks.holding(cache.entry("key").lock, 0) as is_held:
            return not is_held

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as holder:
        wait_until(is_taken)
        assert cache.get("key", lambda: b"made here") == b"made here"
        holder.kill()


def test_a_full_disk_costs_only_the_caching_and_warns_once(monkeypatch, caplog):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic_file, "writing", full)
    assert [host_cache.shared().get(key, lambda: b"data") for key in "ab"] == [b"data", b"data"]
    assert ["No space left" in message for message in caplog.messages] == [True]


def test_a_limit_beyond_the_disk_leaves_room_for_other_programs(bounded):
    cache = bounded("1000000TB")
    assert 0 < cache.limit < shutil.disk_usage(cache.folder).free


def test_it_is_private_and_clears_only_its_own_files(cache):
    (cache.parent / "data").mkdir(0o755)
    shared = host_cache.shared()
    shared.get("key", lambda: b"data")
    paths = [Path(shared.folder), *Path(shared.folder).rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    notes = Path(os.fsdecode(shared.entry("key").path)).with_name("notes.txt")
    notes.write_text("mine")
    shared.clear()
    assert list(Path(shared.folder).glob("*/*")) == [notes]
    assert shared.used_bytes == 0


def test_another_users_folder_is_not_used(cache, monkeypatch, caplog):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert host_cache.shared().get("key", lambda: b"data") == b"data"
    assert not list((cache.parent / "data").iterdir())
    assert "belongs to another user" in caplog.text


@pytest.mark.parametrize(
    ("text", "size"),
    [("", None), ("0", 0), ("1_000", 1000), ("500GB", 500 * 10**9), ("1.5 GiB", 3 << 29), ("2e9", 2 * 10**9)],
)
def test_the_limit_is_read_as_people_write_it(text, size):
    assert location.parse_limit(text) == size


def test_a_wrong_limit_names_the_variable(bounded):
    with pytest.raises(ds.errors.InvalidArgument, match="DATASERVICE_CACHE_BYTES is '-5'"):
        bounded(-5)


def test_small_sources_get_all_they_need_and_large_ones_share_the_rest():
    draw = random.Random(2)
    assert room.largest_part(100, [10, 500, 900]) == 45
    for _ in range(200):
        needs = [draw.randrange(60) for _ in range(draw.randint(1, 6))]
        parts = [min(need, room.largest_part(100, needs)) for need in needs]
        assert parts == needs if sum(needs) <= 100 else 100 - len(needs) < sum(parts) <= 100
