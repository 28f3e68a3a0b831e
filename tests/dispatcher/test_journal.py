import asyncio
import base64
import contextlib
import errno
import itertools
import os
import re
import struct
import threading
import zlib

import pytest
from support.processes import run_python, write_script

from dataservice import errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos.journal_pb2 import Update
from dataservice.dispatcher.core import Dispatcher
from dataservice.dispatcher.journal import Journal
from dataservice.dispatcher.journal_file import JournalFile
from dataservice.dispatcher.journal_format import encode_record, encode_start, replay

# Every later release must open these bytes. Never write them anew.
VERSION_1 = base64.b64decode(
    "RFNKT1VSTkwBAAAAdxY+mNVSRUMQAAAAAAAAABcBAAAAAAAAtOhrwKVOvsm7AAAACrgBCgRrZXB0Eq8BCqwBeyJ2ZXJzaW9uIjogMSwgIm9wdGlv"
    "bnMiOiB7InNlZWQiOiBudWxsLCAiZXBvY2giOiBudWxsLCAic3BsaXRfc2l6ZSI6IG51bGx9LCAic3RlcHMiOiBbeyJraW5kIjogIlJhbmdlIiwg"
    "ImlucHV0cyI6IFtdLCAiYXJndW1lbnRzIjogeyJzaXplIjogOTksICJzdGFydCI6IDAsICJzdHJpZGUiOiAxfX1dfRMAAAA6EQgBEgsxMjcuMC4w"
    "LjE6MSACGQAAABoXCAoSEwoEa2VwdBACGgkKBXRyYWluEAMGAAAAKgQIFBAKCgAAAEoICB4QChgBIAQIAAAAUgYIChAFGArVUkVDQwEAAAAAAAA3"
    "AAAAAAAAAPpMXt/Nmfc3EwAAADoRCAISCzEyNy4wLjAuMToyIAIKAAAASggIHxAKGAIgBQIAAABAAQgAAABaBggKEgIYB9VSRUOWAQAAAAAAAEAA"
    "AAAAAAAAoBqlXQgNH8oKAAAACggKBGdvbmUYAQ4AAAAaDAgLEggKBGdvbmUQAgYAAAAqBAgVEAsCAAAAMBUCAAAAIAsGAAAAEgRnb25l"
)
RECORDS = [found.start() for found in re.finditer(b"\xd5REC", VERSION_1)]


def worker(number, address="a"):
    return Update(add_worker=pb.WorkerInfo(worker_id=number, address=address, executors=1))


def opened(path):
    file = JournalFile(path)
    state = file.read()
    file.recover()
    return file, state


def run_journaled(path, scenario):
    """Runs `scenario(state, journal)`, and returns the state that a restart finds."""

    async def main():
        file, state = opened(path)
        journal = Journal(state, file)
        writer = asyncio.create_task(journal.write_until_closed())
        await scenario(state, journal)
        journal.close()
        await writer

    asyncio.run(main())
    return JournalFile(path).read()


def test_a_journal_of_version_1_opens():
    state = replay(VERSION_1, "journal").state
    assert (list(state.datasets), state.jobs_by_key, state.clients) == (["kept"], {("train", 3, False): 10}, {20: 10})
    assert [address.epoch for address in state.jobs[10].begun] == [7]
    response = Dispatcher(lambda: 0, state=state).get_tasks(pb.GetTasksRequest(job_client_id=20))
    assert response.version == 12
    assert [(task.task_id, task.copy, task.worker_address) for task in response.tasks] == [(31, 5, "127.0.0.1:2")]


def test_a_flipped_bit_before_the_last_record_is_refused_with_its_offset():
    for position in range(RECORDS[-1]):
        offset = max(start for start in [0, *RECORDS] if start <= position)
        for bit in range(8):
            data = bytearray(VERSION_1)
            data[position] ^= 1 << bit
            with pytest.raises(errors.DataLoss, match=f"the journal a/b is damaged at offset {offset}:"):
                replay(bytes(data), "a/b")


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1[: RECORDS[1]] + VERSION_1[RECORDS[2] :],
        VERSION_1[: RECORDS[1]] + bytes(RECORDS[2] - RECORDS[1]) + VERSION_1[RECORDS[2] : -5],
        VERSION_1[: RECORDS[1]] + encode_record([Update(drop_job=404).SerializeToString()], RECORDS[1]),
    ],
    ids=["cut out", "zeroed before a torn tail", "not applicable"],
)
def test_a_lost_record_does_not_pass_for_a_torn_tail(data):
    with pytest.raises(errors.DataLoss, match=f"at offset {RECORDS[1]}:"):
        replay(data, "journal")


def test_what_a_newer_release_wrote_is_refused():
    header = b"DSJOURNL" + struct.pack("<I", 3)
    with pytest.raises(errors.FailedPrecondition, match="a/b has format version 3 at offset 8"):
        replay(header + struct.pack("<I", zlib.crc32(header)) + VERSION_1[16:], "a/b")
    with pytest.raises(errors.FailedPrecondition, match="a/b has an update from a newer release at offset 16"):
        replay(encode_start([b"\xf8\x7f\x01"]), "a/b")


