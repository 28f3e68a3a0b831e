"""About a minute of the simulation, and proof that it can fail."""

import os
import re
import subprocess
import sys

import pytest

from dataservice.client.read.core.sequence_policies import _SequencePolicy
from dataservice.executor.verdict import ReadsVerdict
from dataservice.worker.core.requests import Requests
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.slots import SlotTable
from simulation import scenario

pytestmark = pytest.mark.long

SCHEDULES = 200


@pytest.mark.parametrize("first", range(0, 7 * SCHEDULES, SCHEDULES))
def test_every_schedule_keeps_the_invariants(first):
    faults = sum(scenario.run(seed).faults.total() for seed in range(first, first + SCHEDULES))
    assert faults > SCHEDULES


def test_a_seed_replays_exactly_in_another_process():
    def trace(hash_seed):
        command = [sys.executable, "-m", "simulation", "--schedules", "30"]
        variables = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__)), "PYTHONHASHSEED": hash_seed}
        output = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout
        return output.partition("Digest")[2]

    assert trace("1") == trace("2") != ""


def free_stranded_loans(table, borrower, loans):
    """The fault that gave ranks batches of zeros: a task or a connection ended, and its lent slots were freed."""
    for slot in loans:
        slot.unpin_for_reader()


def trust_early_work(requests, session, verdict, checked=Requests.early_work_checked):
    checked(requests, session, ReadsVerdict.UNCHANGED)


def skip_a_split(policy, ended=_SequencePolicy.on_session_ended):
    if policy.needed and policy._log.plan.indexed:
        policy.needed += 1
    ended(policy)


@pytest.mark.parametrize(
    ("owner", "method", "fault", "complaint"),
    [
        (SlotTable, "strand", free_stranded_loans, "slot .* was freed during a loan"),
        (SlotTable, "strand", lambda *_: None, "a memory file is never closed"),
        (LocalSession, "_room", lambda *_: 99, "a run started with .* bytes in a budget"),
        (Requests, "early_work_checked", trust_early_work, "epoch 1 has"),
        (_SequencePolicy, "on_session_ended", skip_a_split, "epoch . (has|lacks)"),
    ],
    ids=["zeroed batches", "leaked slots", "no budget", "stale early work", "lost split"],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, method, fault, complaint):
    def complaints():
        for seed in range(1000):
            try:
                scenario.run(seed)
            except AssertionError as error:
                yield str(error)

    monkeypatch.setattr(owner, method, fault)
    assert any(re.search(complaint, text) for text in complaints())
