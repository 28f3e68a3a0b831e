"""The side-by-side benchmark runs and reports faithfully. Nothing here depends on how fast anything is."""

import dataclasses
import importlib
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def compare():
    return lambda module: importlib.import_module(f"benchmarks.compare.{module}")


def record_of(workload, **rates):
    figures = {"first_batch": 1, "memory": 100, "checked": True, "whole_epochs": 1}
    runs = [{"workload": workload, "loader": loader, "rate": rate, **figures} for loader, rate in rates.items()]
    return {"machine": "2 cores", "versions": {}, "load": 0.75, "step_seconds": {workload: None}, "runs": runs}


@pytest.mark.again_with_frameworks
def test_a_run_is_saved_and_reported_again_with_a_missing_peer_named(compare, monkeypatch, tmp_path, capsys):
    main, entrants, saved = compare("__main__").main, compare("entrants").ENTRANTS, tmp_path / "results.json"
    monkeypatch.setitem(entrants, "spdl", dataclasses.replace(entrants["spdl"], packages=("no_such_package",)))
    loaders = ["limit", "dataservice", *(["dataloader"] if importlib.util.find_spec("torch") else [])]
    options = ["--workloads=tiny", f"--loaders=spdl,{','.join(loaders)}", "--rounds=1", "--seconds=0.02"]
    assert main([*options, f"--json={saved}"]) == 0
    report = capsys.readouterr().out
    assert "SPDL on tiny is missing: no_such_package is not installed" in report
    assert {run["loader"] for run in json.loads(saved.read_text())["runs"] if "rate" in run} == set(loaders)
    assert main([f"--from-json={saved}"]) == 0
    assert capsys.readouterr().out == report


@pytest.mark.parametrize(("ids", "complaint"), [([0, 1], "lost 1 and repeated 0"), ([0, 1, 2, 2], "repeated 1")])
def test_a_loader_that_loses_or_repeats_a_sample_fails(compare, ids, complaint):
    work = compare("workloads").Tiny("")
    work.length = 3
    meter = compare("meter").Meter(work, lambda: [{"id": np.array(ids), "x": np.zeros(1)}])
    with pytest.raises(compare("meter").WrongSamples, match=complaint):
        meter.warm_up(0, epochs=1)


def test_a_peer_that_is_slow_to_start_runs_again_only_if_it_is_close_or_was_named(compare):
    plan = compare("plan").Plan(["rows"], None, 3, 2, 0, "")
    so_far = compare("results").Results(record_of("rows", dataloader=1, spdl=100, ray=90, tf=10))
    assert {"dataloader", "ray", "tf"} & set(plan.repeated("rows", so_far)) == {"dataloader", "ray"}
    assert dataclasses.replace(plan, loaders=["tf"]).repeated("rows", so_far) == ["tf"]


def test_the_page_gets_the_latest_figures_of_each_workload_and_the_losses(compare, tmp_path):
    page = Path(shutil.copy(ROOT / "docs" / "measurements" / "comparison.md", tmp_path))
    records = {
        "old": record_of("rows", limit=7, grain=7777, dataservice=7),
        "tiny": record_of("tiny", spdl=500, dataservice=400),
        "new": record_of("rows", limit=400, dataloader=50, spdl=100, dataservice=300),
    }
    for name, record in records.items():
        (tmp_path / name).write_text(json.dumps(record))
    command = ["--from-json", *(str(tmp_path / name) for name in records), f"--page={page}"]
    assert compare("__main__").main(command) == 0
    text = page.read_text("utf-8")
    assert "| 3.00\N{MULTIPLICATION SIGN} SPDL | 75% |" in text
    assert "| Rate on tiny | 400/s | SPDL 500/s |" in text
    assert "7,777" not in text
    compare("__main__").main(command)
    assert page.read_text("utf-8") == text