@pytest.mark.parametrize(
    "tail",
    [VERSION_1[RECORDS[2] :][:9], VERSION_1[RECORDS[2] : -1], VERSION_1[RECORDS[2] : -9] + bytes(9), bytes(4096)],
    ids=["in the header", "in the payload", "partly zeros", "zeros"],
)
def test_a_torn_tail_is_dropped_with_a_log_line_and_the_journal_goes_on(tail, tmp_path, caplog):
    path = tmp_path / "journal"
    path.write_bytes(VERSION_1[: RECORDS[2]] + tail)
    file, _ = opened(path)
    assert caplog.messages == [f"dropping a torn tail of {len(tail)} bytes at offset {RECORDS[2]} of {path}"]
    file.commit([worker(3).SerializeToString()])
    assert list(opened(path)[1].workers) == [2, 3]
    assert len(caplog.messages) == 1


def test_updates_that_come_during_a_write_share_the_next_one_and_wait_for_it(tmp_path, monkeypatch):
    entered, released, syncs = threading.Event(), threading.Event(), []

    def slow_sync(descriptor):
        entered.set()
        syncs.append(released.wait(30))

    async def scenario(state, journal):
        monkeypatch.setattr(os, "fsync", slow_sync)
        state.apply(worker(1))
        await asyncio.to_thread(entered.wait, 30)
        for number in range(2, 50):
            state.apply(worker(number))
        with pytest.raises(errors.Unavailable, match=f"work directory {tmp_path}"):
            await journal.durable(0.01)
        released.set()
        await journal.durable()
        assert syncs == [True, True]

    assert len(run_journaled(tmp_path / "journal", scenario).workers) == 49


def test_the_journal_does_not_grow_with_age(tmp_path):
    path, sizes = tmp_path / "journal", []

    async def scenario(state, journal):
        for number in range(1, 101):
            state.apply(worker(number, "a" * 20_000))
            if number > 1:
                state.apply(Update(drop_worker=number - 1))
            await journal.durable()
            sizes.append(path.stat().st_size)

    assert list(run_journaled(path, scenario).workers) == [100]
    assert max(sizes) < 320_000


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("failing", [{0}, {1}, {0, 1}, {1, 2}], ids=str)
def test_a_commit_whose_syncs_fail_is_made_once(failing, compact, tmp_path, monkeypatch):
    syncs = itertools.count()

    def sync(descriptor):
        if next(syncs) in failing:
            raise OSError(errno.EIO, "Input/output error")

    async def scenario(state, journal):
        state.apply(worker(1, "a" * (300_000 if compact else 1)))
        await journal.durable()
        monkeypatch.setattr(os, "fsync", sync)
        for update in (Update(drop_worker=1), worker(2), worker(3)):
            state.apply(update)
            while not journal.caught_up:
                with contextlib.suppress(errors.Unavailable):
                    await journal.durable()
                await asyncio.sleep(0)

    monkeypatch.setattr("dataservice.dispatcher.journal._RETRY_SECONDS", 0)
    assert list(run_journaled(tmp_path / "journal", scenario).workers) == [2, 3]
    assert os.listdir(tmp_path) == ["journal"]


def test_kill_9_at_any_step_of_a_compaction_leaves_the_old_journal_or_the_new(tmp_path):
    script = """
        import itertools, os, signal, sys
        from pathlib import Path
        from dataservice._protos.journal_pb2 import Update
        from dataservice.dispatcher.journal_file import JournalFile

        for step in itertools.count():
            path = Path(sys.argv[1], str(step), "journal")
            path.parent.mkdir()
            path.write_bytes(Path(sys.argv[1], "old").read_bytes())
            if not os.fork():
                file, drop, calls = JournalFile(path), Update(drop_worker=2), itertools.count()
                state = file.read()
                file.recover()
                state.apply(drop)
                snapshot = [update.SerializeToString() for update in state.snapshot()]

                def kill_in_time(frame, event, function):
                    if event == "c_return" and function.__module__ in ("posix", None) and next(calls) == step:
                        os.kill(os.getpid(), signal.SIGKILL)

                sys.setprofile(kill_in_time)
                file.commit([drop.SerializeToString()], snapshot)
                os._exit(0)
            if not os.wait()[1]:
                break
    """
    (tmp_path / "old").write_bytes(VERSION_1)
    run_python(write_script(tmp_path, script), tmp_path)
    old, new = replay(VERSION_1, "old").state, replay(VERSION_1, "old").state
    new.apply(Update(drop_worker=2))
    assert list(tmp_path.glob("*/journal.draft"))
    found = [opened(path)[1] for path in tmp_path.glob("*/journal")]
    assert found.count(old) + found.count(new) == len(found)
    assert min(found.count(old), found.count(new)) > 1
    assert not list(tmp_path.glob("*/journal.draft"))
