"""profile and snapshot, and how they find a dataset."""

import json
import runpy
import sys

import pytest
from support.processes import run_python, write_script

import dataservice as ds
from dataservice.client.fill import Progress
from dataservice.command.snapshot import ProgressBar

PIPELINE = """
    import time
    import dataservice as ds

    print("loading")

    class Scale:
        def __call__(self, x):
            return 2 * x

    def decode(x):
        time.sleep(0.002)
        return Scale()(x)

    def fail(x):
        raise KeyError("bad") if x else ValueError("bad \\x1b[2J record")

    def train():
        return ds.Dataset.range(10**6).map(decode).batch(8)

    stored = ds.Dataset.range(100).map(decode).snapshot("stored").shuffle()
    broken, empty, number = ds.Dataset.range(1).map(fail), ds.Dataset.range(0), 3

    if __name__ == "__main__":
        assert sorted(stored) == list(range(0, 200, 2))
"""


@pytest.fixture
def on_cluster(command, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, PIPELINE, "my-pipeline.py")
    yield lambda name, target, *flags: command(name, target, f"--dispatcher={cluster.address}", *flags)
    for name in ("profiled_pipeline", "_dataservice_script"):
        sys.modules.pop(name, None)


def test_profile_gives_the_rate_and_the_time_in_each_step(on_cluster, tmp_path):
    write_script(tmp_path, PIPELINE, "profiled_pipeline.py")
    stats = json.loads(on_cluster("profile", "profiled_pipeline:train", "--seconds=1", "--step-time=.02", "--json").out)
    assert 0 < stats["elements_per_second"] <= 50
    assert "map(decode)" in stats["step_seconds"]
    shown = on_cluster("profile", "my-pipeline.py:train", "--seconds=1").out
    assert "elements/s" in shown
    assert "  map(decode)\n" in shown


def test_what_a_step_prints_stays_out_of_the_json(tmp_path):
    write_script(tmp_path, "import dataservice as ds\nloud = ds.Dataset.range(3).map(print)", "loud.py")
    flags = "--json", "--seconds=.01", "--executors=1"
    done = run_python("-m", "dataservice", "profile", "loud:loud", *flags, cwd=tmp_path)
    assert json.loads(done.stdout)["elements"]
    assert "0\n1\n2\n" in done.stderr


def test_snapshot_fills_the_folder_that_the_script_itself_then_reads(on_cluster, tmp_path):
    done = on_cluster("snapshot", "my-pipeline.py:stored")
    (folder,) = (tmp_path / "stored").iterdir()
    assert "100 of 100 elements (100%)" in done.out
    assert done.out.endswith(f"finished {folder}\n")
    assert list(ds.Dataset.from_snapshot("stored")) == list(range(0, 200, 2))
    runpy.run_path(str(tmp_path / "my-pipeline.py"), run_name="__main__")
    assert list((tmp_path / "stored").iterdir()) == [folder]


@pytest.mark.parametrize(
    ("name", "target", "status", "words"),
    [
        ("profile", "my-pipeline.py", 2, "not of the form module:name"),
        ("profile", ".pipeline:train", 2, "not of the form module:name"),
        ("profile", "absent.py:train", 1, "there is no file"),
        ("profile", "absent.module:train", 1, "there is no module 'absent.module'"),
        ("profile", "my-pipeline.py:trian", 1, "has no 'trian'. Its datasets are: stored, broken, empty"),
        ("profile", "my-pipeline.py:number", 1, "is a value of type int, not a Dataset"),
        ("profile", "my-pipeline.py:decode", 1, "cannot be called without arguments"),
        ("profile", "my-pipeline.py:empty", 1, "the dataset is empty"),
        ("profile", "my-pipeline.py:broken", 1, r"ValueError: bad \x1b[2J record (in map(fail), at sample 0"),
        ("snapshot", "my-pipeline.py:train", 1, "has no snapshot to fill"),
    ],
)
def test_a_fault_is_named(on_cluster, name, target, status, words):
    done = on_cluster(name, target)
    assert (done.status, words in done.err) == (status, True), done.err


def test_progress_is_a_bar_on_a_terminal_and_a_few_lines_elsewhere(capsys, monkeypatch):
    def shown(on_terminal, total):
        now = 0
        bar = ProgressBar(on_terminal, lambda: now)
        for now in range(21):
            bar.update(Progress("folder", 5 * now, total))
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    assert shown(True, 200).endswith("\r[############............] 100 of 200 elements (50%), 5/s, 0:00:20 left\x1b[K")
    assert shown(False, None) == "filling folder\n50 elements, 5/s\n100 elements, 5/s\n"
