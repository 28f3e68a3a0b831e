"""dataservice inspect"""

import itertools
import json
import sys

import pytest

from dataservice.command import target

PIPELINE = """
import dataservice as ds
train = ds.Dataset.from_text("*.txt").shuffle().filter(lambda line: "7" not in line).batch(3, collate=list)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Rank 1 of 2, with an excluded file. Gives its state at step 3, and all its batches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for part in "abc":
        (tmp_path / f"{part}.txt").write_text("".join(f"{part}.txt {line}\n" for line in range(40)))
    (tmp_path / "to-inspect.py").write_text(PIPELINE)
    with target.load("to-inspect.py:train").distribute(executors=0, num_consumers=2, consumer_index=1) as loader:
        iterator = iter(loader)
        batches = list(itertools.islice(iterator, 3))
        loader.exclude("b.txt")
        return loader.state_dict(), batches + list(iterator)


def test_it_names_the_records_of_a_step_from_a_state_within_a_checkpoint(command, run, tmp_path):
    state, batches = run
    (tmp_path / "saved.json").write_text(json.dumps({"model": [1], "loaders": [state]}))
    flags = ["inspect", "to-inspect.py:train", "--state", "saved.json", "--ranks", 2, "--step"]
    records = list(map(json.loads, command(*flags, 8, "--json").out.splitlines()))
    assert [record["rank"] for record in records] == [0, 0, 0, 1, 1, 1]
    assert [f"{record['file'][-5:]} {record['offset']}" for record in records[3:]] == batches[8]

    lines = command(*flags, 8, "--rank", 1, "--batch").out.splitlines()
    assert lines[0] == "step 8, rank 1 of 2: 3 records"
    assert lines[1].split() == ["index", "offset", "file"]
    assert lines[-1] == repr(batches[8])

    assert f"which has {len(batches)} steps" in command(*flags, 99).err
    assert "Load a state that was saved at or before that step" in command(*flags, 1).err


def test_it_reads_a_checkpoint_of_torch(command, run):
    torch = pytest.importorskip("torch")
    state, batches = run
    torch.save({"weights": torch.zeros(3), "loader": state}, "saved.pt")
    done = command("inspect", "to-inspect.py:train", "--state", "saved.pt", "--ranks", 2, "--step", 5, "--batch")
    assert done.out.splitlines()[-1] == repr(batches[5])


@pytest.mark.parametrize(("text", "message"), [("{}", "holds no loader's state"), ("{", "is neither JSON nor")])
def test_it_refuses_a_file_without_a_state(command, tmp_path, text, message):
    (tmp_path / "saved").write_text(text)
    done = command("inspect", "any:name", "--state", tmp_path / "saved", "--step", 0)
    assert (done.status, message in done.err) == (1, True)
