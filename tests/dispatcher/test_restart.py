"""Real dispatchers with a work directory: killed, stopped, and out of room."""

import contextlib
import itertools
import logging
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.processes import free_port, wait_until

import dataservice as ds
from dataservice import errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dispatcher.journal_file import JournalFile
from dataservice.rpc.channel import Channel


def kill(process):
    process.kill()
    process.wait()


def succeeds(call):
    with contextlib.suppress(errors.Unavailable):
        return call()


def on_tmpfs(folder, options):
    """The prefix of a command that sees a file system of its own at the folder."""
    prefix = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"', str(folder)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    return prefix


def blob_inodes(pid):
    inodes = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "dataservice-blob" in os.readlink(link):
                inodes.add(link.stat().st_ino)
    return inodes


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_loader_and_its_worker_go_on_through_a_restart_with_the_same_job(stop, servers, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dataservice")
    port, journal = free_port(), JournalFile(tmp_path / "journal")
    dispatcher = servers.dispatcher("--work-dir", tmp_path, port=port)
    servers.worker(dispatcher)
    servers.worker(dispatcher)
    dataset = ds.Dataset.from_arrays(np.arange(200_000).reshape(2000, 100)).shuffle().map(np.sum)
    dataset_id = ds.register_dataset(dispatcher.address, dataset)
    with ds.from_dataset_id(dispatcher.address, dataset_id, prefetch_bytes=4096, timeout=60) as loader:
        elements = iter(loader)
        received = list(itertools.islice(elements, 100))
        before = journal.read()
        getattr(dispatcher, stop)()
        assert dispatcher.wait() == (0 if stop == "terminate" else -9)
        reader = threading.Thread(target=received.extend, args=(elements,))
        reader.start()
        wait_until(lambda: "reading again" in caplog.text)
        servers.dispatcher("--work-dir", tmp_path, port=port)
        reader.join()
        assert received == list(dataset)
        assert (len(before.tasks), journal.read()) == (2, before)


def test_whatever_was_acknowledged_before_kill_9_is_back(servers, tmp_path):
    dispatcher = servers.dispatcher("--work-dir", tmp_path)
    acknowledged = []

    def create_jobs(first):
        with ds.DispatcherClient(dispatcher.address) as client, contextlib.suppress(errors.Unavailable):
            for number in itertools.count(first):
                dataset_id = client.register_dataset(ds.Dataset.from_sequence([number]))
                acknowledged.append((number, dataset_id, client.get_or_create_job(dataset_id, "distributed_epoch")))

    threads = [threading.Thread(target=create_jobs, args=(first,)) for first in (0, 10**6, 10**7)]
    for thread in threads:
        thread.start()
    wait_until(lambda: len(acknowledged) >= 20)
    kill(dispatcher)
    for thread in threads:
        thread.join()
    restarted = servers.dispatcher("--work-dir", tmp_path)
    with ds.DispatcherClient(restarted.address) as client:
        for _, dataset_id, job_client_id in acknowledged:
            assert client.get_dataset_def(dataset_id).blobs
            assert client.get_tasks(job_client_id).job_id
            client.release_job_client(job_client_id)
    worker = servers.worker(restarted)
    number, dataset_id, _ = acknowledged[-1]
    with ds.from_dataset_id(restarted.address, dataset_id) as loader:
        assert list(loader) == [number]
        assert set() < blob_inodes(worker.pid) < blob_inodes(restarted.pid)


def test_a_client_that_missed_the_cancelling_of_its_job_hears_of_it_after_a_restart(servers, tmp_path):
    dispatcher = servers.dispatcher("--work-dir", tmp_path)
    with ds.DispatcherClient(dispatcher.address, timeout=60) as client:
        job_client_id = client.get_or_create_job(client.register_dataset(ds.Dataset.range(5)), "distributed_epoch")
        job_id = client.get_tasks(job_client_id).job_id
    with contextlib.closing(Channel("Dispatcher", dispatcher.address)) as channel:
        channel.call("CancelJob", pb.CancelJobRequest(job_id=job_id), pb.Empty, 60)
    kill(dispatcher)
    with ds.DispatcherClient(servers.dispatcher("--work-dir", tmp_path).address, timeout=60) as client:
        assert client.get_tasks(job_client_id).cancelled


def test_a_full_disk_holds_up_changes_but_not_data_and_loses_nothing(servers, tmp_path, capfd):
    # Each dataset brings the source of all test modules that are loaded, so the disk needs room for those.
    dispatcher = servers.start("dispatcher", "--port", 0, "--work-dir", tmp_path, prefix=on_tmpfs(tmp_path, "size=8m"))
    disk = Path(f"/proc/{dispatcher.pid}/root{tmp_path}")
    servers.worker(dispatcher)
    full = f"cannot write to its work directory {tmp_path}: No space left on device"
    arrays = ds.Dataset.from_arrays(np.arange(100_000))
    with (
        ds.DispatcherClient(dispatcher.address) as client,
        ds.Dataset.range(999).map(abs).distribute(dispatcher.address, timeout=60) as loader,
    ):
        assert list(loader) == list(range(999))
        blobs = set(os.listdir(disk / "blobs"))
        dataset_id = client.register_dataset(ds.Dataset.range(5))
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(8 << 20))
        with pytest.raises(errors.Unavailable, match=full):
            client.register_dataset(arrays)
        acknowledged = []
        while job_client_id := succeeds(lambda: client.get_or_create_job(dataset_id, "distributed_epoch")):
            acknowledged.append(job_client_id)
        with pytest.raises(errors.Unavailable, match=full):
            client.get_or_create_job(dataset_id, "distributed_epoch")
        assert JournalFile(disk / "journal").read().clients.keys() > set(acknowledged) > set()
        assert list(loader) == list(range(999))

        (disk / "filler").unlink()
        arrays_id = wait_until(lambda: succeeds(lambda: client.register_dataset(arrays)))
        state = JournalFile(disk / "journal").read()
        assert arrays_id in state.datasets
        assert state.clients.keys() > set(acknowledged)
        assert len(state.jobs) == len(acknowledged) + 2  # the loader's, and the one that met the full disk
    used = {blob.digest for one in state.datasets.values() if not one.transient for blob in one.definition.blobs}
    assert blobs - used
    wait_until(lambda: set(os.listdir(disk / "blobs")) == used)
    assert capfd.readouterr().err.count(f"ERROR the dispatcher {full}") == 1


def test_a_read_only_work_directory_is_refused_in_one_line(tmp_path):
    command = [*on_tmpfs(tmp_path, "ro"), sys.executable, "-m", "dataservice.dispatcher", "--work-dir", tmp_path]
    done = subprocess.run([*command, "--port=0"], capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith(f"dataservice dispatcher: cannot use {tmp_path} as the work directory: it is not writable")
