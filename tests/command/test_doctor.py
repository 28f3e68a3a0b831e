"""`dataservice doctor`."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support.nvml import Card, stand_in

from dataservice import cgroups, linux
from dataservice.command.doctor import machine, software


def doctor(*, shell="", **variables):
    """Runs it in a new process, after the shell commands."""
    script = f'{shell}\nexec "$0" -m dataservice doctor'
    command = ["sh", "-c", script, sys.executable]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=170)


def value_of(label, report):
    return re.search(rf"^  {re.escape(label)} +(.*)", report, re.MULTILINE)[1]


def advice_of(findings):
    return " ".join(finding.advice for finding in findings)


def test_the_report_has_versions_fast_paths_and_a_trial_but_no_secret():
    done = doctor(
        DATASERVICE_TOKEN="f00d" * 16,
        DATASERVICE_INDEX="https://me:hunter22@127.0.0.1/indexes?sig=abcdef",
        DATASERVICE_MISSPELLED="\x1b[2J",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"numpy {np.__version__}" in value_of("required packages", done.stdout)
    assert value_of("cores", done.stdout).startswith(str(linux.usable_cores()))
    assert value_of("folder", done.stdout).startswith(os.environ["DATASERVICE_CACHE"])
    assert value_of("batches", done.stdout) == "equal to those of the inline run"
    assert value_of("DATASERVICE_TOKEN", done.stdout) == "(set)"
    assert not re.search("f00d|hunter22|abcdef|\x1b", done.stdout + done.stderr)
    assert "ulimit -f`" not in done.stdout
    assert "pure Python" not in done.stdout


def test_a_slow_machine_gets_advice_for_each_cause():
    done = doctor(
        shell="ulimit -n 1000; ulimit -f 10000000",
        DATASERVICE_CACHE_BYTES="0",
        PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION="python",
    )
    advice = done.stdout.partition("\nAdvice\n")[2]
    for cause in ("`ulimit -Hn` from 1,000", "`ulimit -f`", "DATASERVICE_CACHE_BYTES", "protobuf runs in pure Python"):
        assert cause in advice


def test_a_check_that_fails_is_reported_and_the_others_still_run(command, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "plenty")
    done = command("doctor")
    assert "a check failed" in done.status
    assert "DATASERVICE_CACHE_BYTES is 'plenty'" in value_of("failed", done.out)
    assert "\nGPUs\n" in done.out


def test_missing_bytecode_gets_advice(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    assert "compileall" in advice_of(software.fast_paths())


@pytest.mark.parametrize(("quota", "memory", "cause"), [(1, 1 << 40, "CPU quota allows 1 of"), (8, 1 << 28, "memory")])
def test_the_limits_of_a_container_get_advice(monkeypatch, quota, memory, cause):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(linux, "usable_cores", lambda: quota)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: memory)
    advice = advice_of(machine.cores_and_limits())
    assert [word for word in ("CPU quota allows 1 of", "memory") if word in advice] == [cause]


def test_hidden_gpus_are_listed_with_the_reason(tmp_path_factory, monkeypatch):
    with stand_in(tmp_path_factory) as host:
        host.has(Card(), Card(numa_node=1))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        assert [(finding.label, finding.value) for finding in machine.gpus()] == [
            ("GPU:0", "H100, NUMA node 0, hidden, since CUDA_VISIBLE_DEVICES is '1'"),
            ("GPU:1", "H100, NUMA node 1"),
        ]
