"""A work directory of format version 1. Every later release must open these files. Never write them anew.

A LocalCluster wrote them, in a program with the variable PLANTED_KEY and the argument "planted-argument".
"""

import shutil
import sys
from pathlib import Path

import pytest
from support.leaks import files_holding

import dataservice as ds
from dataservice.dispatcher.journal_file import JournalFile
from dataservice.dispatcher.work_dir import WorkDir

STORED = Path(__file__).with_name("version_1")
VALUE = "planted-value-of-version-1"
NUMBERS = "f54e192602f846f04359"  # range(-2, 3).map(abs)
VARIABLE = "737926f01d1f43d84529"  # from_sequence(["PLANTED_KEY"]).map(os.getenv)


@pytest.fixture
def work_dir(tmp_path):
    return shutil.copytree(STORED, tmp_path / "state")


def read(cluster, dataset_id):
    with ds.from_dataset_id(cluster, dataset_id, timeout=60) as loader:
        return list(loader)


def test_opening_keeps_the_state_and_takes_the_variables_off_the_disk(work_dir):
    before = JournalFile(work_dir / "journal").read()
    assert files_holding(work_dir, VALUE) == files_holding(work_dir, "planted-argument") == ["journal"]
    WorkDir(work_dir)
    journal = JournalFile(work_dir / "journal")
    after = journal.read()
    assert journal.version == 2
    assert files_holding(work_dir, "planted") == []
    assert after.datasets.keys() == before.datasets.keys() >= {NUMBERS, VARIABLE}
    assert (after.jobs, after.workers) == (before.jobs, before.workers)
    for dataset_id, dataset in after.datasets.items():
        old = before.datasets[dataset_id].definition
        assert (dataset.definition.outline, dataset.definition.blobs) == (old.outline, old.blobs)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the stored datasets were pickled by Python 3.11")
def test_its_datasets_have_their_variables_until_the_next_restart(work_dir, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", "another value")
    with ds.LocalCluster(1, 1, work_dir) as cluster:
        assert read(cluster, NUMBERS) == [2, 1, 0, 1, 2]
        assert read(cluster, VARIABLE) == [VALUE]
    with ds.LocalCluster(1, 1, work_dir) as cluster:
        assert read(cluster, NUMBERS) == [2, 1, 0, 1, 2]
        with pytest.raises(ds.errors.FailedPrecondition, match=r"PLANTED_KEY.*Register the dataset again"):
            read(cluster, VARIABLE)
    assert files_holding(work_dir, "planted") == []
