from pathlib import Path

import pytest
from support.processes import run_python

pytestmark = pytest.mark.long

ROOT = Path(__file__).parent.parent.parent


def test_the_ranks_name_one_that_is_killed_and_then_train_again(cluster, host, shared_service, launch):
    def start(epochs):
        command = [ROOT / "examples/coordinated_training.py", "--service", cluster.address, "--epochs", epochs]
        if host != "dispatcher":
            command += ["--coordination", shared_service.address]
        return [launch(*command, "--ranks", 3, "--rank", rank) for rank in range(3)]

    first, victim, last = start(epochs=1_000_000)
    assert any(line.startswith("epoch 1:") for line in victim.stdout), victim.stderr.read()
    victim.kill()
    for survivor in (first, last):
        assert "stops because of rank 1" in survivor.communicate(timeout=60)[1]
        assert survivor.returncode == 1

    ranks = start(epochs=5)
    (ending,) = {rank.communicate(timeout=60)[0].splitlines()[-1] for rank in ranks}
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert float(ending.removeprefix("epoch 5: distance ")) < 0.1


def test_the_benchmark_runs():
    done = run_python(ROOT / "benchmarks/coordination.py", "--tasks", 5, "--rounds", 2)
    assert "\nbarrier " in done.stdout
    assert not done.stderr
